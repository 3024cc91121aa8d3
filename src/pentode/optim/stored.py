"""An optimizer's state, as users store it. Each group of a state dict names the optimizer and the format's version."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError

VERSION = 1
NOT_SETTINGS = ("state_of", "state_version", "differentiable")  # PyTorch adds the last

Group = dict[str, Any]
State = dict[str, Tensor]


def label(title: str) -> Group:
    return {"state_of": title, "state_version": VERSION}


def check_label(title: str, group: Group) -> None:
    if group.get("state_of") != title:
        raise ArgumentError(f"{title}: this is the state of {group.get('state_of', 'an optimizer of another library')}")
    if group.get("state_version") != VERSION:
        raise ArgumentError(f"{title}: this state has version {group.get('state_version')}, and needs a later Pentode")


def restore(
    title: str,
    states: Mapping[Any, Mapping[str, Any]],
    stored_groups: Sequence[Group],
    groups: Sequence[Group],
    start: Callable[[Tensor, Group], State],
) -> dict[Tensor, State]:
    """Copies of the states, each beside its parameter and laid out as a new one would be."""
    sizes, stored_sizes = ([len(group["params"]) for group in every] for every in (groups, stored_groups))
    if sizes != stored_sizes:
        raise ArgumentError(f"{title}: the state is for groups of {stored_sizes} parameters, but these have {sizes}")
    restored: dict[Tensor, State] = {}
    for stored_group, group in zip(stored_groups, groups, strict=True):
        for key, param in zip(stored_group["params"], group["params"], strict=True):
            if key not in states:
                continue
            outline = torch.empty_like(param, dtype=torch.float32, device="meta")
            expected, restored[param] = start(outline, stored_group), {}
            for name, value in states[key].items():
                like, value = expected.get(name, outline), torch.as_tensor(value)
                if value.shape != like.shape:
                    shapes = f"{list(value.shape)}, but must be {list(like.shape)}"
                    raise ArgumentError(f"{title}: the stored {name} of parameter {key} is {shapes}")
                restored[param][name] = torch.empty_like(like, device=param.device).copy_(value.detach())
    return restored

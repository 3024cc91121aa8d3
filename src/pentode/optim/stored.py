"""An optimizer's state, as users store it. Each group of a state dict names the optimizer and the format's version."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError
from pentode.core.torch_private import local_shard
from pentode.optim import shards

VERSION = 1
NOT_SETTINGS = ("state_of", "state_version", "differentiable")  # PyTorch adds the last
# These come and go with the dtype or a setting, which may have changed since the last step.
_OPTIONAL = {"remainder", "mom", "exp_avg", "ms", "mg", "variance", "max_exp_avg_sq"}
_WITH_MOMENTUM = {"momentum_buffer", "step"}

Group = dict[str, Any]
State = dict[str, Tensor]


def label(title: str) -> Group:
    return {"state_of": title, "state_version": VERSION}


def check_label(title: str, group: Group) -> None:
    if group.get("state_of") != title:
        raise ArgumentError(f"{title}: this is the state of {group.get('state_of', 'an optimizer of another library')}")
    if group.get("state_version") != VERSION:
        raise ArgumentError(
            f"{title}: this state has version {group.get('state_version')}, but we read up to {VERSION}"
        )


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
    if strays := states.keys() - {key for group in stored_groups for key in group["params"]}:
        raise ArgumentError(f"{title}: there is state for {strays.pop()!r}, which is not in any stored group")
    return {
        param: _copied(f"{title}: parameter {key}", states[key], param, start(param, stored_group))
        for stored_group, group in zip(stored_groups, groups, strict=True)
        for key, param in zip(stored_group["params"], group["params"], strict=True)
        if states.get(key)
    }


def meta_like(param: Tensor) -> Tensor:
    return torch.empty_like(param, dtype=torch.float32, device="meta")


def _copied(what: str, stored: Mapping[str, Any], param: Tensor, expected: State) -> State:
    optional = _OPTIONAL | (_WITH_MOMENTUM if {*expected, *stored} - _OPTIONAL == _WITH_MOMENTUM else set())
    if odd := (expected.keys() ^ stored.keys()) - optional:
        raise ArgumentError(f"{what} must have the state {sorted(expected)}, but differs in {sorted(odd)}")
    state = {}
    for name, value in stored.items():
        like = expected[name] if name in expected else shards.spread_like(param, meta_like(local_shard(param)))
        is_number = isinstance(value, int | float) and not like.dim()  # transformers counts steps in Python
        if not (is_number or (isinstance(value, Tensor) and value.shape == like.shape)):
            raise ArgumentError(f"{what}: the stored {name} must be a tensor of shape {list(like.shape)}")
        blank = torch.empty_like(like, device=param.device)
        if is_number:
            blank.fill_(value)
        else:
            local_shard(blank).copy_(shards.shard_of(f"{what}: the stored {name}", value.detach(), like))
        state[name] = blank
    return state

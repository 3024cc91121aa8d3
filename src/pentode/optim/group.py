"""The plan of a parameter group's step, and the quick test that it still fits.

On a GPU that test is most of the time before the kernel starts, so each of its loops runs in C.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress
from operator import is_
from typing import Any

import torch
from torch import Tensor

from pentode.kernels.call import layout_test
from pentode.optim.batch import Batch, Operands, Settings
from pentode.optim.stages import Stage

States = Mapping[Tensor, dict[str, Tensor]]


class GroupPlan:
    """`members` has the operands of the parameters with dense gradients, by their places in the group."""

    def __init__(
        self,
        title: str,
        stages: Sequence[Stage],
        params: list[Tensor],
        members: Mapping[int, Operands],
        states: States,
        settings: Settings,
    ) -> None:
        self.dense = [place in members for place in range(len(params))]
        self.left_out = [place for place in range(len(params)) if place not in members]
        self._params, self._types = list(params), _types(settings)
        self._planned = list(compress(params, self.dense))
        self._states = [states[param] for param in self._planned]
        self._all_states: list[Any] = []  # as they were when last looked through
        self._state_tensors = list(chain.from_iterable(map(dict.values, self._states)))
        self._held = self._planned + self._state_tensors
        self._addresses = list(map(Tensor.data_ptr, self._held))
        self._are_like_grads = layout_test(member["grad"] for member in members.values())
        self._are_like_params = layout_test(self._planned)

        kinds: dict[object, list[int]] = {}
        for place, member in members.items():
            if member["var"].numel():
                kind = member["var"].device, *((name, tensor.dtype) for name, tensor in member.items())
                kinds.setdefault(kind, []).append(place)
        self._batches = [
            (places, Batch(title, stages, [members[place] for place in places], settings)) for places in kinds.values()
        ]

    def fits(self, params: list[Tensor], grads: list[Any], states: States, settings: Settings) -> bool:
        return (
            len(grads) == len(self.dense)
            and self._are_like_grads(*compress(grads, self.dense))
            and all(grads[place] is None or grads[place].layout != torch.strided for place in self.left_out)
            and self._types == _types(settings)
            and self.is_current(params, states)
        )

    def is_current(self, params: list[Tensor], states: States) -> bool:
        """Whether the parameters and their state are the same tensors, in the same places."""
        if not (self._all_states and _are_same(states.values(), self._all_states)):  # lookups would hash in Python
            if not _are_same(map(states.get, self._planned), self._states):
                return False
            self._all_states = list(states.values())
        return (
            _are_same(params, self._params)
            and self._are_like_params(*self._planned)
            and _are_same(chain.from_iterable(map(dict.values, self._states)), self._state_tensors)
            and list(map(Tensor.data_ptr, self._held)) == self._addresses
        )

    def run(self, grads: list[Any], settings: Settings) -> None:
        for places, batch in self._batches:
            batch.run(grads if len(places) == len(grads) else list(map(grads.__getitem__, places)), settings)


def _are_same(found: Iterable[object], known: Sequence[object]) -> bool:
    found = list(found)
    return len(found) == len(known) and all(map(is_, found, known))


def _types(settings: Settings) -> list[object]:
    return [(name, type(x) if isinstance(x, Tensor | float) else x) for name, x in settings.items()]

"""The plan of a parameter group's step, and the quick test that it still fits.

On a GPU that test is most of the time before the kernel starts, so each of its loops runs in C.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress, pairwise
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pentode.core.torch_private import increment_versions, local_shards, tensor_guards
from pentode.optim.batch import Batch, Operands, Settings, kind_of
from pentode.optim.exchange import Exchange, WholeMeans
from pentode.optim.shards import is_sharded, placements_of
from pentode.optim.stages import Stage

States = Mapping[Tensor, dict[str, Tensor]]


class _Phase(NamedTuple):
    """The stages between two meetings of the processes."""

    batches: list[tuple[list[int], Batch]]  # each with its parameters' places in the group
    exchanges: list[Exchange]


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
        self._sharded = list(filter(is_sharded, self._planned))
        self._placements = placements_of(self._planned)
        self._addresses = list(map(Tensor.data_ptr, self._local(self._held)))
        self._are_like_grads = tensor_guards(member["grad"] for member in members.values())
        self._are_like_params = tensor_guards(self._local(self._planned))
        self._phases = _phases(title, stages, params, members, settings)

    def fits(self, params: list[Tensor], grads: list[Any], states: States, settings: Settings) -> bool:
        return (
            len(grads) == len(self.dense)
            and self._are_like_grads(*compress(self._local(grads), self.dense))
            and (not self._sharded or placements_of(compress(grads, self.dense)) == self._placements)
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
            and self._are_like_params(*self._local(self._planned))
            and _are_same(chain.from_iterable(map(dict.values, self._states)), self._state_tensors)
            and list(map(Tensor.data_ptr, self._local(self._held))) == self._addresses
        )

    def run(self, grads: list[Any], settings: Settings) -> None:
        grads = self._local(grads)
        for batches, exchanges in self._phases:
            for places, batch in batches:
                batch.run(grads if len(places) == len(grads) else list(map(grads.__getitem__, places)), settings)
            for exchange in exchanges:
                exchange.run()
        if self._sharded:  # autograd does not look at the versions of their shards
            increment_versions(self._sharded)

    def _local(self, tensors: list[Any]) -> list[Any]:
        return local_shards(tensors) if self._sharded else tensors


def _phases(
    title: str, stages: Sequence[Stage], params: list[Tensor], members: Mapping[int, Operands], settings: Settings
) -> list[_Phase]:
    operands = {place: dict(member) for place, member in members.items() if params[place].numel()}
    kinds: dict[object, list[int]] = {}
    for place, member in operands.items():
        kinds.setdefault(kind_of(member), []).append(place)

    # Exchanges come first, as they move the operands that the batches will address.
    ends = {
        end: exchanges
        for end, stage in enumerate(stages)
        if isinstance(stage, WholeMeans) and (exchanges := stage.exchanges((params[i], x) for i, x in operands.items()))
    }

    def batches(run: Sequence[Stage]) -> list[tuple[list[int], Batch]]:
        return [(places, Batch(title, run, [operands[i] for i in places], settings)) for places in kinds.values()]

    return [_Phase(batches(stages[start:end]), ends.get(end, [])) for start, end in pairwise([0, *ends, len(stages)])]


def _are_same(found: Iterable[object], known: Sequence[object]) -> bool:
    found = list(found)
    return len(found) == len(known) and all(map(is_, found, known))


def _types(settings: Settings) -> list[object]:
    return [(name, type(x) if isinstance(x, Tensor | float) else x) for name, x in settings.items()]

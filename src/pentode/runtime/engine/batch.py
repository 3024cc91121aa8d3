"""The running batch for one number of beams: its slots on the device, and the programs that step them.

A place holds one sequence group, in as many adjacent slots as it has beams. The host learns what has ended from a
snapshot of the slots, which it reads only once later steps are queued, so the device never waits for it.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Program
from pentode.core.sizes import next_power_of_two
from pentode.ir.plan import Advance, AdvanceBeams, Sample, Step
from pentode.ir.slots import Candidates, Field, Hypotheses, Slots, candidate_count
from pentode.runtime.engine.kv_cache import Span
from pentode.runtime.engine.request import Answer, Generate, Request, not_a_number
from pentode.runtime.network import Network

Buffers = TypeVar("Buffers", Slots, Candidates, Hypotheses)

# All beams start alike, so only the first may be extended. As in transformers, the others merely score very low.
_UNUSED_BEAM = int(np.float32(-1e9).view(np.int32))
_LEAST_CAPACITY = 256  # positions. More of them need new programs, and cost little.


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """One greedy sequence, one sample, or the beams of one search."""

    request: Request
    index: int  # of its item in the request
    number: int  # among its item's groups
    item: Generate
    source: Span
    own: Span  # a row for each beam at the first position, then at the second, and so on
    place: int = -1


class _Snapshot(NamedTuple):
    running: dict[int, SequenceGroup]
    is_due: np.ndarray  # for each place, whether it has had all its steps, whatever the device says
    wait: Callable[[], Tensor]


class Batch:
    """Its methods queue work, and only `collect` waits for any."""

    def __init__(self, network: Network, beams: int) -> None:
        self._network, self._backend, self.beams = network, network.backend, beams
        self.running: dict[int, SequenceGroup] = {}  # by place
        self.has_stepped = False  # since it was last empty
        self._width = self._sampling = self._clock = 0  # places that a step runs; groups that sample; steps so far
        self._first_steps, self._last_steps = np.zeros((2, 0), np.int64)  # of each place, on that clock
        self._snapshots: deque[_Snapshot] = deque()
        self._programs: dict[tuple[int, bool], Program] = {}
        self._allocate(0, _LEAST_CAPACITY)

    @property
    def nbytes(self) -> int:
        return 2 * self._logits.nbytes + 3 * self._slots.history.nbytes

    def forget_programs(self) -> None:
        """They hold the KV cache that they were compiled for."""
        self._programs.clear()

    def admit(self, groups: Sequence[SequenceGroup], expected: int) -> None:
        """If the buffers must grow, they make room for so many more groups too."""
        count = len(self.running) + len(groups)
        places = [place for place in range(count) if place not in self.running][: len(groups)]
        self._width = max(self._width, self._backend.bucket(count))
        longest = max(group.item.params.max_new_tokens for group in groups)
        if self._width > len(self._last_steps) or longest > self._slots.capacity:
            self._grow(self._backend.bucket(count + expected), next_power_of_two(longest))
        for place, group in zip(places, groups, strict=True):
            self.running[place], group.place = group, place
            self._sampling += group.item.params.do_sample
        self._first_steps[places] = self._clock
        self._last_steps[places] = [self._clock + group.item.params.max_new_tokens for group in groups]
        self._start(places, groups)

    def remove(self, groups: Sequence[SequenceGroup], are_done: bool = False) -> None:
        places = [group.place for group in groups]
        if places and not are_done:
            self._stop(places)
        for group in groups:
            del self.running[group.place]
            self._sampling -= group.item.params.do_sample
        self._last_steps[places] = 0
        if not self.running:
            self._width, self.has_stepped = 0, False
            self._snapshots.clear()

    def step(self, kv_cache: Tensor) -> None:
        """A few positions, and then a snapshot. A device that the host waits for anyway is first asked for news."""
        self._narrow()
        if steps := min(self._backend.steps_per_copy, self._steps_left):
            key = self._width * self.beams, self._sampling > 0
            if key not in self._programs:
                self._programs[key] = self._compile(*key, kv_cache)
            for _ in range(steps):
                self._programs[key]()
            self._clock, self.has_stepped = self._clock + steps, True
        if (steps or not self._snapshots) and (self._backend.copies_in_flight or self._has_news()):
            self._snapshots.append(self._snapshot())

    def collect(self) -> list[tuple[SequenceGroup, list[Answer] | Exception]]:
        """Removes the groups that the oldest snapshot shows to have ended, and tells the listeners of the others."""
        if len(self._snapshots) <= self._backend.copies_in_flight and self._steps_left:
            return []
        running, is_due, wait = self._snapshots.popleft()
        table = wait().numpy().reshape(len(is_due), self.beams, -1)
        is_done, lengths, tokens = table[:, 0, 0] > 0, table[..., 1], table[..., 5:]
        running_scores, scores = table[..., 2].view(np.float32), table[..., 3].view(np.float32)
        is_nan = np.isnan(running_scores.max(1)) | np.isnan(scores.max(1))
        has_ended = is_done | is_due | is_nan

        def answers(place: int) -> Iterator[Answer]:
            for beam in np.argsort(-scores[place], kind="stable") if self.beams > 1 else (0,):
                yield Answer(tokens[place, beam, : lengths[place, beam]].tolist(), float(scores[place, beam]))

        def is_current(group: SequenceGroup | None) -> bool:
            return group is not None and self.running.get(group.place) is group

        if self.beams == 1:
            for place, group in running.items():
                if group.request.listeners and is_current(group) and not is_nan[place]:
                    group.request.stream(next(answers(place)).ids)
        ended = [place for place in np.flatnonzero(has_ended).tolist() if is_current(running.get(place))]
        self.remove([running[place] for place in ended], are_done=bool(is_done[ended].all()))
        return [(running[place], not_a_number() if is_nan[place] else [*answers(place)]) for place in ended]

    def mark_written(self) -> None:
        for place, group in self.running.items():
            group.own.written = min(int(self._clock - self._first_steps[place]) * self.beams, group.own.rows)

    def follow(self, origins: Mapping[Span, int]) -> None:
        """After the spans of the KV cache have moved from these rows."""
        shifts = np.zeros((self._slots.count // self.beams, 2), np.int32)
        for place, group in self.running.items():
            shifts[place] = group.source.start - origins[group.source], group.own.start - origins[group.own]
        sent = self._backend.copy_to_device(shifts.repeat(self.beams, 0))
        self._slots.state[:, Field.SOURCE_START] += sent[:, 0]
        self._slots.cache_indirection.add_(sent[:, 1:])

    @property
    def _steps_left(self) -> int:
        return max(int(self._last_steps.max()) - self._clock, 0)

    def _allocate(self, places: int, capacity: int) -> None:
        config, count = self._network.config, places * self.beams

        def floats(*sizes: int) -> Tensor:
            return self._backend.empty(count, *sizes, dtype=torch.float32)

        def integers(*sizes: int) -> Tensor:
            return self._backend.empty(count, *sizes, dtype=torch.int32)

        ends, candidates = len(config.end_tokens), candidate_count(self.beams, len(config.end_tokens))
        self._slots = Slots(integers(len(Field)), floats(), integers(capacity + 1), integers(capacity), integers(ends))
        self._done = self._slots.state.zero_()[:, Field.DONE].fill_(1)
        self._slots.history[:, 0] = config.start_token
        self._slots.end_tokens[:] = self._backend.copy_to_device(np.array(config.end_tokens, np.int32))
        self._candidates = Candidates(integers(candidates), floats(candidates), floats(candidates))
        self._finished = Hypotheses(integers(capacity + 1), integers(), floats()) if self.beams > 1 else None
        self._logits, self._scratch = floats(config.vocabulary), floats(config.vocabulary)
        self._offsets = self._backend.copy_to_device(np.arange(capacity, dtype=np.int32) * self.beams)

    def _grow(self, places: int, capacity: int) -> None:
        held, kept = len(self._last_steps), self._lasting()
        places = held if self._width <= held else max(places, self._backend.bucket(held * 3 // 2))
        self._programs.clear()
        self._allocate(places, max(capacity, self._slots.capacity))
        for new, old in zip(self._lasting(), kept, strict=True) if self.running else ():
            new[tuple(map(slice, old.shape))] = old
        self._first_steps, self._last_steps = np.pad(
            [self._first_steps, self._last_steps], [(0, 0), (0, places - held)]
        )

    def _lasting(self) -> list[Tensor]:
        """The buffers whose rows carry a sequence from one step to the next."""
        return [*vars(self._slots).values(), *(vars(self._finished).values() if self._finished else ())]

    def _start(self, places: list[int], groups: Sequence[SequenceGroup]) -> None:
        # Each slot's state, and after it its number, its first row in the KV cache and its score.
        table, beams = np.zeros((len(groups), self.beams, len(Field) + 3), np.int32), np.arange(self.beams)
        table[..., Field.TOKEN] = self._network.config.start_token
        table[..., Field.SOURCE_START : Field.SOURCE_LENGTH + 1] = [[(x.source.start, x.source.rows)] for x in groups]
        table[..., Field.MIN_TOKENS : len(Field)] = np.stack([x.item.params.fields for x in groups])[:, None]
        for row, group in zip(table, groups, strict=True) if self._sampling else ():
            row[:, Field.RANDOM_KEY] = group.item.random_keys(group.number)
        table[..., -3] = self._slots_of(places)
        table[..., -2] = np.array([group.own.start for group in groups])[:, None] + beams
        table[:, 1:, -1] = _UNUSED_BEAM
        sent = self._backend.copy_to_device(table.reshape(-1, table.shape[2]))
        rows, slots = sent[:, -3].long(), self._slots
        slots.state.index_copy_(0, rows, sent[:, :-3])
        slots.scores.index_copy_(0, rows, sent[:, -1].view(torch.float32))
        slots.cache_indirection.index_copy_(0, rows, sent[:, -2:-1] + self._offsets)
        if self._finished:
            self._finished.scores.index_fill_(0, rows, -math.inf)
            self._finished.lengths.index_fill_(0, rows, 0)

    def _stop(self, places: Sequence[int]) -> None:
        rows = self._backend.copy_to_device(self._slots_of(places).ravel())
        self._done.index_fill_(0, rows, 1)

    def _narrow(self) -> None:
        """Along a ladder of widths, since each is a program to compile. The KV cache stays where it is."""
        width, backend = self._width, self._backend
        fewest = max(len(self.running), backend.fewest_slots / self.beams)
        while (narrower := math.floor(width * backend.narrowing)) >= fewest:
            width = narrower
        if width < self._width and (origins := [place for place in self.running if place >= width]):
            places = [place for place in range(width) if place not in self.running][: len(origins)]
            old, new = backend.copy_to_device(np.stack([self._slots_of(origins), self._slots_of(places)])).flatten(1)
            for buffer in self._lasting():
                buffer[new] = buffer[old]
            self._stop(origins)
            for steps in (self._first_steps, self._last_steps):
                steps[places], steps[origins] = steps[origins], 0
            for origin, place in zip(origins, places, strict=True):
                self.running[place] = group = self.running.pop(origin)
                group.place = place
        self._width = width

    def _has_news(self) -> bool:
        """A step leaves the host's caches cold, and a snapshot then takes a tenth as long as a lone sequence's step."""
        done, scores, beams = self._done.tolist(), self._slots.scores.tolist(), self.beams
        return any(
            done[place * beams]
            or group.request.listeners
            or self._last_steps[place] <= self._clock
            or any(map(math.isnan, scores[place * beams : (place + 1) * beams]))
            for place, group in self.running.items()
        )

    def _snapshot(self) -> _Snapshot:
        """One copy of each slot's done flag, its answer's length, its own and its answer's score, and the tokens."""
        count, slots, finished = self._width * self.beams, self._slots, self._finished
        longest = self._clock - int(self._first_steps[self._last_steps > 0].min())
        tokens, lengths, scores = (
            vars(finished).values() if finished else (slots.history, slots.state[:, Field.POSITION], slots.scores)
        )
        columns = self._done, lengths, slots.scores.view(torch.int32), scores.view(torch.int32)
        table = torch.cat([*(column[:count, None] for column in columns), tokens[:count, : longest + 1]], 1)
        is_due = self._last_steps[: self._width] <= self._clock
        return _Snapshot(dict(self.running), is_due, self._backend.copy_to_host(table))

    def _slots_of(self, places: Sequence[int]) -> np.ndarray:
        return np.array(places, np.int64)[:, None] * self.beams + np.arange(self.beams)

    def _compile(self, count: int, may_sample: bool, kv_cache: Tensor) -> Program:
        slots, candidates = _first(self._slots, count), _first(self._candidates, count)
        logits, scratch = self._logits[:count], self._scratch[:count]
        advance: Step = Advance(candidates, slots)
        if self._finished:
            advance = AdvanceBeams(candidates, slots, self.beams, _first(self._finished, count))
        sample = Sample(logits, scratch, slots, candidates, may_sample)
        return self._backend.compile([*self._network.step(slots, kv_cache, logits), sample, advance])


def _first(buffers: Buffers, count: int) -> Buffers:
    return replace(buffers, **{name: buffer[:count] for name, buffer in vars(buffers).items()})

"""The running batch for one number of beams: its slots on the device, and the programs that step them.

A place holds one sequence group, in as many adjacent slots as it has beams. The host learns what has ended from a
snapshot of the slots, which it reads only once later steps are queued, so the device never waits for it.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Program
from pentode.core.sizes import next_power_of_two
from pentode.ir.plan import Advance, AdvanceBeams, Sample, Step
from pentode.ir.slots import ENDED, PARAMETER_FIELDS, PAUSED, TABLE_FIELDS, Candidates, Field, Hypotheses, Slots
from pentode.ir.tables import MID_TEXT
from pentode.runtime.engine.callback import Callback, Question
from pentode.runtime.engine.kv_cache import Span
from pentode.runtime.engine.request import Answer, not_a_number
from pentode.runtime.engine.sequence_group import SequenceGroup
from pentode.runtime.engine.snapshot import Snapshot, copy_slots
from pentode.runtime.engine.table_pool import TablePool
from pentode.runtime.network import Network

Outcomes = list[tuple[SequenceGroup, list[Answer] | Exception]]
Buffers = TypeVar("Buffers", Slots, Candidates, Hypotheses)

_LEAST_CAPACITY = 256  # positions. More of them need new programs, and cost little.


class _Copy(NamedTuple):
    running: dict[int, SequenceGroup]
    is_due: np.ndarray  # for each place, whether it has had all its steps, whatever the device says
    wait: Callable[[], Snapshot]


class Batch:
    """Its methods queue work, and only `collect` waits for any."""

    def __init__(self, network: Network, beams: int, candidates: int, notify: Callable[[], None]) -> None:
        """A callback's thread calls `notify` when it has answered."""
        self._network, self._backend, self.beams, self._candidate_count = network, network.backend, beams, candidates
        self.running: dict[int, SequenceGroup] = {}  # by place
        self.has_stepped = False  # since it was last empty
        self._width, self._clock = 0, 1  # places that a step runs; steps so far
        self._sampling = self._controlled = self._calling = 0  # how many groups sample, have controls, have a callback
        self._first_steps, self._last_steps = np.zeros((2, 0), np.int64)  # of each place, on that clock
        self._paused: dict[SequenceGroup, Question] = {}
        self._copies: deque[_Copy] = deque()
        self._programs: dict[tuple[int, bool, bool], Program] = {}
        self._tables, self._notify = TablePool(self._backend), notify
        self._allocate(0, _LEAST_CAPACITY)

    @property
    def nbytes(self) -> int:
        return 2 * self._logits.nbytes + 6 * self._slots.history.nbytes + 2 * self._tables.buffer.nbytes

    @property
    def is_paused(self) -> bool:
        """Whether every group waits for its callback."""
        return len(self._paused) == len(self.running)

    def forget_programs(self) -> None:
        """They hold the KV cache that they were compiled for."""
        self._programs.clear()

    def admit(self, groups: Sequence[SequenceGroup], expected: int) -> None:
        """If the buffers must grow, they make room for so many more groups too."""
        count = len(self.running) + len(groups)
        places = [place for place in range(count) if place not in self.running][: len(groups)]
        self._width = max(self._width, self._backend.bucket(count))
        longest = max(len(group.item.prefix) + group.item.params.max_new_tokens for group in groups)
        if self._width > len(self._last_steps) or longest > self._slots.capacity:
            self._grow(self._backend.bucket(count + expected), next_power_of_two(longest))
        for place, group in zip(places, groups, strict=True):
            self.running[place], group.place = group, place
        self._count(groups, 1)
        self._first_steps[places] = [self._clock - len(group.item.prefix) for group in groups]
        self._last_steps[places] = [
            self._clock + (0 if x.item.callback else x.item.params.max_new_tokens) for x in groups
        ]
        self._start(groups)
        if self._calling:
            start = self._network.config.start_token
            self._ask({group: [[start, *group.item.prefix]] * self.beams for group in groups if group.item.callback})

    def remove(self, groups: Sequence[SequenceGroup], are_done: bool = False) -> None:
        places = [group.place for group in groups]
        if places and not are_done:
            self._set_done(places, ENDED)
        for group in groups:
            del self.running[group.place]
            if question := self._paused.pop(group, None):
                question.is_withdrawn = True
        self._count(groups, -1)
        self._last_steps[places] = 0
        if not self.running:
            self._width, self.has_stepped = 0, False
            self._copies.clear()

    def resume(self) -> Outcomes:
        """Let the groups whose callback has answered take one step. Removes those for which it raised."""
        if not self._paused:
            return []
        busy = {group.item.callback for group, question in self._paused.items() if question.allowed is None}
        answered = {group: x.allowed for group, x in self._paused.items() if group.item.callback not in busy}
        failed: Outcomes = [(group, x) for group, x in answered.items() if isinstance(x, Exception)]
        self.remove([group for group, _ in failed])
        if going := {group: x for group, x in answered.items() if isinstance(x, list)}:
            for group, allowed in going.items():
                group.allowed = allowed
                del self._paused[group]
            self._write_tables(going)
            self._set_done(places := [group.place for group in going], 0)
            self._last_steps[places] = self._clock + 1
        return failed

    def step(self, kv_cache: Tensor) -> None:
        """A few positions, and then a snapshot. A device that the host waits for anyway is first asked for news."""
        self._narrow()
        if steps := min(self._backend.steps_per_copy, self._steps_left):
            key = self._width * self.beams, self._sampling > 0, self._controlled > 0
            if key not in self._programs:
                self._programs[key] = self._compile(*key, kv_cache)
            for _ in range(steps):
                self._programs[key]()
            self._clock, self.has_stepped = self._clock + steps, True
        if (steps or not self._copies) and (self._backend.copies_in_flight or self._has_news()):
            self._copies.append(self._copy())

    def collect(self) -> Outcomes:
        """Removes the groups that the oldest snapshot shows to have ended, and tells the listeners of the others."""
        if len(self._copies) <= (self._backend.copies_in_flight if self._steps_left else 0):
            return []
        running, is_due, wait = self._copies.popleft()
        seen = wait()
        is_nan = np.isnan(seen.running_scores.max(1)) | np.isnan(seen.scores.max(1))
        has_ended = (seen.done == ENDED) | (is_due & (seen.done != PAUSED)) | is_nan

        def current(chosen: np.ndarray) -> list[tuple[int, SequenceGroup]]:
            groups = ((place, running.get(place)) for place in np.flatnonzero(chosen).tolist())
            return [(place, group) for place, group in groups if group and self.running.get(group.place) is group]

        if self.beams == 1:
            for place, group in running.items():
                is_sound = group.request.listeners and seen.scores[place, 0] > -math.inf
                if is_sound and self.running.get(group.place) is group:
                    group.request.stream(seen.tokens[place, 0, 1 : seen.lengths[place, 0] + 1].tolist())
        if self._calling:
            paused = [
                (x, group)
                for x, group in current(~has_ended & (seen.done == PAUSED))
                if seen.positions[x] > group.asked_at
            ]
            self._ask({group: group.histories(seen, place) for place, group in paused})
        ended = current(has_ended)
        self.remove([group for _, group in ended], are_done=all(seen.done[place] for place, _ in ended))
        return [(group, not_a_number() if is_nan[place] else group.outcome(seen, place)) for place, group in ended]

    def mark_written(self) -> None:
        for place, group in self.running.items():
            group.own.written = min(int(self._clock - self._first_steps[place]) * self.beams, group.own.rows)

    def follow(self, origins: Mapping[Span, int]) -> None:
        """After the spans of the KV cache have moved from these rows."""
        shifts, slots = np.zeros((self._slots.count // self.beams, 2), np.int32), self._slots
        for place, group in self.running.items():
            shifts[place] = group.shared.start - origins[group.shared], group.own.start - origins[group.own]
        sent = self._backend.copy_to_device(shifts.repeat(self.beams, 0))
        slots.state[:, Field.SOURCE_START] += sent[:, 0]
        is_prefix = self._positions < slots.state[:, Field.PREFIX_LENGTH, None]
        slots.cache_indirection.add_(torch.where(is_prefix, sent[:, :1], sent[:, 1:]))

    @property
    def _steps_left(self) -> int:
        return max(int(self._last_steps.max()) - self._clock, 0)

    def _count(self, groups: Iterable[SequenceGroup], change: int) -> None:
        for params in (group.item.params for group in groups):
            self._sampling += change * params.do_sample
            self._controlled += change * params.has_controls
            self._calling += change * params.pauses

    def _allocate(self, places: int, capacity: int) -> None:
        config, count, wide, few = self._network.config, places * self.beams, capacity + 1, self._candidate_count

        def floats(*sizes: int) -> Tensor:
            return self._backend.empty(count, *sizes, dtype=torch.float32)

        def integers(*sizes: int) -> Tensor:
            return self._backend.empty(count, *sizes, dtype=torch.int32)

        self._slots = Slots(integers(len(Field)), floats(), integers(wide), floats(wide), integers(capacity))
        self._done = self._slots.state.zero_()[:, Field.DONE].fill_(ENDED)
        self._slots.history[:, 0] = config.start_token
        self._candidates = Candidates(integers(few), integers(few), floats(few), floats(few), floats(few))
        self._finished = Hypotheses(integers(wide), floats(wide), integers(), floats()) if self.beams > 1 else None
        self._scratch = floats(config.vocabulary), floats(wide)
        self._logits = floats(config.vocabulary)
        self._positions = self._backend.copy_to_device(np.arange(capacity, dtype=np.int32))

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

    def _start(self, groups: Sequence[SequenceGroup]) -> None:
        # Each slot's state, and after it its number, its first row in the KV cache and its score.
        table, items = np.zeros((len(groups), self.beams, len(Field) + 3), np.int32), [group.item for group in groups]
        table[..., TABLE_FIELDS] = self._table_offsets(groups)
        table[..., Field.TOKEN] = self._network.config.start_token
        sources = [[(group.shared.start, group.item.source.visible_length)] for group in groups]
        table[..., Field.SOURCE_START : Field.SOURCE_LENGTH + 1] = sources
        table[..., PARAMETER_FIELDS] = np.stack([item.params.fields for item in items])[:, None]
        table[..., Field.DONE] = PAUSED * table[..., Field.PAUSES]
        for row, group in zip(table, groups, strict=True) if self._sampling else ():
            row[:, Field.RANDOM_KEY] = group.item.random_keys(group.number)
        longest_prefix = max(len(item.prefix) for item in items)
        prefixes = np.zeros((len(groups), self.beams, longest_prefix), np.int32)
        for row, history, prefix in (
            zip(table, prefixes, (item.prefix for item in items), strict=True) if longest_prefix else ()
        ):
            if prefix:
                fields = [Field.TOKEN, Field.POSITION, Field.PREFIX_LENGTH, Field.STOP_STATE]
                row[:, fields], history[:, : len(prefix)] = (prefix[-1], len(prefix), len(prefix), MID_TEXT), prefix
        table[..., -3] = self._slots_of([group.place for group in groups])
        table[..., -2] = np.array([group.own.start for group in groups])[:, None] + np.arange(self.beams)
        # Beams start alike, so only the first may be extended. As in transformers, the others merely score very low,
        # unless choices could leave room for them among the answers.
        table.view(np.float32)[:, 1:, -1] = np.where(table[:, 1:, Field.CHOICES], -math.inf, -1e9)

        sent, slots = self._backend.copy_to_device(table.reshape(-1, table.shape[2])), self._slots
        rows, cache_rows = sent[:, -3].long(), sent[:, -2:-1].add(self._positions, alpha=self.beams)
        if longest_prefix:
            slots.history[rows, 1 : longest_prefix + 1] = self._backend.copy_to_device(prefixes).flatten(0, 1)
            start, length, count = (sent[:, x, None] for x in (Field.SOURCE_START, Field.SOURCE_LENGTH, Field.POSITION))
            shared = start + length + self._positions
            cache_rows = torch.where(self._positions < count, shared, cache_rows - count * self.beams)
        slots.state.index_copy_(0, rows, sent[:, :-3])
        slots.scores.index_copy_(0, rows, sent[:, -1].view(torch.float32))
        slots.cache_indirection.index_copy_(0, rows, cache_rows)
        if self._finished:
            self._finished.scores.index_fill_(0, rows, -math.inf)
            self._finished.lengths.index_fill_(0, rows, 0)

    def _table_offsets(self, groups: Collection[SequenceGroup]) -> np.ndarray:
        """[groups, beams, tables], once they are in the pool. To make room, it may move those of every group."""
        pool, buffer = self._tables, self._tables.buffer
        if not pool.add(table for group in groups for table in group.all_tables):
            pool.refill(table for group in self.running.values() for table in group.all_tables)
            self._write_tables(self.running.values())
            if pool.buffer is not buffer:
                self._programs.clear()
        offsets = np.zeros((len(groups), self.beams, len(Field)), np.int32)
        for row, group in zip(offsets, groups, strict=True):
            for field, table in group.tables.items():
                row[:, field] = pool.offset(table)
            if group.allowed:
                row[:, Field.CHOICES] = [*map(pool.offset, group.allowed)]
        return offsets[..., TABLE_FIELDS]

    def _write_tables(self, groups: Collection[SequenceGroup]) -> None:
        offsets = self._backend.copy_to_device(np.ascontiguousarray(self._table_offsets(groups)))
        rows = self._backend.copy_to_device(self._slots_of([group.place for group in groups]).ravel())
        self._slots.state[:, TABLE_FIELDS].index_copy_(0, rows, offsets.flatten(0, 1))

    def _ask(self, histories: Mapping[SequenceGroup, Sequence[list[int] | None]]) -> None:
        by_callback: dict[Callback, list[Question]] = {}
        for group, beams in histories.items():
            assert group.item.callback is not None
            group.asked_at, self._paused[group] = len(beams[0] or ()) - 1, Question(group.item.index, beams)
            by_callback.setdefault(group.item.callback, []).append(self._paused[group])
        for callback, questions in by_callback.items():
            callback.ask(questions, self._notify)

    def _set_done(self, places: Sequence[int], value: int) -> None:
        self._done.index_fill_(0, self._backend.copy_to_device(self._slots_of(places).ravel()), value)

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
            self._set_done(origins, ENDED)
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
            if group not in self._paused
        )

    def _copy(self) -> _Copy:
        longest = self._clock - int(self._first_steps[self._last_steps > 0].min())
        wait = copy_slots(
            self._backend, self._slots, self._finished, self._width, self.beams, longest, self._calling > 0
        )
        return _Copy(dict(self.running), self._last_steps[: self._width] <= self._clock, wait)

    def _slots_of(self, places: Sequence[int]) -> np.ndarray:
        return np.array(places, np.int64)[:, None] * self.beams + np.arange(self.beams)

    def _compile(self, count: int, may_sample: bool, has_controls: bool, kv_cache: Tensor) -> Program:
        slots, candidates = _first(self._slots, count), _first(self._candidates, count)
        logits, scratch, gathered = (buffer[:count] for buffer in (self._logits, *self._scratch))
        advance: Step = Advance(candidates, slots)
        if self._finished:
            advance = AdvanceBeams(candidates, slots, self.beams, _first(self._finished, count))
        sample = Sample(logits, scratch, gathered, self._tables.buffer, slots, candidates, may_sample, has_controls)
        return self._backend.compile([*self._network.step(slots, kv_cache, logits), sample, advance])


def _first(buffers: Buffers, count: int) -> Buffers:
    return replace(buffers, **{name: buffer[:count] for name, buffer in vars(buffers).items()})

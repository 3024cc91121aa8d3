"""A batch's buffers on the device, and the programs over them. Its methods queue work, and wait only for drafts.

A place holds one sequence group, in as many adjacent slots as it has beams.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Program
from pentode.ir.plan import Advance, AdvanceBeams, Sample, Step
from pentode.ir.slots import (
    ENDED,
    PARAMETER_FIELDS,
    PAUSED,
    TABLE_FIELDS,
    Candidates,
    Field,
    Hypotheses,
    Slots,
    first_rows,
)
from pentode.ir.tables import MID_TEXT
from pentode.runtime.engine.drafter import Drafter
from pentode.runtime.engine.kv_cache import Span
from pentode.runtime.engine.needs import Needs
from pentode.runtime.engine.request import Started, start_of
from pentode.runtime.engine.sequence_group import SequenceGroup
from pentode.runtime.engine.snapshot import Snapshot, copy_slots
from pentode.runtime.engine.table_pool import TablePool
from pentode.runtime.network import Network

_LEAST_CAPACITY = 256  # positions. More of them need new programs, and cost little.
_TABLES = [*Field][TABLE_FIELDS]


class SlotBuffers:
    def __init__(self, network: Network, beams: int, candidates: int, running: Mapping[int, SequenceGroup]) -> None:
        """`running` is the batch's own, by place."""
        self._network, self._backend, self._running = network, network.backend, running
        self._beams, self._candidate_count, self._tables = beams, candidates, TablePool(self._backend)
        self._programs: dict[tuple[int, Needs], Program] = {}
        self.drafter = Drafter.of(network) if beams == 1 else None
        self._has_other_starts = False  # in its histories, than the network's own
        self._allocate(0, _LEAST_CAPACITY)

    @property
    def nbytes(self) -> int:
        return 2 * self._logits.nbytes + 6 * self.slots.history.nbytes + 2 * self._tables.buffer.nbytes

    def forget_programs(self) -> None:
        self._programs.clear()
        if self.drafter:
            self.drafter.forget_programs()

    def step_drafts(self, needs: Needs, kv_cache: Tensor) -> int:
        """One step of every place, if any has a draft. Returns the number of tokens that were drafted."""
        if self.drafter is None or len(self._running) >= self.drafter.most_forks:
            return 0
        return self.drafter.step(self.slots, self._tables.buffer, needs, kv_cache)

    def program(self, places: int, needs: Needs, kv_cache: Tensor) -> Program:
        """One step of the first places."""
        if (key := (places, needs)) not in self._programs:
            count = places * self._beams
            slots, candidates = first_rows(self.slots, count), first_rows(self._candidates, count)
            logits, *scratch = (buffer[:count] for buffer in (self._logits, *self._scratch))
            sample = Sample(logits, scratch[0], scratch[1], self._tables.buffer, slots, candidates, *needs[:2])
            advance: Step = Advance(candidates, slots)
            if self._finished:
                advance = AdvanceBeams(candidates, slots, self._beams, first_rows(self._finished, count))
            self._programs[key] = self._backend.compile(
                [*self._network.step(slots, self._beams, kv_cache, logits, needs.screening), sample, advance]
            )
        return self._programs[key]

    def grow(self, places: int, capacity: int) -> None:
        kept = self._lasting()
        self.forget_programs()
        self._allocate(places, max(capacity, self.slots.capacity))
        for new, old in zip(self._lasting(), kept, strict=True) if self._running else ():
            new[tuple(map(slice, old.shape))] = old

    def start(self, groups: Sequence[SequenceGroup]) -> None:
        # Each slot's state, and after it its number, its first row in the KV cache and its score.
        table, slots = np.zeros((len(groups), self._beams, len(Field) + 3), np.int32), self.slots
        table[..., TABLE_FIELDS] = self._table_offsets(groups)
        table[..., : Field.RANDOM_KEY] = [[self._first_fields(group)] for group in groups]
        table[..., PARAMETER_FIELDS] = [[group.item.params.fields] for group in groups]
        table[..., -3:-1] = [[(group.place * self._beams, group.own.start)] for group in groups]
        for number, group in enumerate(groups):
            if group.item.params.do_sample:
                table[number, :, Field.RANDOM_KEY] = group.item.random_keys(group.number)
            if group.item.prefix:
                table[number, :, Field.PREFIX_LENGTH], table[number, :, Field.STOP_STATE] = (
                    len(group.item.prefix),
                    MID_TEXT,
                )
        if self._beams > 1:
            table[..., -3:-1] += np.arange(self._beams, dtype=np.int32)[:, None]
            # Beams start alike, so only the first may be extended. As in transformers, the others merely score very
            # low, unless choices could leave room for them among the answers.
            table.view(np.float32)[:, 1:, -1] = np.where(table[:, 1:, Field.CHOICES], -math.inf, -1e9)

        sent = self._backend.copy_to_device(table.reshape(-1, table.shape[2]))
        rows, cache_rows = sent[:, -3].long(), sent[:, -2:-1].add(self._positions, alpha=self._beams)
        if any(group.item.prefix for group in groups):
            cache_rows = self._start_prefixes(groups, rows, sent, cache_rows)
        if self._has_other_starts or any(type(group.item.prefix) is Started for group in groups):
            self._has_other_starts, usual = True, self._network.config.start_token
            starts = np.array([start_of(group.item.prefix, usual) for group in groups], np.int32)
            slots.history[:, 0].index_copy_(0, rows, self._backend.copy_to_device(starts.repeat(self._beams)))
        slots.state.index_copy_(0, rows, sent[:, :-3])
        slots.scores.index_copy_(0, rows, sent[:, -1].view(torch.float32))
        slots.cache_indirection.index_copy_(0, rows, cache_rows)
        if self._finished:
            self._finished.scores.index_fill_(0, rows, -math.inf)
            self._finished.lengths.index_fill_(0, rows, 0)

    def write_tables(self, groups: Collection[SequenceGroup]) -> None:
        offsets = self._backend.copy_to_device(self._table_offsets(groups)).flatten(0, 1)
        self.slots.state[:, TABLE_FIELDS].index_copy_(0, self._rows([group.place for group in groups]), offsets)

    def set_done(self, places: Sequence[int], value: int) -> None:
        self.done.index_fill_(0, self._rows(places), value)

    def move(self, origins: Sequence[int], places: Sequence[int]) -> None:
        old, new = self._rows([*origins, *places]).chunk(2)
        for buffer in self._lasting():
            buffer[new] = buffer[old]
        self.done.index_fill_(0, old, ENDED)

    def follow(self, origins: Mapping[Span, int]) -> None:
        """After the spans of the KV cache have moved from these rows."""
        shifts, slots = np.zeros((self.places, 2), np.int32), self.slots
        for place, group in self._running.items():
            shifts[place] = group.shared.start - origins[group.shared], group.own.start - origins[group.own]
        sent = self._backend.copy_to_device(shifts.repeat(self._beams, 0))
        slots.state[:, Field.SOURCE_START] += sent[:, 0]
        is_prefix = self._positions < slots.state[:, Field.PREFIX_LENGTH, None]
        slots.cache_indirection.add_(torch.where(is_prefix, sent[:, :1], sent[:, 1:]))

    def copy(self, places: int, longest: int, has_history: bool) -> Callable[[], Snapshot]:
        return copy_slots(self._backend, self.slots, self._finished, places, self._beams, longest, has_history)

    def _allocate(self, places: int, capacity: int) -> None:
        config, count, wide, few = self._network.config, places * self._beams, capacity + 1, self._candidate_count

        def floats(*sizes: int) -> Tensor:
            return self._backend.empty(count, *sizes, dtype=torch.float32)

        def integers(*sizes: int) -> Tensor:
            return self._backend.empty(count, *sizes, dtype=torch.int32)

        self.places, self.slots = (
            places,
            Slots(integers(len(Field)), floats(), integers(wide), floats(wide), integers(capacity)),
        )
        self.done = self.slots.state.zero_()[:, Field.DONE].fill_(ENDED)
        self.slots.history[:, 0] = config.start_token
        self._candidates = Candidates(integers(few), integers(few), floats(few), floats(few), floats(few))
        self._finished = Hypotheses(integers(wide), floats(wide), integers(), floats()) if self._beams > 1 else None
        self._logits, self._scratch = floats(config.vocabulary), (floats(config.vocabulary), floats(wide))
        self._positions = self._backend.copy_to_device(np.arange(capacity, dtype=np.int32))

    def _lasting(self) -> list[Tensor]:
        """The buffers whose rows carry a sequence from one step to the next."""
        return [*vars(self.slots).values(), *(vars(self._finished).values() if self._finished else ())]

    def _rows(self, places: Sequence[int]) -> Tensor:
        return self._backend.copy_to_device(
            np.add.outer(np.multiply(places, self._beams), np.arange(self._beams)).ravel()
        )

    def _first_fields(self, group: SequenceGroup) -> tuple[int, ...]:
        """From TOKEN to SOURCE_LENGTH."""
        prefix, shared = group.item.prefix, group.shared
        token = prefix[-1] if prefix else start_of(prefix, self._network.config.start_token)
        return token, len(prefix), PAUSED * group.item.params.pauses, shared.start, shared.rows - len(prefix)

    def _start_prefixes(self, groups: Sequence[SequenceGroup], rows: Tensor, state: Tensor, own_rows: Tensor) -> Tensor:
        """Returns their cache indirection: a prefix's rows follow its source's, and then come the group's own."""
        prefixes = np.zeros((len(groups), self._beams, max(len(group.item.prefix) for group in groups)), np.int32)
        for history, group in zip(prefixes, groups, strict=True):
            history[:, : len(group.item.prefix)] = group.item.prefix
        self.slots.history[rows, 1 : prefixes.shape[2] + 1] = self._backend.copy_to_device(prefixes).flatten(0, 1)
        start, length, count = (state[:, x, None] for x in (Field.SOURCE_START, Field.SOURCE_LENGTH, Field.POSITION))
        return torch.where(self._positions < count, start + length + self._positions, own_rows - count * self._beams)

    def _table_offsets(self, groups: Collection[SequenceGroup]) -> np.ndarray:
        """[groups, beams, tables], once they are in the pool. To make room, it may move those of every group."""
        pool, buffer = self._tables, self._tables.buffer
        distinct = {id(group.tables): group.tables for group in groups}  # the groups of a call mostly share theirs
        allowed = (table for group in groups for table in group.allowed)
        if not pool.add([*(table for own in distinct.values() for table in own.values()), *allowed]):
            pool.refill(table for group in self._running.values() for table in (*group.tables.values(), *group.allowed))
            self.write_tables(self._running.values())
            if pool.buffer is not buffer:
                self.forget_programs()
        rows = {key: [pool.offset(own[x]) if x in own else 0 for x in _TABLES] for key, own in distinct.items()}
        offsets = np.array([[rows[id(group.tables)]] for group in groups], np.int32).repeat(self._beams, 1)
        for number, group in enumerate(groups):
            if group.allowed:
                offsets[number, :, _TABLES.index(Field.CHOICES)] = [*map(pool.offset, group.allowed)]
        return offsets

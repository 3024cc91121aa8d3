"""Run a list of tasks in one parallel region.

A thread waits until every earlier task is done, then takes chunks by ticket. Unlike barriers, tickets work with any
number of threads: one that loses its core while it waits holds up nobody.
"""

import ctypes
from collections.abc import Iterator
from enum import IntEnum
from functools import cache

import numpy as np
import torch

from pentode.backends.cpu.atomics import call_address, increment, wait_for, ways_to_rest
from pentode.backends.cpu.ir import I8, Value, Variable, loop, repeat_while, share
from pentode.backends.cpu.isa import Isa
from pentode.backends.cpu.jit import Chunk, Task, address_of, kernel
from pentode.backends.cpu.pointer import CACHE_LINE, Pointer
from pentode.backends.cpu.quota import thread_count
from pentode.backends.cpu.team import run_on_threads
from pentode.core.sizes import round_up

# Python sees Ctrl-C only between regions, so a region ends after about this much work.
_REGION_MULTIPLY_ADDS = 2**35
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)  # a null pointer is index 0


class _Column(IntEnum):
    """Of the task table."""

    FUNCTION = 0
    CHUNKS_BEFORE = 1
    CHUNKS = 2
    LINKS = 3  # the rows, from this one on, whose chunks one ticket is for
    WORDS = 4


class _Counter(IntEnum):
    """A cache line each."""

    THREADS = 0
    DONE = 1
    TICKETS = 2  # of the first task, and so on


@kernel
def work(chunk: Chunk, table: Pointer, tasks: Value, counters: Pointer, scratch: Pointer, rests: Pointer) -> None:
    own_scratch = scratch.row(increment(counters.row(_Counter.THREADS)))
    task = Variable(0)
    with repeat_while(lambda: task.value < tasks):
        row, done = table.row(task.value), counters.row(_Counter.DONE)
        wait_for(done, row[_Column.CHUNKS_BEFORE], rests)
        _take_chunks(row, counters.row(task.value + _Counter.TICKETS), done, own_scratch)
        task.value += row[_Column.LINKS]


def _take_chunks(row: Pointer, tickets: Pointer, done: Pointer, scratch: Pointer) -> None:
    ticket = Variable(increment(tickets))
    with repeat_while(lambda: ticket.value < row[_Column.CHUNKS]):
        for link in loop(0, row[_Column.LINKS]):
            own = row.row(link)
            call_address(own[_Column.FUNCTION], (own + _Column.WORDS).address, ticket.value.ref, scratch.address)
        increment(done)
        ticket.value = increment(tickets)


@kernel
def deal(chunk: Chunk, function: Value, words: Value, scratch: Value, count: Value, run: Value, ticket: Value) -> None:
    """Share out one task's chunks, in runs. The last argument's own word is the counter."""
    counter = chunk.words + 5
    taken = Variable(increment(counter))
    with repeat_while(lambda: taken.value * run < count):
        for index in share(taken.value, run, count):
            call_address(function, words.ref, index.ref, scratch.ref)
        taken.value = increment(counter)


class Schedule:
    """Tasks, compiled and tabled. It owns its counters and scratch, so only one thread may run it at a time."""

    def __init__(self, tasks: list[Task], isa: Isa, threads: int) -> None:
        self.threads, self._tasks = threads, tasks
        self._counters = np.zeros((_Counter.TICKETS + len(tasks), CACHE_LINE // 8), np.int64)
        scratch_bytes = round_up(max((task.scratch_bytes for task in tasks), default=0), CACHE_LINE)
        scratch = torch.empty(threads, scratch_bytes, dtype=I8, device="cpu")
        self._regions = []
        self._addresses: list[tuple[np.ndarray, int]] = []  # where the tables hold those of the tasks' tensors
        for region in _regions(tasks):
            table = _table(region, isa)
            for row, task in zip(table[:, _Column.WORDS :], region, strict=True):
                self._addresses += [(row, word) for word in task.tensors]
            worker = work.task(
                threads,
                table=torch.from_numpy(table),
                tasks=len(region),
                counters=torch.from_numpy(self._counters),
                scratch=scratch,
                rests=ways_to_rest(),
            )
            # All threads or one: asked for some of them, OpenMP stops the others and later starts them again.
            team = threads if any(task.chunks > 1 for task in region) else 1
            self._regions.append((address_of(worker.variant, isa), worker.packed_words(), team, worker))

    def run(self) -> None:
        for function, words, team, _ in self._regions:
            self._counters.fill(0)
            run_on_threads(function, words, team)

    def run_at(self, addresses: list[int]) -> None:
        """With the tasks' tensors moved to these addresses."""
        for (row, word), address in zip(self._addresses, addresses, strict=True):
            row[word] = address
        self.run()


class Standalone:
    """A task that only reads its scratch, which each caller brings. It is quick to call, and from any thread."""

    def __init__(self, task: Task, isa: Isa) -> None:
        self._task, self._address = task, address_of(task.variant, isa)
        self._entry, self._words = _ENTRY(self._address), task.packed_words()
        self._dealer = _dealer(isa) if task.chunks > 1 else 0

    def run(self, scratch: bytes) -> None:
        if not self._dealer:
            self._entry(self._words, None, scratch)
            return
        threads, count = thread_count(), self._task.chunks
        run = max(1, min(count // (8 * threads), 64))  # long ones keep two threads out of one new huge page
        words, shared = ctypes.addressof(self._words), ctypes.c_int64.from_buffer(ctypes.c_char_p(scratch))
        run_on_threads(self._dealer, (ctypes.c_int64 * 6)(self._address, words, shared, count, run, 0), threads)


@cache
def _dealer(isa: Isa) -> int:
    return address_of(deal.task(0, function=0, words=0, scratch=0, count=0, run=0, ticket=0).variant, isa)


def _regions(tasks: list[Task]) -> Iterator[list[Task]]:
    first, work_done = 0, 0
    for end, task in enumerate(tasks, 1):
        work_done += task.multiply_adds
        if work_done > _REGION_MULTIPLY_ADDS or end == len(tasks):
            yield tasks[first:end]
            first, work_done = end, 0


def _table(tasks: list[Task], isa: Isa) -> np.ndarray:
    table, chunks = np.zeros((len(tasks), _Column.WORDS + max(len(task.words) for task in tasks)), np.int64), 0
    for row, task in zip(table, tasks, strict=True):
        entry = [address_of(task.variant, isa), chunks, task.chunks, 1 + task.feeds_next, *task.words]
        row[: len(entry)] = entry
        chunks += 0 if task.feeds_next else task.chunks
    return table

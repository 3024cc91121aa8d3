"""Run a list of tasks in one parallel region.

A thread waits until every earlier task is done, then takes chunks by ticket: those of its own share from the front, and
then what is left of the others' from the back. So it reads one run of weights, and meets the same rows in each task.
Unlike barriers, tickets work with any number of threads: one that loses its core while it waits holds up nobody.
"""

import ctypes
import struct
from collections.abc import Iterator
from enum import IntEnum
from functools import cache

import numpy as np
import torch

from pentode.backends.cpu import memory
from pentode.backends.cpu.atomics import call_address, increment, peek, wait_for, ways_to_rest
from pentode.backends.cpu.ir import I8, I64, Value, Variable, loop, repeat_while, select, when
from pentode.backends.cpu.isa import Isa
from pentode.backends.cpu.jit import Chunk, Task, address_of, kernel
from pentode.backends.cpu.pointer import CACHE_LINE, Pointer
from pentode.backends.cpu.quota import thread_count
from pentode.backends.cpu.team import run_on_threads
from pentode.core.sizes import round_up

# Python sees Ctrl-C only between regions, so a region ends after about this much work.
_REGION_MULTIPLY_ADDS = 2**35
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)  # a null pointer is index 0
_ARGUMENTS = struct.Struct("12q")  # of `work`, in which a pointer is an address and a stride
_LINE_WORDS = CACHE_LINE // 8
_STOLEN = 2**32  # a ticket counts thefts in these units, and below them the chunks that the owner took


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


_COUNTER_BYTES = len(_Counter) * CACHE_LINE
_FIXED_WORDS = (_ARGUMENTS.size + CACHE_LINE + _COUNTER_BYTES) // 8


@kernel
def work(
    chunk: Chunk,
    table: Pointer,
    tasks: Value,
    rests: Pointer,
    counters: Pointer,
    tickets: Pointer,
    scratch: Pointer,
    threads: Value,
) -> None:
    """`tickets` is [thread][task]."""
    thread, done, task = increment(counters.row(_Counter.THREADS)), counters.row(_Counter.DONE), Variable(0)
    with repeat_while(lambda: task.value < tasks):
        row = table.row(task.value)
        wait_for(done, row[_Column.CHUNKS_BEFORE], rests)
        _take_part(row, thread, threads, tickets + task.value, done, scratch.row(thread))
        task.value += row[_Column.LINKS]


def _take_part(row: Pointer, thread: Value, threads: Value, tickets: Pointer, done: Pointer, scratch: Pointer) -> None:
    chunks, turn = row[_Column.CHUNKS], Variable(0)
    with repeat_while(lambda: (turn.value < threads) & (peek(done) < row[_Column.CHUNKS_BEFORE] + chunks)):
        owner = (thread + turn.value) % threads
        first, end = (((owner + i) * chunks + threads - 1) // threads for i in (0, 1))
        taken = _take_chunks(row, first, end, turn.value > 0, tickets.row(owner), scratch)
        with when(taken > 0):
            increment(done, taken)
        with when(turn.value.equals(0)):
            for other in loop(0, threads):  # all at once, since each is in another core's cache
                tickets.row(other).prefetch(1)
        turn.value += 1


def _take_chunks(row: Pointer, first: Value, end: Value, steals: Value, ticket: Pointer, scratch: Pointer) -> Value:
    """Until that share has none left. Returns how many."""

    def has_more(count: Value) -> Value:
        return first + count % _STOLEN < end - count // _STOLEN

    taken = Variable(0)
    with repeat_while(lambda: has_more(peek(ticket))):
        count = increment(ticket, select(steals, _STOLEN, 1))
        with when(has_more(count)):
            index = select(steals, end - 1 - count // _STOLEN, first + count % _STOLEN)
            for link in loop(0, row[_Column.LINKS]):
                own = row.row(link)
                words = own + _Column.WORDS
                call_address(own[_Column.FUNCTION], words.address, index.ref, scratch.address, taken.value.ref)
            taken.value += 1
    return taken.value


class Schedule:
    """Tasks, compiled and tabled. It owns its scratch, so only one thread may run it at a time."""

    def __init__(self, tasks: list[Task], isa: Isa, threads: int) -> None:
        self.threads, self._tasks = threads, tasks
        self._scratch_bytes = round_up(max((task.scratch_bytes for task in tasks), default=0), CACHE_LINE)
        self._scratch = torch.empty(threads, self._scratch_bytes, dtype=I8, device="cpu")
        self._regions = [_Region(some, isa) for some in _regions(tasks)]
        rows = (row for region in self._regions for row in region.table[:, _Column.WORDS :])
        # Where the tables hold the addresses of the tasks' tensors.
        self._addresses = [(row, word) for row, task in zip(rows, tasks, strict=True) for word in task.tensors]

    def run(self) -> None:
        for region in self._regions:
            region.run(self.threads, self._scratch.data_ptr(), self._scratch_bytes)

    def run_at(self, addresses: list[int]) -> None:
        """With the tasks' tensors moved to these addresses."""
        for (row, word), address in zip(self._addresses, addresses, strict=True):
            row[word] = address
        self.run()


class Standalone:
    """A task whose scratch starts with arguments that each caller brings. It is quick to call, and from any thread."""

    def __init__(self, task: Task, isa: Isa) -> None:
        self._task, self._entry, self._words = task, _ENTRY(address_of(task.variant, isa)), task.packed_words()
        self._region = _Region([task], isa) if task.chunks > 1 or task.scratch_bytes else None

    def run(self, arguments: bytes) -> None:
        if not self._region:
            self._entry(self._words, None, arguments)
        elif stride := self._task.scratch_bytes:
            threads = thread_count()
            scratch = memory.result([threads, stride], I8)
            for thread in range(threads):
                ctypes.memmove(scratch.data_ptr() + thread * stride, arguments, len(arguments))
            self._region.run(threads, scratch.data_ptr(), stride)
        else:
            self._region.run(thread_count(), ctypes.c_int64.from_buffer(ctypes.c_char_p(arguments)).value, 0)


class _Region:
    """A table of tasks. Each run has counters of its own, so runs on different threads may overlap."""

    def __init__(self, tasks: list[Task], isa: Isa) -> None:
        self.table, self._function = _table(tasks, isa), _worker(isa)
        # All threads or one: asked for some of them, OpenMP stops the others and later starts them again.
        self._is_parallel = any(task.chunks > 1 for task in tasks)
        self._ticket_words = round_up(len(tasks), _LINE_WORDS)  # for each thread
        self._fixed = self.table.ctypes.data, self.table.shape[1], len(tasks), ways_to_rest().data_ptr(), 1

    def run(self, threads: int, scratch: int, scratch_stride: int) -> None:
        threads = threads if self._is_parallel else 1
        # The arguments, the counters and the tickets, with room to start the counters on a line of their own.
        frame = (ctypes.c_int64 * (_FIXED_WORDS + threads * self._ticket_words))()
        counters = round_up(ctypes.addressof(frame) + _ARGUMENTS.size, CACHE_LINE)
        shared = counters, _LINE_WORDS, counters + _COUNTER_BYTES, self._ticket_words
        _ARGUMENTS.pack_into(frame, 0, *self._fixed, *shared, scratch, scratch_stride, threads)
        run_on_threads(self._function, frame, threads)


@cache
def _worker(isa: Isa) -> int:
    words, scratch = (torch.empty(0, dtype=dtype, device="cpu") for dtype in (I64, I8))
    task = work.task(0, table=words, tasks=0, rests=words, counters=words, tickets=words, scratch=scratch, threads=0)
    return address_of(task.variant, isa)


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

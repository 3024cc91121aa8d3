"""Run a list of tasks in one parallel region, on PyTorch's own OpenMP threads.

A thread waits until every earlier task is done, then takes chunks by ticket. Unlike barriers, tickets work with any
number of threads: one that loses its core while it waits holds up nobody.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir

from pentode.backends.cpu.ir import (
    I8,
    I32,
    I64,
    Value,
    Variable,
    builder,
    call,
    constant,
    loop,
    repeat_while,
    share,
    target,
    when,
)
from pentode.backends.cpu.isa import Isa
from pentode.backends.cpu.jit import ENTRY_TYPE, Chunk, Task, address_of, kernel
from pentode.backends.cpu.pointer import CACHE_LINE, Pointer
from pentode.core.sizes import round_up

# Python sees Ctrl-C only between regions, so a region ends after about this much work.
_REGION_MULTIPLY_ADDS = 2**35
_SPINS_BEFORE_YIELDING = 2000
_YIELD_HINT = 1
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)  # a null pointer is index 0


class _Column(IntEnum):
    """Of the task table."""

    FUNCTION = 0
    CHUNKS_BEFORE = 1
    CHUNKS = 2
    WORDS = 3


class _Counter(IntEnum):
    """A cache line each."""

    THREADS = 0
    DONE = 1
    TICKETS = 2  # of the first task, and so on


@kernel
def work(chunk: Chunk, table: Pointer, tasks: Value, counters: Pointer, scratch: Pointer, yield_cpu: Value) -> None:
    own_scratch = scratch.row(_increment(counters.row(_Counter.THREADS)))
    for task in loop(0, tasks):
        row, done = table.row(task), counters.row(_Counter.DONE)
        _wait_for(done, row[_Column.CHUNKS_BEFORE], yield_cpu)
        _take_chunks(row, counters.row(task + _Counter.TICKETS), done, own_scratch)


def _take_chunks(row: Pointer, tickets: Pointer, done: Pointer, scratch: Pointer) -> None:
    function = builder().inttoptr(row[_Column.FUNCTION].ref, ENTRY_TYPE.as_pointer())
    ticket = Variable(_increment(tickets))
    with repeat_while(lambda: ticket.value < row[_Column.CHUNKS]):
        builder().call(function, [(row + _Column.WORDS).address, ticket.value.ref, scratch.address])
        _increment(done)
        ticket.value = _increment(tickets)


@kernel
def deal(chunk: Chunk, function: Value, words: Value, scratch: Value, count: Value, run: Value, ticket: Value) -> None:
    """Share out one task's chunks, in runs. The last argument's own word is the counter."""
    entry, counter = builder().inttoptr(function.ref, ENTRY_TYPE.as_pointer()), chunk.words + 5
    taken = Variable(_increment(counter))
    with repeat_while(lambda: taken.value * run < count):
        for index in share(taken.value, run, count):
            builder().call(entry, [Pointer.at(words, I8).address, index.ref, Pointer.at(scratch, I8).address])
        taken.value = _increment(counter)


def _increment(counter: Pointer) -> Value:
    return Value(builder().atomic_rmw("add", _word(counter), constant(1, I64).ref, "acq_rel"), I64)


def _wait_for(counter: Pointer, count: Value, yield_cpu: Value) -> None:
    spins = Variable(0)
    with repeat_while(lambda: Value(builder().load_atomic(_word(counter), "acquire", 8), I64) < count):
        spins.value += 1
        if target().is_arm:
            call("llvm.aarch64.hint", ir.VoidType(), constant(_YIELD_HINT, I32).ref)
        elif not target().is_portable:
            call("llvm.x86.sse2.pause", ir.VoidType())
        # The thread that we wait for may need this very core.
        with when((spins.value > _SPINS_BEFORE_YIELDING) & (yield_cpu > 0)):
            builder().call(builder().inttoptr(yield_cpu.ref, ir.FunctionType(ir.VoidType(), []).as_pointer()), [])


def _word(counter: Pointer) -> Any:
    return builder().bitcast(counter.address, ir.IntType(64).as_pointer())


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
                yield_cpu=_yield_address(),
            )
            words = (ctypes.c_int64 * len(worker.words))(*worker.words)
            # All threads or one: asked for some of them, OpenMP stops the others and later starts them again.
            team = threads if any(task.chunks > 1 for task in region) else 1
            self._regions.append((address_of(worker.variant, isa), words, team, worker))

    def run(self) -> None:
        for function, words, team, _ in self._regions:
            self._counters.fill(0)
            _fork_join()(function, words, team)

    def run_at(self, addresses: list[int]) -> None:
        """With the tasks' tensors moved to these addresses."""
        for (row, word), address in zip(self._addresses, addresses, strict=True):
            row[word] = address
        self.run()


class Standalone:
    """A task that only reads its scratch, which each caller brings. It is quick to call, and from any thread."""

    def __init__(self, task: Task, isa: Isa) -> None:
        self._task, self._address = task, address_of(task.variant, isa)
        self._entry, self._words = _ENTRY(self._address), (ctypes.c_int64 * len(task.words))(*task.words)
        self._dealer = _dealer(isa) if task.chunks > 1 else 0

    def run(self, scratch: bytes) -> None:
        if not self._dealer:
            self._entry(self._words, None, scratch)
            return
        threads, count = torch.get_num_threads(), self._task.chunks
        run = max(1, min(count // (8 * threads), 64))  # long ones keep two threads out of one new huge page
        words, shared = ctypes.addressof(self._words), ctypes.c_int64.from_buffer(ctypes.c_char_p(scratch))
        _fork_join()(self._dealer, (ctypes.c_int64 * 6)(self._address, words, shared, count, run, 0), threads)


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
        entry = [address_of(task.variant, isa), chunks, task.chunks, *task.words]
        row[: len(entry)] = entry
        chunks += task.chunks
    return table


@cache
def _yield_address() -> int:
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0 if os.name == "posix" else 0


_ForkJoin = Callable[[int, Any, int], None]


def _on_python_threads(function: int, words: Any, threads: int) -> None:
    worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)  # calls through it release the GIL
    helpers = [threading.Thread(target=worker, args=[words]) for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    try:
        worker(words)
    finally:
        for helper in helpers:
            helper.join()


@cache
def _on_openmp() -> _ForkJoin | None:
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel  # found among the libraries that PyTorch links
    except (AttributeError, OSError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return lambda function, words, threads: parallel(function, words, threads, 0)


_forked = False


def _fork_join() -> _ForkJoin:
    # In a forked child, OpenMP would wait for ever for threads that stayed with the parent.
    return _on_python_threads if _forked else _on_openmp() or _on_python_threads


def pool_name() -> str:
    return "Python threads" if _fork_join() is _on_python_threads else "PyTorch's OpenMP pool"


def _note_fork() -> None:
    global _forked
    _forked = True
    if _on_openmp.cache_info().currsize:
        torch.set_num_threads(1)  # our threads were PyTorch's too, and its own operators would wait for them


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)

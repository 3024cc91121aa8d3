"""Keep the pool's threads through many short runs.

OpenMP's threads spin at both ends of a region. Beside a busy process two of them share a core, and each spin costs a
whole time slice. A team stays in one region, yields as it waits, and never waits for a thread that has not turned up.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch

from pentode.backends.cpu.atomics import call_address, exchange, increment, wait_for, ways_to_rest
from pentode.backends.cpu.ir import Variable, repeat_while, when
from pentode.backends.cpu.isa import Isa
from pentode.backends.cpu.jit import Chunk, Kernel, address_of, kernel
from pentode.backends.cpu.pointer import CACHE_LINE, Pointer
from pentode.backends.cpu.pools import Worker, pool
from pentode.backends.cpu.quota import thread_count

_EPOCH = 2**16  # the gate counts epochs in these units, and below them the threads that came in this epoch
_LAST_EPOCH = 2**46


class _Shared(IntEnum):
    """A cache line each."""

    GATE = 0  # open in odd epochs
    LEFT = 1
    CALL = 2  # a function and its words


@kernel
def lead(chunk: Chunk, shared: Pointer, rests: Pointer) -> None:
    gate, left = shared.row(_Shared.GATE), shared.row(_Shared.LEFT)
    epoch = gate[0] // _EPOCH
    left[0] = 0
    exchange(gate, (epoch + 1) * _EPOCH)
    _make_call(shared)
    wait_for(left, exchange(gate, (epoch + 2) * _EPOCH) % _EPOCH, rests)


@kernel
def follow(chunk: Chunk, shared: Pointer, rests: Pointer) -> None:
    gate, epoch = shared.row(_Shared.GATE), Variable(0)
    with repeat_while(lambda: epoch.value < _LAST_EPOCH):
        wait_for(gate, (epoch.value + 1 | 1) * _EPOCH, rests)
        epoch.value = increment(gate) // _EPOCH
        with when((epoch.value & 1).equals(1)):
            _make_call(shared)
            increment(shared.row(_Shared.LEFT))


def _make_call(shared: Pointer) -> None:
    posted = shared.row(_Shared.CALL)
    call_address(posted[0], posted[1].ref)


class _Team:
    def __init__(self, isa: Isa, threads: int) -> None:
        self.threads, self._isa = threads, isa
        self._shared = np.zeros((len(_Shared), CACHE_LINE // 8), np.int64)
        address, self._words = self._bound(lead)
        self._lead = Worker(address)

    def gathered(self) -> AbstractContextManager[None]:
        return pool().beside(*self._bound(follow), self.threads, self._dismiss)

    def run(self, function: int, words: Any) -> None:
        self._shared[_Shared.CALL, :2] = function, ctypes.addressof(words)
        self._lead(self._words)

    def _dismiss(self) -> None:
        self._shared[_Shared.GATE, 0] = _LAST_EPOCH * _EPOCH

    def _bound(self, role: Kernel) -> tuple[int, Any]:
        task = role.task(1, shared=torch.from_numpy(self._shared), rests=ways_to_rest())
        return address_of(task.variant, self._isa), task.packed_words()


class _Here(threading.local):
    team: _Team | None = None


_here = _Here()


@contextmanager
def keeping_threads(isa: Isa) -> Iterator[None]:
    """Meanwhile, PyTorch's own operators have only the calling thread."""
    if _here.team or thread_count() == 1:
        yield
        return
    team = _Team(isa, thread_count())
    try:
        _here.team = team
        with team.gathered():
            yield
    finally:
        _here.team = None


def run_on_threads(function: int, words: Any, threads: int) -> None:
    """On the calling thread, and at most so many in all."""
    if (team := _here.team) and team.threads == threads:
        team.run(function, words)
    else:
        pool().run(function, words, threads)

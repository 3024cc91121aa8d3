"""Keep the pool's threads through many short runs.

OpenMP's threads spin at both ends of a region. Beside a busy process two of them share a core, and each spin costs a
whole time slice. A crew stays in one region, yields as it waits, and never waits for a thread that has not turned up.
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

_TURN = 2**16  # the gate counts turns in these units, and below them the threads that came in this turn
_LAST_TURN = 2**46


class _Board(IntEnum):
    """A cache line each."""

    GATE = 0  # open in odd turns
    LEFT = 1
    CALL = 2  # a function and its words


@kernel
def lead(chunk: Chunk, board: Pointer, rests: Pointer) -> None:
    gate, left = board.row(_Board.GATE), board.row(_Board.LEFT)
    turn = gate[0] // _TURN
    left[0] = 0
    exchange(gate, (turn + 1) * _TURN)
    _make_call(board)
    wait_for(left, exchange(gate, (turn + 2) * _TURN) % _TURN, rests)


@kernel
def follow(chunk: Chunk, board: Pointer, rests: Pointer) -> None:
    gate, turn = board.row(_Board.GATE), Variable(0)
    with repeat_while(lambda: turn.value < _LAST_TURN):
        wait_for(gate, (turn.value + 1 | 1) * _TURN, rests)
        turn.value = increment(gate) // _TURN
        with when((turn.value & 1).equals(1)):
            _make_call(board)
            increment(board.row(_Board.LEFT))


def _make_call(board: Pointer) -> None:
    posted = board.row(_Board.CALL)
    call_address(posted[0], posted[1].ref)


class _Crew:
    def __init__(self, isa: Isa, threads: int) -> None:
        self.threads, self._isa = threads, isa
        self._board = np.zeros((len(_Board), CACHE_LINE // 8), np.int64)
        address, self._words = self._bound(lead)
        self._lead = Worker(address)

    def gathered(self) -> AbstractContextManager[None]:
        return pool().beside(*self._bound(follow), self.threads, self._dismiss)

    def run(self, function: int, words: Any) -> None:
        self._board[_Board.CALL, :2] = function, ctypes.addressof(words)
        self._lead(self._words)

    def _dismiss(self) -> None:
        self._board[_Board.GATE, 0] = _LAST_TURN * _TURN

    def _bound(self, role: Kernel) -> tuple[int, Any]:
        task = role.task(1, board=torch.from_numpy(self._board), rests=ways_to_rest())
        return address_of(task.variant, self._isa), task.packed_words()


class _Here(threading.local):
    crew: _Crew | None = None


_here = _Here()


@contextmanager
def keeping_threads(isa: Isa) -> Iterator[None]:
    """Meanwhile, PyTorch's own operators have only the calling thread."""
    if _here.crew or thread_count() == 1:
        yield
        return
    crew = _Crew(isa, thread_count())
    try:
        _here.crew = crew
        with crew.gathered():
            yield
    finally:
        _here.crew = None


def run_on_threads(function: int, words: Any, threads: int) -> None:
    """On the calling thread, and at most so many in all."""
    if (crew := _here.crew) and crew.threads == threads:
        crew.run(function, words)
    else:
        pool().run(function, words, threads)

"""Keeps idle buffers, and the programs over them, for the next call of the same shape."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar

import torch

from pentode.runtime.models.t5.network import Network

_MOST_IDLE = 32
_IDLE_SHARE = 1 / 8  # of the backend's memory budget


class Shaped(Protocol):
    def nbytes(self, network: Network) -> int: ...


Shape = TypeVar("Shape", bound=Shaped)
Held = TypeVar("Held")


class Pool(Generic[Shape, Held]):
    def __init__(self, network: Network, make: Callable[[Network, Shape], Held]) -> None:
        self._network, self._make = network, make
        self._idle: list[tuple[Shape, Held]] = []  # the most recently used last
        self._lock = threading.Lock()
        _pools.add(self)

    @contextmanager
    def borrow(self, shape: Shape) -> Iterator[Held]:
        """One that no other call is using. One that is abandoned midway is not reused."""
        with self._lock:
            place = next((place for place, (own, _) in enumerate(self._idle) if own == shape), None)
            idle = None if place is None else self._idle.pop(place)[1]
        with torch.inference_mode(False):  # or its buffers could not be refilled outside that mode
            held = idle or self._make(self._network, shape)
        yield held
        with self._lock:
            self._idle.append((shape, held))
            del self._idle[:-_MOST_IDLE]
            budget = _IDLE_SHARE * self._network.backend.memory_budget()
            while sum(own.nbytes(self._network) for own, _ in self._idle) > budget:
                del self._idle[0]

    def clear(self) -> None:
        with self._lock:
            self._idle.clear()


_pools: weakref.WeakSet[Pool[Any, Any]] = weakref.WeakSet()


def _release_locks() -> None:
    for pool in _pools:
        pool._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_locks)  # a thread that held one does not exist in the child

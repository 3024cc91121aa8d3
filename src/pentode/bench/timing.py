"""Clocks. Rivals take turns, so a machine that drifts slows them alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from math import ceil
from typing import Any, NamedTuple, TypeVar

import torch

from pentode.core.sizes import round_up

K = TypeVar("K")
Runner = Callable[[], Any]

_TURN_SECONDS = 0.01  # dwarfs the clock's step, and the wait for a device


class Spread(NamedTuple):
    """In seconds."""

    median: float
    least: float
    most: float

    def per(self, calls: int) -> "Spread":
        return Spread(*(seconds / calls for seconds in self))


def seconds_of(run: Runner) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def time_in_turns(runners: Mapping[K, Runner], rounds: int, rest: float = 0.0, warms: bool = True) -> dict[K, Spread]:
    """A rest before each turn lets another library's threads stop spinning."""
    times: dict[K, list[float]] = {name: [] for name in runners}
    for _ in range(warms + rounds):
        for name, run in runners.items():
            time.sleep(rest)
            times[name].append(seconds_of(run))
    return {name: Spread(statistics.median(t[warms:]), min(t[warms:]), max(t[warms:])) for name, t in times.items()}


def repeated(function: Callable[..., Any], arguments: Sequence[Any], calls: int, device: str) -> Runner:
    """A runner that makes so many calls, then waits for the device, which is "cpu" or "cuda"."""

    def run() -> None:
        for _ in range(calls):
            function(*arguments)
        if device == "cuda":
            torch.cuda.synchronize()

    return run


def captured(function: Runner, calls: int) -> Runner:
    """Replays so many calls from a CUDA graph, which leaves out the host's time."""
    function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(calls):
            function()
    return graph.replay


class Rotation:
    """Calls a function on each copy of its arguments in turn, so that no cache holds them.

    A result lives until its copy's next turn, or the allocator would hand back memory that is still in a cache.
    """

    def __init__(self, function: Callable[..., Any], copies: Sequence[Sequence[Any]]) -> None:
        self._function, self._turns, self._results = function, cycle(enumerate(copies)), [None] * len(copies)

    def __len__(self) -> int:
        return len(self._results)

    def __call__(self) -> Any:
        index, arguments = next(self._turns)
        self._results[index] = self._function(*arguments)
        return self._results[index]


def time_calls(rotations: Mapping[K, Rotation], device: str, rounds: int, in_graph: bool = False) -> dict[K, Spread]:
    """The time of one call. A turn makes enough of them to be worth timing."""
    runners, counts = {}, {}
    for name, rotation in rotations.items():
        lap = seconds_of(repeated(rotation, [], len(rotation), device))
        calls = ceil(_TURN_SECONDS / lap * len(rotation))
        if in_graph:
            calls = round_up(calls, len(rotation))  # a replay must visit every copy
            runners[name] = repeated(captured(rotation, calls), [], 1, device)
        else:
            runners[name] = repeated(rotation, [], calls, device)
        counts[name] = calls
    return {name: spread.per(counts[name]) for name, spread in time_in_turns(runners, rounds).items()}

"""The AMD backend: Triton's kernels alone, queued by Triton's own launcher. Nothing in it is particular to AMD."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from pentode.backends.base import Program
from pentode.backends.cache import compiler_lock
from pentode.backends.triton.compiler import TritonKernel, specialize, specialize_loop
from pentode.backends.triton.gpu import GpuBackend
from pentode.backends.triton.launch import Launch
from pentode.backends.triton.loop_source import LoopKernel


class RocmBackend(GpuBackend):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._compiled: dict[TritonKernel, Any] = {}
        self._captured: list[Tensor] = []

    @cached_property
    def target(self) -> Any:
        with torch.cuda.device(self.device):
            return triton.runtime.driver.active.get_current_target()

    def relauncher(self, launches: list[Launch]) -> Callable[[list[int]], None]:
        specialized = [(launch.grid, *specialize(launch)) for launch in launches]
        calls = [(self._queuer(kernel), grid, values) for grid, kernel, values in specialized]

        def queue(addresses: list[int]) -> None:
            remaining = iter(addresses)
            for queue_one, grid, values in calls:
                queue_one(grid, [next(remaining) if isinstance(x, Tensor) else x for x in values])

        return queue

    def bind(self, launches: list[Launch]) -> Program:
        return _Replay(self.device, self.relauncher(launches), [x for launch in launches for x in launch.tensors])

    def launcher(self, kernel: LoopKernel) -> Callable[[int, Sequence[float]], None]:
        queue, kinds = self._queuer(specialize_loop(kernel)), kernel.parameters.values()
        types = [float if dtype.is_floating_point else int for dtype in kinds]
        return lambda programs, values: queue((programs,), [kind(x) for kind, x in zip(types, values, strict=True)])

    def load(self, launches: list[Launch]) -> None:
        for launch in launches:
            self._queuer(specialize(launch)[0])

    def upload(self, words: np.ndarray) -> Tensor:
        pinned = torch.from_numpy(words).pin_memory()
        if torch.cuda.is_current_stream_capturing():
            self._captured.append(pinned)  # each replay reads it again, and nothing tells us of the last
        return pinned.to(self.device, non_blocking=True)

    def describe(self) -> dict[str, str]:
        return super().describe() | {"instruction set": str(self.target.arch)}

    def _queuer(self, kernel: TritonKernel) -> Callable[[tuple[int, ...], Sequence[float]], None]:
        with compiler_lock:
            if kernel not in self._compiled:
                self._compiled[kernel] = kernel.compile(self.target)
        compiled, are_constant = self._compiled[kernel], [kind == "constexpr" for _, kind, _ in kernel.signature]

        def queue(grid: tuple[int, ...], values: Sequence[float]) -> None:
            remaining = iter(values)
            with torch.cuda.device(self.device):
                compiled[(*grid, 1, 1)[:3]](*(None if is_constant else next(remaining) for is_constant in are_constant))

        return queue


class _Replay:
    """Queues a plan kernel by kernel the first time, and after that as one graph."""

    def __init__(self, device: torch.device, queue: Callable[[list[int]], None], buffers: list[Tensor]) -> None:
        self._device, self._queue, self._buffers = device, queue, buffers
        self._has_run = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if not self._has_run:
            self._queue_kernels()
            self._has_run = True
            return
        self._graph = self._graph or self._capture()
        with torch.cuda.device(self._device):
            self._graph.replay()

    def _queue_kernels(self) -> None:
        self._queue([x.data_ptr() for x in self._buffers])

    def _capture(self) -> torch.cuda.CUDAGraph:
        # On a stream of its own and in the relaxed mode, so that other threads' work is neither caught nor refused.
        graph = torch.cuda.CUDAGraph()
        with compiler_lock, torch.cuda.stream(torch.cuda.Stream(self._device)):
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                self._queue_kernels()
            finally:
                graph.capture_end()
        return graph

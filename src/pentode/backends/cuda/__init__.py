"""The NVIDIA backend: Triton's kernels, NVRTC's where they measure faster, and plans replayed as CUDA graphs."""

import logging
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Program
from pentode.backends.cuda import block_matmul, decode_attention, halves, persistent, split_matmul
from pentode.backends.cuda.compilers import HOPPER, HOPPER_SHARED_BYTES, LEAST_SHARED_BYTES, kernel_of
from pentode.backends.cuda.driver import Chain, CooperativeLaunchError, Gpu, Graph, Launcher
from pentode.backends.cuda.runs import Run
from pentode.backends.cuda.stream_matmul import stream_routes
from pentode.backends.cuda.tapes import CudaTape, Passes, record_matmul
from pentode.backends.cuda.tiled_matmul import tiled_routes
from pentode.backends.tape import Pass, Replay, Tensors, active, recorders
from pentode.backends.triton.compiler import specialize_loop
from pentode.backends.triton.gpu import GpuBackend
from pentode.backends.triton.launch import Launch, Scratch
from pentode.backends.triton.linear import ROUTES, Route
from pentode.backends.triton.loop_source import LoopKernel
from pentode.backends.work import BlockMatmul, MatrixWork
from pentode.formats import BlockFormat
from pentode.ir.plan import DecodeAttention, Linear, Plan

log = logging.getLogger("pentode")


class CudaBackend(GpuBackend):
    def __init__(self, device: torch.device, gpu: Gpu | None = None) -> None:
        super().__init__(device)
        self._gpu = gpu or Gpu(device)
        self._passes = Passes(self._gpu)
        recorders.append(self)
        self._launchers: dict[LoopKernel, Launcher] = {}
        self._is_hopper, self._runs_persistent = self._gpu.architecture == HOPPER, True
        self.largest_cluster = 8 if self._is_hopper else 1
        self._shared_bytes = HOPPER_SHARED_BYTES if self._is_hopper else LEAST_SHARED_BYTES

    def rows_for_blas(self, format: BlockFormat) -> int:
        if not self._is_hopper:
            return super().rows_for_blas(format)
        return 8192 if format.bits in (4, 8) else 3072  # other codes take longer to unpack, which each tile repeats

    def compile(self, plan: Plan) -> Program:
        compile = super().compile
        program = compile(plan)

        def run() -> None:
            nonlocal program
            try:
                program()
            except CooperativeLaunchError as error:  # all that was queued before it can be repeated
                if self._runs_persistent:
                    log.warning("Decoding with a launch for each step, which is slower: %s", error)
                self._runs_persistent = False
                program = compile(plan)
                program()

        return run

    def bind(self, launches: list[Launch]) -> Program:
        return Graph(self._gpu, launches)

    def launcher(self, kernel: LoopKernel) -> Callable[[int, Sequence[float]], None]:
        if (launcher := self._launchers.get(kernel)) is None:
            launcher = self._launchers[kernel] = Launcher(self._gpu, specialize_loop(kernel), kernel.cluster)
        return launcher

    def run_pass(self, function: Pass, settings: Hashable, tensors: Tensors) -> Tensors:
        return self._passes.run(function, settings, tensors)

    def record(self, function: Pass, settings: Hashable, tensors: Tensors) -> Replay:
        tape = CudaTape(self._gpu, function, settings, tensors)
        return tape.replayer(tape.queue)

    def allocator(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
        return self._gpu.allocator(shape, strides, dtype)

    def multiply(self, a: Tensor, b: Tensor, out: Tensor, scale: float = 1.0, accumulates: bool = False) -> None:
        if active.recording is not None:
            record_matmul(active.recording, a, b, out, scale, accumulates)
        elif out.dtype == a.dtype:
            super().multiply(a, b, out, scale, accumulates)
        else:
            torch.addmm(out, a, b, out_dtype=out.dtype, beta=float(accumulates), alpha=scale, out=out)

    def relauncher(self, launches: list[Launch]) -> Callable[[list[int]], None]:
        return Chain(self._gpu, launches).queue_at

    def load(self, launches: list[Launch]) -> None:
        self._gpu.load_all([kernel_of(launch)[0] for launch in launches])

    def upload(self, words: np.ndarray) -> Tensor:
        return self._gpu.upload(words)

    def launches(self, work: MatrixWork) -> list[Launch]:
        if isinstance(work, BlockMatmul):
            return block_matmul.block_matmul_launches(work, self._gpu.sm_count, self._shared_bytes)
        return super().launches(work)

    def lower_plan(self, plan: Plan, scratch: Scratch) -> list[Launch]:
        lower = super().lower_plan
        run = Run.within(plan) if self._runs_persistent else None
        if not run or not (layers := persistent.launch(run, self._gpu, self._shared_bytes)):
            return lower(plan, scratch)
        return [*lower(run.before, scratch), layers, *lower(run.after, scratch)]

    def routes(self, step: Linear) -> tuple[Route, ...]:
        sm_count, is_small = self._gpu.sm_count, split_matmul.is_small(step)
        splits = split_matmul.split_routes(step, sm_count) if split_matmul.accepts(step) else []
        if not halves.accepts(step):
            return (*splits, *ROUTES[1:]) if splits and (is_small or step.weight.is_packed) else ROUTES
        few = splits if splits and is_small else stream_routes(step.weight, self._shared_bytes, sm_count)
        return *few, *tiled_routes(step.weight, sm_count, self._is_hopper)

    def decode_attention_launches(self, step: DecodeAttention) -> list[Launch]:
        if decode_attention.accepts(step):
            return decode_attention.decode_attention_launches(step, self._gpu.sm_count, self._shared_bytes)
        return super().decode_attention_launches(step)

    def route(self, step: type) -> str:
        if step is not Linear:
            return "Triton"
        return "NVRTC for packed weights, else Triton"

    def describe(self) -> dict[str, str]:
        return super().describe() | {"instruction set": f"sm_{self._gpu.architecture}"}

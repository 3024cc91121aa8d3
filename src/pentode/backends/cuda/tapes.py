"""Passes as tapes of calls into the driver and into cuBLAS, on PyTorch's stream.

Without a tape, the host takes four times as long to queue a training step as an H100 takes to run it.
"""

import ctypes
import threading
from collections.abc import Hashable
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from pentode.backends.cuda.bare import LaunchConfig, cublas
from pentode.backends.cuda.driver import Captured, Gpu, is_capturing
from pentode.backends.tape import ALIGNMENT, Address, Pass, Recording, Replay, Tape, Tensors, Words, active
from pentode.core import torch_private
from pentode.core.errors import ArgumentError
from pentode.core.plan_cache import PlanCache

_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}  # cudaDataType
_SUM_IN_FLOAT32, _SUM_IN_TF32, _ANY_ALGORITHM, _NO_ROUNDED_PARTIAL_SUMS = 68, 77, -1, 16
_WORKSPACE_BYTES = 2**25  # as cuBLAS asks for on Hopper
_SIGHTINGS = 3  # of the same addresses, before they get a graph


class _Handle(ctypes.c_void_p):
    """Stands for cuBLAS's, in a recorded call."""


class _Stream(ctypes.c_void_p):
    """Stands for the stream, in a recorded call."""


class CudaTape(Tape):
    """Only those of `Passes` may call cuBLAS."""

    def __init__(self, gpu: Gpu, function: Pass, settings: Hashable, tensors: Tensors, watches: bool = True) -> None:
        super().__init__(function, settings, tensors, gpu.allocator, watches)
        self._gpu, self._index, self._lock, self._stream = gpu, gpu.device.index, threading.Lock(), -1
        self._configs = [config.contents for config in self.arguments(ctypes.POINTER(LaunchConfig))]
        self._streams = self.arguments(_Stream)

    def queue(self, words: Words) -> None:
        with self._lock:
            if (stream := torch_private.current_raw_stream(self._index)) != self._stream:
                self.move_to(stream)
            if self._gpu.is_current():
                return self.play(words)
            with self._gpu:
                return self.play(words)

    def move_to(self, stream: int) -> None:
        for config in self._configs:
            config.stream = stream
        for own in self._streams:
            own.value = stream
        self._stream = stream

    def arguments(self, kind: type) -> list[Any]:
        return [x for _, arguments in self.calls for x in arguments if type(x) is kind]


class Passes:
    """A card's tapes for `run_pass`. Threads take turns: DataParallel's last for one call.

    A training step usually finds its tensors where the last one did. A pass whose addresses recur becomes a CUDA graph,
    which the driver takes in one call.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._lock = gpu, threading.Lock()
        self._replays = PlanCache[Replay](2048)
        self._sightings, self._graphs = PlanCache[int](8192), PlanCache[Captured](2048)
        # Watching for operators makes a recording 1.7 times as slow, so a pass is not watched again at other lengths.
        self._watched = PlanCache[bool](512)

    def run(self, function: Pass, settings: Hashable, tensors: Tensors) -> Tensors:
        tensors = [x if x is None else x.contiguous() for x in tensors]
        addresses = [x.data_ptr() for x in tensors if x is not None]
        if reduce(or_, addresses) % ALIGNMENT:  # as a view of a flat buffer may be
            tensors = [x if x is None or x.data_ptr() % ALIGNMENT == 0 else x.clone() for x in tensors]
            addresses = [x.data_ptr() for x in tensors if x is not None]
        layouts = [x is not None and (x.shape, x.dtype, x.device) for x in tensors]
        key = function, settings, torch_private.allows_tf32(), *layouts
        with self._lock:
            replay = self._replays.get(key) or self._replays.add(key, self._record(function, settings, tensors))
            return replay(*addresses)

    def _queue(self, tape: CudaTape, words: Words) -> None:
        def play(stream: int) -> None:
            tape.move_to(stream)
            tape.play(words)

        stream, key = self._gpu.stream(), (tape, words)
        with self._gpu:
            if is_capturing(stream):  # a user's graph cannot take another
                return play(stream)
            if not (graph := self._graphs.get(key)):
                if self._sightings.add(key, self._sightings.get(key, 0) + 1) < _SIGHTINGS:
                    return play(stream)
                graph = self._graphs.add(key, Captured(play))
            return graph.launch(stream)

    def _record(self, function: Pass, settings: Hashable, tensors: Tensors) -> Replay:
        def with_workspace(*arguments: Any) -> Tensors:
            assert active.recording
            _record_workspace(active.recording, self._gpu.device)
            return function(*arguments)

        # Sizes of 1 decide whether a reshape copies.
        kind = function, settings, *[x is not None and (x.dtype, *[size == 1 for size in x.shape]) for x in tensors]
        tape = CudaTape(self._gpu, with_workspace, settings, tensors, watches=kind not in self._watched)
        self._watched.add(kind, True)
        for handle in tape.arguments(_Handle):
            handle.value = self._handle
        return tape.replayer(partial(self._queue, tape))

    @cached_property
    def _handle(self) -> int | None:
        with self._gpu:
            if status := cublas().cublasCreate_v2(ctypes.byref(handle := ctypes.c_void_p())):
                raise RuntimeError(f"cublasCreate reported error {status}")
        cublas().cublasSetMathMode(handle, _NO_ROUNDED_PARTIAL_SUMS)
        return handle.value


def record_matmul(recording: Recording, a: Tensor, b: Tensor, out: Tensor, scale: float, accumulates: bool) -> None:
    """cuBLAS's matrices are column-major, so it is asked for out.T = b.T @ a.T."""
    if a.shape[1] != b.shape[0] or out.shape != (a.shape[0], b.shape[1]) or a.dtype != b.dtype:
        raise ArgumentError(f"a matrix of {list(a.shape)} cannot be multiplied by one of {list(b.shape)}")
    recording.hold((a, b, out))
    (b_flag, *b_matrix), (a_flag, *a_matrix), (_, *out_matrix) = map(_matrix, (b, a, out))
    alpha, beta = (ctypes.byref(ctypes.c_float(number)) for number in (scale, accumulates))
    shape = b_flag, a_flag, out.shape[1], out.shape[0], a.shape[1]
    operands = alpha, *b_matrix, *a_matrix, beta, *out_matrix
    sums = _SUM_IN_TF32 if a.dtype == torch.float32 and torch_private.allows_tf32() else _SUM_IN_FLOAT32
    recording.call(cublas().cublasGemmEx, _Handle(), *shape, *operands, sums, _ANY_ALGORITHM)


def _record_workspace(recording: Recording, device: torch.device) -> None:
    """cuBLAS's is part of the pass's scratch. PyTorch's own might be freed while a graph still had its address."""
    recording.hold([workspace := torch.empty(_WORKSPACE_BYTES, dtype=torch.int8, device=device)])
    address, nbytes = Address(workspace.data_ptr()), ctypes.c_size_t(_WORKSPACE_BYTES)
    recording.call(cublas().cublasSetStream_v2, _Handle(), _Stream())  # which forgets the workspace
    recording.call(cublas().cublasSetWorkspace_v2, _Handle(), address, nbytes)


def _matrix(x: Tensor) -> tuple[int, Address, int, int]:
    """Whether it is transposed, where it is, its type, and its leading dimension."""
    is_transposed = not x.is_contiguous()
    assert not is_transposed or x.T.is_contiguous()
    return int(is_transposed), Address(x.data_ptr()), _TYPES[x.dtype], x.shape[not is_transposed]

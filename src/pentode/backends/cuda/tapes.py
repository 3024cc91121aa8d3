"""Passes as tapes of calls into the driver and into cuBLAS, on PyTorch's stream and with its handle.

A graph cannot serve, since the addresses change. Without a tape, the host takes four times as long to queue a training
step as an H100 takes to run it.
"""

import ctypes
import functools
import operator
import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from pentode.backends.tape import Address, Pass, Recording, Tape, Tensors
from pentode.core import torch_private
from pentode.core.errors import ArgumentError

_MOST_TAPES = 2048
_ALIGNMENT = 16  # which the recorded kernels may count on
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}  # cudaDataType
_SUM_IN_FLOAT32, _ANY_ALGORITHM, _NO_ROUNDED_PARTIAL_SUMS = 68, -1, 16


class _Queue:
    """A card's tapes, and the arguments that they all share. Threads take turns: DataParallel's last for one call."""

    def __init__(self) -> None:
        self.stream, self.handle, self.lock = ctypes.c_void_p(), ctypes.c_void_p(), threading.Lock()
        self.tapes: dict[Hashable, Tape] = {}


_queues: defaultdict[torch.device, _Queue] = defaultdict(_Queue)


def replay(gpu: Any, function: Pass, settings: Hashable, tensors: Tensors) -> Tensors:
    given = [x for x in tensors if x is not None]
    addresses = [x.data_ptr() for x in given]
    if functools.reduce(operator.or_, addresses) % _ALIGNMENT:  # as a view of a flat buffer may be
        return replay(gpu, function, settings, [x if _is_aligned(x) else x.clone() for x in tensors])
    key = function, settings, *[x is not None and (x.shape, x.dtype, x.device) for x in tensors]
    queue = _queues[gpu.device]
    with queue.lock, gpu, torch_private.device_guard(gpu.device.index):
        if (tape := queue.tapes.get(key)) is None:
            if len(queue.tapes) >= _MOST_TAPES:
                queue.tapes.clear()
            tape = queue.tapes[key] = Tape(function, settings, tensors, _failure)
        queue.stream.value, queue.handle.value = gpu.stream(), torch_private.current_blas_handle()
        # PyTorch has just set the mode, to say whether TF32 is allowed, and sets it again for its own next call.
        _cublas().cublasGetMathMode(queue.handle, ctypes.byref(mode := ctypes.c_int()))
        _cublas().cublasSetMathMode(queue.handle, mode.value | _NO_ROUNDED_PARTIAL_SUMS)
        return tape(addresses)


def record_launch(recording: Recording, gpu: Any, function: Any, shape: Sequence[int], words: list[int]) -> None:
    """`shape` is the grid's three sizes, the block's three, and the shared memory."""
    stream = _queues[gpu.device].stream
    recording.call(_driver().cuLaunchKernel, ctypes.c_void_p(int(function)), *shape, stream, words, None)


def record_matmul(recording: Recording, a: Tensor, b: Tensor, out: Tensor, scale: float, accumulates: bool) -> None:
    """cuBLAS's matrices are column-major, so it is asked for out.T = b.T @ a.T."""
    if a.shape[1] != b.shape[0] or out.shape != (a.shape[0], b.shape[1]) or a.dtype != b.dtype:
        raise ArgumentError(f"a matrix of {list(a.shape)} cannot be multiplied by one of {list(b.shape)}")
    recording.hold((a, b, out))
    (b_flag, *b_matrix), (a_flag, *a_matrix), (_, *out_matrix) = map(_matrix, (b, a, out))
    alpha, beta = (ctypes.byref(ctypes.c_float(number)) for number in (scale, accumulates))
    shape = b_flag, a_flag, out.shape[1], out.shape[0], a.shape[1]
    operands = alpha, *b_matrix, *a_matrix, beta, *out_matrix
    handle = _queues[a.device].handle
    recording.call(_cublas().cublasGemmEx, handle, *shape, *operands, _SUM_IN_FLOAT32, _ANY_ALGORITHM)


def _matrix(x: Tensor) -> tuple[int, Address, int, int]:
    """Whether it is transposed, where it is, its type, and its leading dimension."""
    is_transposed = not x.is_contiguous()
    assert not is_transposed or x.T.is_contiguous()
    return int(is_transposed), Address(x.data_ptr()), _TYPES[x.dtype], x.shape[not is_transposed]


def _is_aligned(x: Tensor | None) -> bool:
    return x is None or x.data_ptr() % _ALIGNMENT == 0


def _failure(function: Any, status: int) -> Exception:
    return RuntimeError(f"{function.__name__} reported error {status}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _cublas() -> ctypes.CDLL:
    """A search from PyTorch's library finds the cuBLAS that it is linked with."""
    return ctypes.CDLL("libtorch_cuda.so")

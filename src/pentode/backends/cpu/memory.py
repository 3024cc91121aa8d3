"""Buffers on huge pages, where Linux offers them: fewer faults to fill them, and fewer TLB misses to stream them.

A tensor over one of our mappings cannot grow, and a failed `resize_` leaves it pointing past its memory. So those stay
inside Pentode, and users get PyTorch's own memory.
"""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from math import prod

import torch
from torch import Tensor

from pentode.backends.cpu.pointer import CACHE_LINE
from pentode.backends.loops import dense_strides
from pentode.core.sizes import ceil_div, round_up

_HUGE_PAGE = 2**21
_ARENA = 2**25
_SMALL = 2**16  # not worth a place on a huge page
_LARGE_RESULT = 2**24  # smaller blocks are reused by malloc
_FEWEST_STREAMED = 2**18  # bytes that are worth a second thread
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    nbytes = prod(shape) * dtype.itemsize
    if nbytes < _HUGE_PAGE or not _HAS_HUGE_PAGES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(_map(nbytes), dtype=dtype, count=prod(shape)).view(shape)


def is_large(nbytes: int) -> bool:
    return nbytes >= _LARGE_RESULT and _HAS_HUGE_PAGES


def items_per_chunk(items: int, item_bytes: int, threads: int) -> int:
    """For a kernel that only streams out a new result. Two threads that meet in one huge page would both zero it."""
    return max(ceil_div(items, threads), ceil_div(_FEWEST_STREAMED, item_bytes))


def large_result(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A dense tensor for a user. On small pages, its faults would take five times as long as filling it."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    length = tensor.data_ptr() + tensor.nbytes - start
    _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)  # a refusal only costs time
    return tensor


def result(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Contiguous, and from PyTorch's allocator, which reuses small blocks from one call to the next."""
    if is_large(prod(shape) * dtype.itemsize):
        return large_result(shape, dense_strides(shape), dtype)
    return torch.empty(shape, dtype=dtype, device="cpu")


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class Arena(threading.local):
    """Zeroed bytes for weights. Most matrices are smaller than a huge page, so they share mappings."""

    def __init__(self) -> None:
        self._mapping: weakref.ref[mmap.mmap] | None = None  # it lives only as long as a tensor in it
        self._used = 0

    def zeros(self, rows: int, row_bytes: int) -> Tensor:
        nbytes = rows * row_bytes
        if nbytes < _SMALL or not _HAS_HUGE_PAGES:
            return torch.zeros(rows, row_bytes, dtype=torch.uint8, device="cpu")
        mapping = self._mapping() if self._mapping else None
        if mapping is None or self._used + nbytes > len(mapping):
            mapping = _map(max(nbytes, _ARENA))
            self._mapping, self._used = weakref.ref(mapping), 0
        offset, self._used = self._used, self._used + round_up(nbytes, CACHE_LINE)
        return torch.frombuffer(mapping, dtype=torch.uint8, count=nbytes, offset=offset).view(rows, row_bytes)


def _map(nbytes: int) -> mmap.mmap:
    # Private, so that a forked child does not write into its parent's buffers.
    try:
        mapping = mmap.mmap(-1, round_up(nbytes, _HUGE_PAGE), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        raise MemoryError(f"cannot allocate {nbytes / 2**30:.1f} GiB") from None
    with suppress(OSError):  # the kernel was built without them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping

"""Buffers on huge pages, where Linux offers them: fewer faults to fill them, and fewer TLB misses to stream them."""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from math import prod

import torch
from torch import Tensor

from pentode.backends.cpu.pointer import CACHE_LINE
from pentode.core.sizes import round_up

_HUGE_PAGE = 2**21
_ARENA = 2**25
_SMALL = 2**16  # not worth a place on a huge page
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    nbytes = prod(shape) * dtype.itemsize
    if nbytes < _HUGE_PAGE or not _HAS_HUGE_PAGES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(_map(nbytes), dtype=dtype, count=prod(shape)).view(shape)


def on_huge_pages(allocate: Callable[[], Tensor], nbytes: int) -> Callable[[], Tensor]:
    """For tensors from PyTorch's own allocator. Small pages' faults would take longer than filling them does."""
    if nbytes < 2 * _HUGE_PAGE or not _HAS_HUGE_PAGES:
        return allocate
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    def allocate_and_advise() -> Tensor:
        tensor = allocate()
        start = round_up(tensor.data_ptr(), _HUGE_PAGE)
        advise(start, (tensor.data_ptr() + nbytes - start) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
        return tensor

    return allocate_and_advise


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

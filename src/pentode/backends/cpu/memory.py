"""Buffers on huge pages, where Linux offers them: fewer faults to fill them, and fewer TLB misses to stream them."""

import mmap
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from math import prod

import torch
from torch import Tensor

from pentode.backends.cpu.pointer import CACHE_LINE
from pentode.core.sizes import round_up

_HUGE_PAGE = 2**21
_ARENA = 2**25
_SMALL = 2**16  # not worth a place on a huge page
_RECYCLED = 2**24  # smaller blocks are reused by malloc
_MOST_SPARE = 2**30
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")

# Oldest first. A finaliser may run at any point of any thread, so it has no lock: whoever pops a mapping owns it.
_spare: dict[mmap.mmap, bool] = {}


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    nbytes = prod(shape) * dtype.itemsize
    if nbytes < _HUGE_PAGE or not _HAS_HUGE_PAGES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(_map(nbytes), dtype=dtype, count=prod(shape)).view(shape)


def is_worth_recycling(nbytes: int) -> bool:
    return nbytes >= _RECYCLED and _HAS_HUGE_PAGES and hasattr(mmap, "MADV_FREE")


def recycled(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A dense tensor in the memory of a dead one, if there is one of its size. Its storage cannot be resized.

    PyTorch gives a large tensor new small pages, whose faults take five times as long as filling them.
    """
    nbytes = prod(shape) * dtype.itemsize
    fitting = (mapping for mapping in list(_spare) if len(mapping) == round_up(nbytes, _HUGE_PAGE))
    mapping = next((mapping for mapping in fitting if _spare.pop(mapping, False)), None) or _map(nbytes)
    lease = memoryview(mapping)
    weakref.finalize(lease, _keep, mapping).atexit = False
    storage = torch.frombuffer(lease, dtype=torch.uint8, count=nbytes).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def _keep(mapping: mmap.mmap) -> None:
    with suppress(OSError):
        mapping.madvise(mmap.MADV_FREE)  # the system may take the pages back whenever it is short of them
        _spare[mapping] = True
    while sum(map(len, held := list(_spare))) > _MOST_SPARE:
        _spare.pop(held[0], False)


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

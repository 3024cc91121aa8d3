"""Gives back the memory of mapped tensors that have been read, and of freed ones."""

import ctypes
import mmap
import sys
from contextlib import suppress

from torch import Tensor


def page_out(tensor: Tensor) -> None:
    MappedFiles().page_out(tensor)


def trim_heap() -> None:
    """glibc keeps the pages of freed tensors of about a megabyte, and seldom finds a use for them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class MappedFiles:
    """Those that were mapped when it was made, which takes a millisecond or two. It knows of none but on Linux."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, ...]] = []
        with suppress(OSError), open("/proc/self/maps", "rb") as mappings:
            for line in mappings:
                addresses, _, _, _, inode, *_ = line.split()
                if inode != b"0" and not line.endswith(b"(deleted)\n"):  # a file with no name may be an allocator's
                    self._ranges.append(tuple(int(address, 16) for address in addresses.split(b"-")))

    def page_out(self, tensor: Tensor) -> None:
        """For one that is older than this object, and was never written. It is read again if it is needed."""
        start, end = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE, tensor.data_ptr() + tensor.nbytes
        is_in_a_file = any(low <= start and end <= high for low, high in self._ranges)  # or it would come back as zeros
        if sys.platform == "linux" and tensor.is_contiguous() and is_in_a_file:
            # MADV_PAGEOUT would be safe for any memory, but does nothing for a file that another user owns.
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)

"""Gives back the memory of mapped tensors that have been read."""

import ctypes
import mmap
import sys
from contextlib import suppress

from torch import Tensor


def page_out(tensor: Tensor) -> None:
    """Only on Linux, and for a tensor that was never written. It is read again from its file if it is needed."""
    start, end = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE, tensor.data_ptr() + tensor.nbytes
    if sys.platform == "linux" and tensor.is_contiguous() and _is_in_a_file(start, end):
        # MADV_PAGEOUT would be safe for any memory, but does nothing for a file that another user owns.
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _is_in_a_file(start: int, end: int) -> bool:
    """Other memory would come back as zeros. A file with no name may be an allocator's."""
    with suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            addresses, _, _, _, inode, *_ = line.split()
            low, high = (int(address, 16) for address in addresses.split(b"-"))
            if low <= start and end <= high:
                return inode != b"0" and not line.endswith(b"(deleted)\n")
    return False

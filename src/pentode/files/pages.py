"""Gives back the memory of mapped tensors that have been read."""

import ctypes
import mmap
import sys

from torch import Tensor

_MADV_PAGEOUT = 21


def page_out(tensor: Tensor) -> None:
    """Only advice, and only on Linux. The tensor keeps its values: they are read again if they are needed."""
    if sys.platform == "linux" and tensor.is_contiguous():
        before = tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() - before), ctypes.c_size_t(before + tensor.nbytes)
        ctypes.CDLL(None).madvise(start, length, _MADV_PAGEOUT)

"""The driver and cuBLAS as bare C functions, for the calls that every operator makes. Each returns 0 or an error."""

import ctypes
from functools import cache


class LaunchConfig(ctypes.Structure):
    """The driver's CUlaunchConfig."""

    _fields_ = (
        *((f"{part}_{axis}", ctypes.c_uint) for part in ("grid", "block") for axis in "xyz"),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


@cache
def libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def quick_libcuda() -> ctypes.CDLL:
    """For functions that never wait, and so need not release the GIL."""
    return ctypes.PyDLL("libcuda.so.1")


@cache
def cublas() -> ctypes.CDLL:
    """A search from PyTorch's library finds the cuBLAS that it is linked with."""
    return ctypes.CDLL("libtorch_cuda.so")

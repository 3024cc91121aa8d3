"""From a launch to NVIDIA's machine code, by Triton or by NVRTC. Neither needs a GPU or a C compiler."""

import json
import logging
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from pathlib import Path
from typing import Any

import triton
from cuda.bindings import nvrtc
from triton.backends.compiler import GPUTarget

from pentode.backends.cache import cached, compiler_lock
from pentode.backends.triton.compiler import TritonKernel, specialize
from pentode.backends.triton.launch import Launch

log = logging.getLogger("pentode")

_MOST_THREADS = 8
HOPPER = 90
HOPPER_SHARED_BYTES, LEAST_SHARED_BYTES = 227 * 1024, 99 * 1024  # that a thread block may have
_HEADERS = sorted(path.name for path in Path(__file__).parent.glob("*.cuh"))


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    entry: str
    shared_bytes: int


@dataclass(frozen=True)
class CudaKernel:
    """A function in a source file of this package. Its launch lists the arguments in order."""

    file: str
    entry: str
    defines: tuple[tuple[str, object], ...]
    shared_bytes: int = 0  # beyond those that it declares
    awaits_first: bool = False  # it reads nothing until the kernel before has ended, so it may start beside any
    is_cooperative: bool = False  # its thread blocks wait for each other, so they must all run at once


Kernel = CudaKernel | TritonKernel


def kernel_of(launch: Launch) -> tuple[Kernel, list[Any]]:
    """The kernel to compile, and the arguments to pass it at run time."""
    if isinstance(launch.kernel, CudaKernel):
        return launch.kernel, list(launch.arguments.values())
    kernel, values = specialize(launch)
    return kernel, [*values, None, None]  # Triton adds two scratch pointers, which these kernels do not use


def binary_of(kernel: Kernel, architecture: int) -> Binary:
    with compiler_lock:
        if isinstance(kernel, CudaKernel):
            return Binary(_cubin_of(kernel, architecture), kernel.entry, kernel.shared_bytes)
        described = [(name, kind, getattr(detail, "__name__", detail)) for name, kind, detail in kernel.signature]
        key = repr((described, kernel.warps, kernel.stages, kernel.is_exact, architecture, triton.__version__))
        entry = cached(f"triton-{kernel.function.__name__}", key, lambda: _run_triton(kernel, architecture))
        header, _, cubin = entry.partition(b"\n")
        return Binary(cubin, *json.loads(header))


def compile_together(kernels: Iterable[Kernel], architecture: int) -> None:
    """NVRTC, unlike Triton, can run on several threads. `binary_of` then finds each result, or meets its error."""
    if own := [kernel for kernel in kernels if isinstance(kernel, CudaKernel)]:
        with compiler_lock, suppress(RuntimeError), ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            [*pool.map(_cubin_of, own, repeat(architecture))]


@lru_cache(maxsize=256)
def _cubin_of(kernel: CudaKernel, architecture: int) -> bytes:
    key = repr((kernel.defines, architecture, nvrtc.nvrtcVersion()[1:]))
    return cached(f"nvrtc-{Path(kernel.file).stem}", key, lambda: _run_nvrtc(kernel, architecture))


def _run_triton(kernel: TritonKernel, architecture: int) -> bytes:
    # Triton's own cache trusts its files, so it gets a folder that is thrown away.
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        compiled = kernel.compile(GPUTarget("cuda", architecture, 32))
    return b"\n".join([json.dumps([compiled.metadata.name, compiled.metadata.shared]).encode(), compiled.kernel])


def _run_nvrtc(kernel: CudaKernel, architecture: int) -> bytes:
    source, *headers = (Path(__file__).with_name(name).read_bytes() for name in (kernel.file, *_HEADERS))
    defines = "".join(f"#define {name} {value}\n" for name, value in kernel.defines) + "#line 1\n"
    _, program = nvrtc.nvrtcCreateProgram(
        defines.encode() + source, kernel.file.encode(), len(headers), headers, [name.encode() for name in _HEADERS]
    )
    try:
        suffix = "a" if architecture == HOPPER else ""  # which unlocks its warpgroup instructions
        options = [f"--gpu-architecture=sm_{architecture}{suffix}".encode(), b"--std=c++17"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        # Never bytes: an empty log takes one, and Python shares those among all its users.
        report = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, report)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC could not compile {kernel.file}:\n{report.decode()}")
        if b"Performance Loss" in report:
            log.warning("This version of NVRTC makes %s slow: %s", kernel.file, report.decode().strip("\n\0"))
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)

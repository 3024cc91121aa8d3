"""From a launch to machine code, by Triton or by NVRTC. Neither needs a GPU or a C compiler."""

import json
import tempfile
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton
from cuda.bindings import nvrtc
from torch import Tensor

from pentode.backends.cache import cached, compiler_lock
from pentode.backends.triton.launch import Launch
from pentode.backends.triton.loop_source import LoopKernel
from pentode.backends.triton.loops import WARPS

_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.uint8: "*u8",
}
_NUMBERS = {torch.int64: "i64", torch.int32: "i32", torch.float32: "fp32"}


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    entry: str
    shared_bytes: int = 0


@dataclass(frozen=True)
class CudaKernel:
    """A function in a source file of this package. Its launch lists the arguments in order."""

    file: str
    entry: str
    defines: tuple[tuple[str, object], ...]

    def compile(self, architecture: int) -> Binary:
        def build() -> bytes:
            header = "".join(f"#define {name} {value}\n" for name, value in self.defines) + "#line 1\n"
            return _run_nvrtc(header + Path(__file__).with_name(self.file).read_text(), self.file, architecture)

        with compiler_lock:
            key = repr((self.defines, architecture, nvrtc.nvrtcVersion()[1:]))
            return Binary(cached(f"nvrtc-{Path(self.file).stem}", key, build), self.entry)


@dataclass(frozen=True)
class TritonKernel:
    """A Triton function, specialised. Only what `do_not_specialize` leaves out may depend on the input's size."""

    function: Any
    signature: tuple[tuple[str, str, Hashable], ...]  # name, type, and the constant or whether 16 divides the value
    warps: int
    stages: int
    is_exact: bool = False  # no operations are fused, and no subnormal is flushed to zero

    def compile(self, architecture: int) -> Binary:
        def build() -> bytes:
            compiled = self.run_triton(architecture)
            header = json.dumps([compiled.metadata.name, compiled.metadata.shared])
            return b"\n".join([header.encode(), compiled.kernel])

        with compiler_lock:
            described = [(name, kind, getattr(detail, "__name__", detail)) for name, kind, detail in self.signature]
            key = repr((described, self.warps, self.stages, self.is_exact, architecture, triton.__version__))
            header, _, cubin = cached(f"triton-{self.function.__name__}", key, build).partition(b"\n")
            return Binary(cubin, *json.loads(header))

    def run_triton(self, architecture: int) -> Any:
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        constants = {name: detail for name, kind, detail in self.signature if kind == "constexpr"}
        if "OVERLAP" in constants:
            constants["OVERLAP"] = overlaps(architecture)
        source = ASTSource(
            self.function,
            signature={name: kind for name, kind, _ in self.signature},
            constexprs=constants,
            attrs={
                (index,): [["tt.divisibility", 16]]
                for index, (_, kind, aligned) in enumerate(self.signature)
                if kind != "constexpr" and aligned
            },
        )
        options = {"num_warps": self.warps, "num_stages": self.stages}
        options |= {"enable_fp_fusion": not self.is_exact, "enable_reflect_ftz": not self.is_exact}
        # Triton's own cache trusts its files, so it gets a folder that is thrown away.
        with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)


Kernel = CudaKernel | TritonKernel


def overlaps(architecture: int) -> bool:
    """Whether a kernel may start before the one ahead of it has ended."""
    return architecture >= 90


def specialize(launch: Launch) -> tuple[Kernel, list[Any]]:
    """The kernel to compile, and the arguments to pass it at run time."""
    if isinstance(launch.kernel, CudaKernel):
        return launch.kernel, list(launch.arguments.values())
    signature: list[tuple[str, str, Hashable]] = []
    values = []
    for name, is_constant, varies in _parameters(launch.kernel):
        value = None if name == "OVERLAP" else launch.arguments[name]
        if is_constant or value is None:
            signature.append((name, "constexpr", value))
            continue
        if isinstance(value, Tensor):
            signature.append((name, _POINTERS[value.dtype], value.data_ptr() % 16 == 0))
        else:
            is_integer = isinstance(value, int)
            kind = "fp32" if not is_integer else "i32" if -(2**31) <= value < 2**31 else "i64"
            signature.append((name, kind, is_integer and not varies and value % 16 == 0))
        values.append(value)
    # Triton adds two scratch pointers, which these kernels do not use.
    return TritonKernel(launch.kernel, tuple(signature), launch.warps, launch.stages), [*values, None, None]


def specialize_loop(kernel: LoopKernel) -> TritonKernel:
    signature = tuple((name, _NUMBERS[dtype], False) for name, dtype in kernel.parameters.items())
    return TritonKernel(kernel.function, signature, WARPS, stages=1, is_exact=True)


@cache
def _parameters(function: Any) -> list[tuple[str, bool, bool]]:
    return [(parameter.name, parameter.is_constexpr, parameter.do_not_specialize) for parameter in function.params]


def _run_nvrtc(source: str, name: str, architecture: int) -> bytes:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], [])
    try:
        options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC could not compile {name}:\n{log.decode()}")
        cubin: bytes = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)

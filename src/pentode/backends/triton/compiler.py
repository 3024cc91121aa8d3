"""From a launch to a specialized Triton kernel, for NVIDIA or AMD. Compiling needs neither a GPU nor a C compiler."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pentode.backends.triton.launch import Launch
from pentode.backends.triton.loop_source import LoopKernel

_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int8: "*i8",
    torch.uint8: "*u8",
}
_NUMBERS = {torch.int64: "i64", torch.int32: "i32", torch.float32: "fp32"}
_AMD_WARPS = 16  # of 64 threads
_AMD_STAGES = 2  # more would not fit 64 KB of local memory


@dataclass(frozen=True)
class TritonKernel:
    """A Triton function, specialized. Only what `do_not_specialize` leaves out may depend on the input's size."""

    function: Any
    signature: tuple[tuple[str, str, Hashable], ...]  # name, type, and the constant or whether 16 divides the value
    warps: int
    stages: int
    is_exact: bool = False

    def compile(self, target: GPUTarget) -> Any:
        is_nvidia = target.backend == "cuda"
        constants = {name: detail for name, kind, detail in self.signature if kind == "constexpr"}
        if "OVERLAP" in constants:
            constants["OVERLAP"] = is_nvidia and overlaps(target.arch)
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
        options = {"num_warps": self.warps, "enable_fp_fusion": not self.is_exact}
        if is_nvidia:
            options |= {"num_stages": self.stages, "enable_reflect_ftz": not self.is_exact}
            options |= {"maxnreg": 64} if self.warps == 32 else {}  # or it may squeeze into 32, and serialize its loads
        else:
            options |= {"num_stages": min(self.stages, _AMD_STAGES), "num_warps": min(self.warps, _AMD_WARPS)}
        return triton.compile(source, target=target, options=options)


def overlaps(architecture: int) -> bool:
    """Whether a kernel may start on an NVIDIA card before the one ahead of it has ended."""
    return architecture >= 90


def specialize(launch: Launch) -> tuple[TritonKernel, list[Any]]:
    """The kernel to compile, and the arguments to pass it at run time."""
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
    return TritonKernel(launch.kernel, tuple(signature), launch.warps, launch.stages, launch.is_exact), values


def specialize_loop(kernel: LoopKernel) -> TritonKernel:
    signature = tuple((name, _NUMBERS[dtype], False) for name, dtype in kernel.parameters.items())
    return TritonKernel(kernel.function, signature, kernel.warps, stages=1, is_exact=True)


@cache
def _parameters(function: Any) -> list[tuple[str, bool, bool]]:
    return [(parameter.name, parameter.is_constexpr, parameter.do_not_specialize) for parameter in function.params]

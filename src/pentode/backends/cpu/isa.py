"""The instruction sets that kernels are emitted for, and the choice among them."""

import os
from dataclasses import dataclass
from functools import cache

import torch
from llvmlite import binding as llvm

from pentode.core import torch_private
from pentode.core.errors import DeviceError


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # of 32 bits
    registers: int
    features: tuple[str, ...] = ()  # LLVM's names; code uses these and no others

    @property
    def is_portable(self) -> bool:
        return not self.features

    @property
    def is_arm(self) -> bool:
        return "neon" in self.features

    @property
    def has_vnni(self) -> bool:
        return "avx512vnni" in self.features

    @property
    def has_amx(self) -> bool:
        return "amx-tile" in self.features


AVX2 = Isa("avx2", 8, 16, ("avx2", "fma", "f16c", "bmi", "bmi2"))
AVX512_VNNI = Isa("avx512-vnni", 16, 32, (*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"))
AMX = Isa("amx", 16, 32, (*AVX512_VNNI.features, "amx-tile", "amx-bf16"))
NEON = Isa("neon", 4, 32, ("neon", "dotprod"))
PORTABLE = Isa("portable", 4, 16)

ISAS = {isa.name: isa for isa in (AMX, AVX512_VNNI, AVX2, NEON, PORTABLE)}  # best first


@cache
def runnable() -> list[Isa]:
    host = _host_features()
    present = [isa for isa in ISAS.values() if all(host.get(feature) for feature in isa.features)]
    # Linux lends the matrix units only to a process that asks, and it may refuse.
    return [isa for isa in present if not isa.has_amx or torch_private.enable_amx()]


def _host_features() -> dict[str, bool]:
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):  # where LLVM does not ask about dot products
        return dict.fromkeys(NEON.features, bool(torch.cpu.get_capabilities().get("dot")))
    try:
        return dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot ask every processor
        return {}


def chosen() -> Isa:
    """The best that this processor has, unless PENTODE_CPU_ISA names another."""
    names = [isa.name for isa in runnable()]
    name = os.environ.get("PENTODE_CPU_ISA", "").lower() or names[0]
    if name not in names:
        raise DeviceError(f"PENTODE_CPU_ISA is {name!r}, but this processor runs only {', '.join(names)}")
    return ISAS[name]

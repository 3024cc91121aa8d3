"""The instruction sets that kernels are emitted for, and the choice among them."""

import os
from dataclasses import dataclass
from functools import cache

from llvmlite import binding as llvm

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
    def has_vnni(self) -> bool:
        return "avx512vnni" in self.features


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")

AVX512_VNNI = Isa("avx512-vnni", 16, 32, (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"))
AVX2 = Isa("avx2", 8, 16, _AVX2)
PORTABLE = Isa("portable", 4, 16)

ISAS = {isa.name: isa for isa in (AVX512_VNNI, AVX2, PORTABLE)}  # best first


@cache
def runnable() -> list[Isa]:
    try:
        host = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot ask every processor
        host = {}
    return [isa for isa in ISAS.values() if all(host.get(feature) for feature in isa.features)]


def chosen() -> Isa:
    """The best that this processor has, unless PENTODE_CPU_ISA names another."""
    names = [isa.name for isa in runnable()]
    name = os.environ.get("PENTODE_CPU_ISA", "").lower() or names[0]
    if name not in names:
        raise DeviceError(f"PENTODE_CPU_ISA is {name!r}, but this processor runs only {', '.join(names)}")
    return ISAS[name]

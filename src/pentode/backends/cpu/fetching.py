"""How matmuls fetch weights ahead of their use. The best way depends on the processor's maker."""

from functools import cache
from typing import NamedTuple

from llvmlite import binding as llvm

from pentode.backends.cpu.isa import Isa


class Fetching(NamedTuple):
    streams: int  # with few rows, the runs of weights that are read side by side
    lead: int  # the bytes by which each one's fetching is ahead
    tiles: int  # with many rows, so many tiles share the fetching of the next panel
    level: int  # of the cache that it goes to


@cache
def fetching(isa: Isa) -> Fetching:
    if not isa.has_vnni:
        return Fetching(4, 576, 4, 1)  # Zen 2 draws 1.5 times as much from four streams as from one
    if llvm.get_host_cpu_name().startswith("znver"):
        return Fetching(1, 6912, 4, 1)  # Zen 5, up to 1.1 times as much from one long lead as from two streams
    return Fetching(6, 768, 6, 2)  # Ice Lake, 1.1 times as much from six as from two

"""The routes of a linear step through stream_product.cu. Triton's matrix product is their partner."""

from dataclasses import dataclass

from pentode.backends.cuda.compilers import CudaKernel
from pentode.backends.cuda.halves import PROCESSORS, header_defines, last_arguments
from pentode.backends.plan import Linear
from pentode.backends.triton.launch import Launch, Scratch, rows_of
from pentode.backends.triton.linear import normalized
from pentode.core.sizes import ceil_div
from pentode.formats import BLOCK

_TILE = 16  # features, as in the source
_MOST_TILES = 5  # that a lane's registers hold


@dataclass(frozen=True)
class StreamProduct:
    most_rows: int

    def suits(self, step: Linear) -> bool:
        spills = self._burden(step) > 4 and _tiles(step) > 3
        return len(step.x) <= self.most_rows and not spills

    def launches(self, step: Linear, scratch: Scratch) -> list[Launch]:
        (x, before), tiles = normalized(step, scratch), _tiles(step)
        fitting = 16 if tiles <= 2 and self.most_rows <= 16 else 12 if self._burden(step) == 1 else 8  # in registers
        warps = min(ceil_div(step.weight.columns, 4 * BLOCK), fitting)
        sizes = ("TOKENS", self.most_rows), ("TILES", tiles), ("WARPS", warps)
        shared_bytes = 4 * warps * self.most_rows * max(_TILE * tiles + 4, 64)
        defines = *header_defines(step, x), *sizes
        kernel = CudaKernel("stream_product.cu", "stream_product", defines, shared_bytes, awaits_first=True)
        arguments = rows_of(x=x) | last_arguments(step)
        return [*before, Launch(kernel, (ceil_div(step.weight.rows, _TILE * tiles),), arguments, warps)]

    def _burden(self, step: Linear) -> int:
        """On a lane's registers: 1 for eight rows, and four bits with no minimum."""
        stored_as = step.weight.block_format
        return self.most_rows // (8 if stored_as.bits == 4 and not stored_as.minimum else 4)


STREAM_ROUTES = StreamProduct(8), StreamProduct(16), StreamProduct(32)


def _tiles(step: Linear) -> int:
    """In a thread block: as many as fill the fewest waves evenly, with one thread block on each processor."""
    for_each = ceil_div(step.weight.rows, _TILE * PROCESSORS)
    return ceil_div(for_each, ceil_div(for_each, _MOST_TILES))

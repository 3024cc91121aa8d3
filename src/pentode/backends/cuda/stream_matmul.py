"""The routes of a linear step through stream_matmul.cu. Triton's GEMM is their partner."""

from collections.abc import Iterator
from dataclasses import dataclass

from pentode.backends.cuda.compilers import CudaKernel
from pentode.backends.cuda.halves import header_defines, last_arguments
from pentode.backends.triton.launch import Launch, Scratch, rows_of
from pentode.backends.triton.linear import normalized
from pentode.core.sizes import ceil_div, round_up
from pentode.formats import BLOCK
from pentode.ir.plan import Linear, Matrix

_ROW_LIMITS = 8, 16, 32
_MOST_TILES = 5  # whose sums a lane's registers hold
_TILE, _SPAN = 16, 4  # weight rows and blocks, as in the source


@dataclass(frozen=True)
class StreamMatmul:
    most_rows: int
    tiles: int
    warps: int
    slots: int

    def suits(self, step: Linear) -> bool:
        return len(step.x) <= self.most_rows

    def launches(self, step: Linear, scratch: Scratch) -> list[Launch]:
        (x, before), shared_bytes = normalized(step, scratch), self.shared_bytes(step.weight)
        defines = (
            *header_defines(step, x),
            ("TOKENS", self.most_rows),
            ("TILES", self.tiles),
            ("WARPS", self.warps),
            ("SLOTS", self.slots),
            ("SHARED_BYTES", shared_bytes),
        )
        kernel = CudaKernel("stream_matmul.cu", "stream_matmul", defines, shared_bytes, awaits_first=True)
        grid = (ceil_div(step.weight.rows, _TILE * self.tiles),)
        return [*before, Launch(kernel, grid, rows_of(x=x) | last_arguments(step), self.warps)]

    def shared_bytes(self, weight: Matrix) -> int:
        """The source checks this against its own layout."""
        stored_as, blocks, tile_n = weight.block_format, weight.columns // BLOCK, _TILE * self.tiles

        def table(count: int, itemsize: int) -> int:
            return 16 * tile_n * ((round_up(count, _SPAN) * itemsize + 29) // 16 | 1)

        floats = table(blocks // stored_as.blocks, stored_as.float_bytes)
        factors = table(blocks if stored_as.factor_count else 0, 2)
        ring = self.slots * _TILE * stored_as.bits // 8 + ceil_div(self.slots, self.tiles) * self.most_rows * 2
        sums = 4 * self.warps * self.most_rows * (tile_n + 4)
        return max(floats + factors + self.warps * _SPAN * BLOCK * ring, sums)


def stream_routes(weight: Matrix, shared_bytes: int, sm_count: int) -> Iterator[StreamMatmul]:
    """For each limit of rows, the best that fits in so much shared memory, if any does."""
    for rows in _ROW_LIMITS:
        routes = _best_first(weight, rows, sm_count)
        if route := next((route for route in routes if route.shared_bytes(weight) <= shared_bytes), None):
            yield route


def _best_first(weight: Matrix, rows: int, sm_count: int) -> Iterator[StreamMatmul]:
    # As many tiles as fill the fewest waves evenly, with one thread block on each SM.
    for_each = ceil_div(weight.rows, _TILE * sm_count)
    for tiles in range(ceil_div(for_each, ceil_div(for_each, _MOST_TILES)), 0, -1):
        for warps, slots in _rings(weight, rows, tiles):
            yield StreamMatmul(rows, tiles, min(warps, ceil_div(weight.columns, _SPAN * BLOCK)), slots)


def _rings(weight: Matrix, rows: int, tiles: int) -> Iterator[tuple[int, int]]:
    """Warps, and the slots of each. With more bytes in flight, the first of them come late."""
    if rows <= 16 and tiles > 1:  # more rows would not fit the registers of so many warps
        yield 16, 3 if rows == 8 and not weight.block_format.factor_count else 2
    if rows <= 16:
        yield 8, 5
    yield from ((8, 2), (4, 2))

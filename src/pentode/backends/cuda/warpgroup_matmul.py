"""The routes of a linear step through warpgroup_matmul.cu. Triton's GEMM is their partner."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch

from pentode.backends.cuda.compilers import HOPPER_SHARED_BYTES, CudaKernel
from pentode.backends.cuda.halves import PTX_TYPES, header_defines, last_arguments, planes_of
from pentode.backends.triton.launch import Launch, Scratch, Tiled
from pentode.backends.triton.linear import normalized
from pentode.core.sizes import ceil_div
from pentode.formula.epilogues import add_residual
from pentode.ir.plan import Linear

_TILE_N, _WARPS, _STEP_K, _FLAG_BYTES = 128, 8, 128, 256  # as in the sources
_BARRIER_BYTES = 1024
_MOST_STAGED = 768  # columns
_MOST_SHARERS = 4  # of one tile


class Grid(NamedTuple):
    time: float  # microseconds, fitted on Hopper
    blocks: int
    split_tiles: int


@dataclass(frozen=True)
class WarpgroupMatmul:
    sm_count: int
    rows: int
    resident: int  # thread blocks that fit on an SM
    step_time: float  # that one alone takes for _STEP_K columns

    def suits(self, step: Linear) -> bool:
        return self is min(warpgroup_routes(self.sm_count), key=lambda route: min(route._grids(step)))

    def launches(self, step: Linear, scratch: Scratch) -> list[Launch]:
        (x, before), planes, grid = normalized(step, scratch), planes_of(step), min(self._grids(step))
        column_bytes = self.rows * x.itemsize + _TILE_N * planes.low_bits // 8
        columns = min((HOPPER_SHARED_BYTES // self.resident - 2 * _BARRIER_BYTES) // column_bytes, _MOST_STAGED)
        stage_k = _STEP_K if columns >= 3 * _STEP_K else _STEP_K // 2  # two stages would not hide a fetch
        stages = columns // stage_k
        defines = (
            *header_defines(step, x),
            ("TOKENS", self.rows),
            ("STAGE_K", stage_k),
            ("STAGES", stages),
            ("RESIDENT", self.resident),
            ("ADDS_RESIDUAL", int(step.epilogue == add_residual and step.out.dtype == torch.float32)),
            ("MULTIPLY(a, b, c, d, x)", _instruction(self.rows, PTX_TYPES[x.dtype])),
        )
        shared_bytes = stages * stage_k * column_bytes + _BARRIER_BYTES
        kernel = CudaKernel("warpgroup_matmul.cu", "warpgroup_matmul", defines, shared_bytes)
        codes = planes.of(step.weight.data, step.weight.rows)[0].flatten(1)
        partial_bytes = 4 * self.rows * _TILE_N + _FLAG_BYTES
        arguments = {
            "x": Tiled(x, min(self.rows, len(x)), 128),
            "codes": Tiled(codes, _TILE_N, stage_k * planes.low_bits // 8),
            **last_arguments(step),
            "tiles": self._tiles(step),
            "split_tiles": grid.split_tiles,
            "partials": scratch("partials", torch.uint8, grid.blocks * partial_bytes) if grid.split_tiles else None,
        }
        return [*before, Launch(kernel, (grid.blocks,), arguments, _WARPS)]

    def _grids(self, step: Linear) -> Iterator[Grid]:
        """Whole tiles; as many thread blocks for each tile; and all thread blocks, with the last waves split."""
        tiles, steps, most = self._tiles(step), ceil_div(step.weight.columns, _STEP_K), self.sm_count * self.resident
        yield self._grid(tiles, steps, min(tiles, most), 0)
        even = (tiles * sharers for sharers in range(2, _MOST_SHARERS + 1) if tiles * sharers <= most)
        for blocks in (*even, *range(self.sm_count, most + 1, self.sm_count)):
            split_tiles = min(tiles, blocks + tiles % blocks)
            if tiles % blocks and blocks <= split_tiles * min(steps, _MOST_SHARERS):
                yield self._grid(tiles, steps, blocks, split_tiles)

    def _tiles(self, step: Linear) -> int:
        return ceil_div(step.weight.rows, _TILE_N) * ceil_div(len(step.x), self.rows)

    def _grid(self, tiles: int, steps: int, blocks: int, split_tiles: int) -> Grid:
        """Its time is that of the steps, of the epilogues, and of handing sums over."""
        per_sm, own_tiles = ceil_div(blocks, self.sm_count), ceil_div(tiles, blocks)
        own_steps = ceil_div(tiles * steps, blocks) if split_tiles else own_tiles * steps
        epilogues = own_tiles + (0.5 if split_tiles and blocks % tiles else 0)
        handed = ceil_div(blocks, tiles) if split_tiles else 0
        time = own_steps * self.step_time * (1 + per_sm) / 2 + epilogues * (0.28 + 0.019 * self.rows * per_sm)
        return Grid(time + handed * (0.51 + 0.0068 * self.rows), blocks, split_tiles)


@cache
def warpgroup_routes(sm_count: int) -> tuple[WarpgroupMatmul, ...]:
    route = partial(WarpgroupMatmul, sm_count)
    return (
        route(rows=64, resident=1, step_time=0.92),
        route(rows=64, resident=2, step_time=0.99),
        route(rows=128, resident=1, step_time=1.1),
        route(rows=256, resident=1, step_time=1.6),
    )


def _instruction(tokens: int, kind: str) -> str:
    """Inline assembly must name each of its registers."""
    count = tokens // 2
    sums, weights = (", ".join(f"%{i}" for i in run) for run in (range(count), range(count, count + 4)))
    text = f"wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.{kind}.{kind} {{{sums}}}, {{{weights}}}, %{count + 4}"
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return f'asm volatile("{text}, 1, 1, 1, 0;" : {outputs} : "r"(a), "r"(b), "r"(c), "r"(d), "l"(x))'

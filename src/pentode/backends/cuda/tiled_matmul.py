"""The routes of a linear step through tiled_matmul.cu. Triton's GEMM is their partner."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from pentode.backends.cuda.compilers import HOPPER_SHARED_BYTES, LEAST_SHARED_BYTES, CudaKernel
from pentode.backends.cuda.halves import PTX_TYPES, header_defines, last_arguments, planes_of
from pentode.backends.triton.launch import Launch, Scratch, Tiled
from pentode.backends.triton.linear import normalized
from pentode.core.sizes import ceil_div, round_up
from pentode.formats import BLOCK, BlockFormat
from pentode.formula.epilogues import add_residual
from pentode.ir.plan import Linear, Matrix

_STEP_K, _PRODUCER_WARPS, _FLAG_BYTES = 128, 4, 256  # as in the sources
_SPARE_BYTES = 1024  # for a ring's barriers and padding
_MOST_STAGED = 768  # columns
_MOST_SHARERS = 4  # of one tile
_USUAL_ROWS = 64, 128, 256, 512, 1024, 4096, 16384


class Tile(NamedTuple):
    tokens: int
    n: int
    step_time: float  # microseconds for _STEP_K columns. This and the other times were fitted on Hopper.
    cluster: int = 1  # thread blocks, side by side


_HOPPER_TILES = (
    Tile(64, 64, 0.40),
    Tile(128, 64, 0.54),
    Tile(64, 128, 0.62),
    Tile(128, 128, 0.89),
    Tile(256, 128, 1.42, cluster=2),
)
_AMPERE_TILES = Tile(64, 64, 0.62), Tile(64, 128, 1.1), Tile(128, 128, 1.62)


class Grid(NamedTuple):
    time: float
    clusters: int
    tiles: int
    split_tiles: int


@dataclass(frozen=True)
class TiledMatmul:
    tile: Tile
    others: tuple[Tile, ...]  # that the same matrix may take
    sm_count: int
    is_hopper: bool

    @property
    def rows(self) -> int:
        return self.tile.tokens

    def suits(self, step: Linear) -> bool:
        return self.tile == _quickest(self.others, len(step.x), step.weight.rows, step.weight.columns, self.sm_count)

    def launches(self, step: Linear, scratch: Scratch) -> list[Launch]:
        (x, before), tile, weight, planes = normalized(step, scratch), self.tile, step.weight, planes_of(step)
        grid = min(_grids(tile, len(x), weight.rows, weight.columns, self.sm_count))
        stage_k, stages, shared_bytes = self._ring(weight.block_format)
        adds_residual = self.is_hopper and step.epilogue == add_residual and step.out.dtype == torch.float32
        defines = (
            *header_defines(step, x),
            ("TOKENS", tile.tokens),
            ("TILE_N", tile.n),
            ("CLUSTER", tile.cluster),
            ("STAGE_K", stage_k),
            ("STAGES", stages),
            ("SHARED_BYTES", shared_bytes),
            ("ADDS_RESIDUAL", int(adds_residual)),
            ("PIPELINE", '"hopper_pipeline.cuh"' if self.is_hopper else '"ampere_pipeline.cuh"'),
            ("WGMMA(weights, x)", _wgmma(tile.tokens, PTX_TYPES[x.dtype])),
        )
        codes, blocks = planes.of(weight.data, weight.rows)[0].flatten(1), grid.clusters * tile.cluster
        partial_bytes = blocks * (4 * tile.tokens * tile.n + _FLAG_BYTES)
        arguments = {
            "x": Tiled(x, min(tile.tokens, len(x)), 128) if self.is_hopper else x,
            "x_stride": x.stride(0),
            "codes": Tiled(codes, tile.n, stage_k * planes.low_bits // 8) if self.is_hopper else codes,
            **last_arguments(step),
            "tiles": grid.tiles,
            "split_tiles": grid.split_tiles,
            "partials": scratch("partials", torch.uint8, partial_bytes) if grid.split_tiles else None,
        }
        kernel = CudaKernel("tiled_matmul.cu", "tiled_matmul", defines, shared_bytes)
        return [*before, Launch(kernel, (blocks,), arguments, tile.n // 16 + _PRODUCER_WARPS)]

    def _ring(self, stored_as: BlockFormat) -> tuple[int, int, int]:
        """The columns in a stage, the stages, and their bytes. The source checks those against its own layout."""
        mapping_bytes = 2 * stored_as.groups * (2 if stored_as.minimum else 1)  # for each row
        block_bytes = 2 * BLOCK * self.tile.tokens + self.tile.n * (stored_as.bits * BLOCK // 8 + mapping_bytes)
        room = (HOPPER_SHARED_BYTES if self.is_hopper else LEAST_SHARED_BYTES) - _SPARE_BYTES
        columns = min(room // block_bytes * BLOCK, _MOST_STAGED)
        stage_k = _STEP_K if columns >= 3 * _STEP_K else _STEP_K // 2  # two stages would not hide a fetch
        stages = columns // stage_k
        return stage_k, stages, round_up(stages * stage_k // BLOCK * block_bytes + _SPARE_BYTES // 2, _SPARE_BYTES)


def tiled_routes(weight: Matrix, sm_count: int, is_hopper: bool) -> list[TiledMatmul]:
    """Each is a kernel to compile, so a matrix gets only the tiles that are best for some usual number of rows."""
    every = _HOPPER_TILES if is_hopper else _AMPERE_TILES
    tiles = tuple(dict.fromkeys(_quickest(every, rows, weight.rows, weight.columns, sm_count) for rows in _USUAL_ROWS))
    return [TiledMatmul(tile, tiles, sm_count, is_hopper) for tile in tiles]


@lru_cache(maxsize=1024)
def _quickest(tiles: tuple[Tile, ...], rows: int, n: int, k: int, sm_count: int) -> Tile:
    return min(tiles, key=lambda tile: min(_grids(tile, rows, n, k, sm_count)))


def _grids(tile: Tile, rows: int, n: int, k: int, sm_count: int) -> Iterator[Grid]:
    """Whole tiles; as many clusters for each tile; and all clusters, with the last waves split."""
    tiles, steps = ceil_div(n, tile.n * tile.cluster) * ceil_div(rows, tile.tokens), ceil_div(k, _STEP_K)
    wave, outputs = sm_count // tile.cluster, tile.tokens * tile.n

    def grid(clusters: int, split_tiles: int) -> Grid:
        """Its time is that of the steps, of the epilogues, and of handing sums over."""
        own_tiles = ceil_div(tiles, clusters)
        own_steps = ceil_div(tiles * steps, clusters) if split_tiles else own_tiles * steps
        epilogues = own_tiles + (0.5 if split_tiles and clusters % tiles else 0)
        handed = ceil_div(clusters, tiles) if split_tiles else 0
        time = own_steps * tile.step_time + epilogues * (0.5 + outputs / 14000) + handed * (0.4 + outputs / 28000)
        return Grid(time, clusters, tiles, split_tiles)

    yield grid(min(tiles, wave), 0)
    for clusters in (*range(2 * tiles, min(_MOST_SHARERS * tiles, wave) + 1, tiles), wave):
        split_tiles = min(tiles, clusters + tiles % clusters)
        if tiles % clusters and clusters <= split_tiles * min(steps, _MOST_SHARERS):
            yield grid(clusters, split_tiles)


def _wgmma(tokens: int, kind: str) -> str:
    """Inline assembly must name each of its registers."""
    count = tokens // 2
    sums, weights = (", ".join(f"%{i}" for i in run) for run in (range(count), range(count, count + 4)))
    text = f"wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.{kind}.{kind} {{{sums}}}, {{{weights}}}, %{count + 4}"
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    inputs = ", ".join(f'"r"(weights[{i}])' for i in range(4))
    return f'asm volatile("{text}, 1, 1, 1, 0;" : {outputs} : {inputs}, "l"(x))'

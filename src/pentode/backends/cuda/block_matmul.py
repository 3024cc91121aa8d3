"""`ggml_gemm`, through block_matmul.cu. Triton's kernel of the same name is its partner."""

from math import gcd
from typing import NamedTuple

from pentode.backends.cuda.compilers import CudaKernel
from pentode.backends.triton.block_matmul import block_matmul_arguments
from pentode.backends.triton.launch import Launch
from pentode.backends.work import BlockMatmul
from pentode.core.sizes import ceil_div
from pentode.formats import Q4_0, Q8_1

_WORDS = {16: "uint4", 8: "uint2", 4: "unsigned", 2: "short"}
_MOST_TILES = 5  # whose sums a lane's registers hold


class Tiling(NamedTuple):
    """As the source describes them."""

    tiles: int
    octets: int
    across: int
    down: int
    sharers: int
    run: int
    most_stages: int = 5

    @property
    def tile_n(self) -> int:
        return 16 * self.tiles * self.across

    @property
    def tokens(self) -> int:
        return 8 * self.octets * self.down

    @property
    def stage_bytes(self) -> int:
        return self.tile_n * (self.run * Q4_0.block_bytes | 16) + self.tokens * (self.run * Q8_1.block_bytes | 16)


def _tiling(batch: int, rows: int, n: int, sm_count: int) -> Tiling:
    """With few rows, each thread block reads all of them, so there are no more thread blocks than fill the SMs."""
    tiles = min(ceil_div(batch * n, 16 * sm_count), ceil_div(n, 16), _MOST_TILES)
    for octets, down, sharers, run in (1, 1, 8, 16), (2, 1, 8, 16), (2, 2, 8, 16), (4, 2, 4, 8), (4, 4, 2, 8):
        if rows <= 8 * octets * down:
            return Tiling(tiles, octets, 1, down, sharers, run)
    return Tiling(tiles=4, octets=4, across=2, down=2, sharers=1, run=8, most_stages=2)


def block_matmul_launches(work: BlockMatmul, sm_count: int, shared_bytes: int) -> list[Launch]:
    batch, rows, n = work.out.shape
    tiling = _tiling(batch, rows, n, sm_count)
    stages = min(shared_bytes // tiling.stage_bytes, tiling.most_stages)
    width = gcd(16, *(n for x in (work.a, work.b) for n in (x.data_ptr(), *x.stride()[:2], x.shape[2])))
    sizes = ((name.upper(), getattr(tiling, name)) for name in Tiling._fields[:-1])
    defines = ("Word", _WORDS[width]), ("STAGES", stages), *sizes
    used = max(stages * tiling.stage_bytes, 4 * tiling.sharers * tiling.tokens * (tiling.tile_n + 4))
    kernel = CudaKernel("block_matmul.cu", "block_matmul", defines, used, awaits_first=True)
    programs = batch * ceil_div(rows, tiling.tokens) * ceil_div(n, tiling.tile_n)
    return [Launch(kernel, (programs,), block_matmul_arguments(work), tiling.across * tiling.down * tiling.sharers)]

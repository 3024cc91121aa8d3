"""The routes of a linear step through warpgroup_matmul.cu. Triton's GEMM is their partner."""

from dataclasses import dataclass
from functools import cache, partial

from pentode.backends.cuda.compilers import CudaKernel
from pentode.backends.cuda.halves import PTX_TYPES, header_defines, last_arguments, planes_of
from pentode.backends.triton.launch import Launch, Scratch, Tiled
from pentode.backends.triton.linear import normalized
from pentode.core.sizes import ceil_div
from pentode.ir.plan import Linear

_TILE_K = 128  # as in the source
_SHARES = 1, 2, 3, 4, 8  # thread blocks in a cluster
_BARRIER_BYTES = 1024


@dataclass(frozen=True)
class WarpgroupMatmul:
    sm_count: int
    rows: int
    groups: int  # of four warps, each with 64 weight rows
    stage_bytes: int  # shared memory for the ring
    resident: int  # thread blocks that fit on an SM
    step_time: float  # microseconds that a thread block keeps its SM busy for _TILE_K columns
    step_wait: float = 0.28  # and that it leaves it to others

    def suits(self, step: Linear) -> bool:
        return self is min(warpgroup_routes(self.sm_count), key=lambda route: route._quickest(step))

    def launches(self, step: Linear, scratch: Scratch) -> list[Launch]:
        (x, before), planes = normalized(step, scratch), planes_of(step)
        tile_n, row_bytes = 64 * self.groups, _TILE_K * planes.low_bits // 8
        stage = self.rows * _TILE_K * x.itemsize + tile_n * row_bytes
        stages = self.stage_bytes // stage
        defines = (
            *header_defines(step, x),
            ("GROUPS", self.groups),
            ("TOKENS", self.rows),
            ("STAGES", stages),
            ("RESIDENT", self.resident),
            ("MULTIPLY(a, b, c, d, x)", _instruction(self.rows, PTX_TYPES[x.dtype])),
        )
        shared_bytes = max(stages * stage, 4 * self.rows * (tile_n + 4)) + _BARRIER_BYTES
        kernel = CudaKernel("warpgroup_matmul.cu", "warpgroup_matmul", defines, shared_bytes)
        codes = planes.of(step.weight.data, step.weight.rows)[0].flatten(1)
        tiled = {"x": Tiled(x, min(self.rows, len(x)), 128), "codes": Tiled(codes, tile_n, row_bytes)}
        _, grid = self._quickest(step)
        return [*before, Launch(kernel, grid, tiled | last_arguments(step), 4 * self.groups, cluster=grid[2])]

    def _quickest(self, step: Linear) -> tuple[float, tuple[int, int, int]]:
        """The best grid, and its time."""
        across, down = ceil_div(step.weight.rows, 64 * self.groups), ceil_div(len(step.x), self.rows)
        steps = ceil_div(step.weight.columns, _TILE_K)
        choices = (shares for shares in _SHARES if shares == 1 or 2 * shares <= steps)
        return min((self._time(across * down, steps, shares), (across, down, shares)) for shares in choices)

    def _time(self, tiles: int, steps: int, shares: int) -> float:
        """Microseconds, fitted on Hopper. The thread blocks of an SM work one at a time, but wait together."""
        usable = self.sm_count if shares <= 2 else self.sm_count * 5 // 6  # larger clusters leave 22 of 132 idle
        per_sm = ceil_div(tiles * shares, usable)
        own_steps = ceil_div(steps, shares)
        work = own_steps * self.step_time + 0.012 * self.rows * self.groups
        wait = own_steps * self.step_wait + (5 if shares > 1 else 3)
        return per_sm * work + ceil_div(per_sm, self.resident) * wait


@cache
def warpgroup_routes(sm_count: int) -> tuple[WarpgroupMatmul, ...]:
    route = partial(WarpgroupMatmul, sm_count)
    return (
        route(rows=64, groups=1, stage_bytes=72 * 1024, resident=3, step_time=0.15, step_wait=0.55),
        route(rows=128, groups=2, stage_bytes=200 * 1024, resident=1, step_time=0.52),
        route(rows=176, groups=2, stage_bytes=220 * 1024, resident=1, step_time=0.63),
        route(rows=256, groups=2, stage_bytes=224 * 1024, resident=1, step_time=0.92),
    )


def _instruction(tokens: int, kind: str) -> str:
    """Inline assembly must name each of its registers."""
    count = tokens // 2
    sums, weights = (", ".join(f"%{i}" for i in run) for run in (range(count), range(count, count + 4)))
    text = f"wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.{kind}.{kind} {{{sums}}}, {{{weights}}}, %{count + 4}"
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return f'asm volatile("{text}, 1, 1, 1, 0;" : {outputs} : "r"(a), "r"(b), "r"(c), "r"(d), "l"(x))'

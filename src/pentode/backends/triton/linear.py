"""The routes that a linear step can take, and the choice among them, which depends only on sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from pentode.backends.triton.formulas import epilogue_function
from pentode.backends.triton.launch import Launch, Scratch, rows_of
from pentode.backends.triton.lookup import expand_launch
from pentode.backends.triton.matmul import gemm, gemv
from pentode.backends.triton.norm import norm_arguments, normalize_launch
from pentode.backends.triton.weights import weight_arguments
from pentode.core.sizes import ceil_div, next_power_of_two
from pentode.formula import epilogues
from pentode.ir.plan import Linear, Matrix

_ENOUGH_PROGRAMS = 96  # to keep most of a large GPU busy
LARGEST_EXPANSION = 2**27  # weights


class Route(Protocol):
    def suits(self, step: Linear) -> bool: ...

    def launches(self, step: Linear, scratch: Scratch) -> list[Launch]: ...


@dataclass(frozen=True)
class Gemv:
    """Few rows: each streams the weights for itself, and L2 serves the repeats."""

    most_rows: int = 2

    def suits(self, step: Linear) -> bool:
        return len(step.x) <= self.most_rows

    def launches(self, step: Linear, scratch: Scratch) -> list[Launch]:
        # Within one warp, scales reach their codes without shared memory: 13 us for a Q8_0 head, against 20.
        tile_n, largest_k, warps = (8, 256, 1) if step.weight.is_packed else (8, 1024, 4)
        tile_k = max(32, min(next_power_of_two(step.weight.columns), largest_k))
        arguments = dict(
            rows_of(x=step.x, normed=step.normed) | norm_arguments(step.norm),
            **weight_arguments(step.weight) | _output_arguments(step),
            TILE_N=tile_n,
            TILE_K=tile_k,
        )
        return [Launch(gemv, (len(step.x) * ceil_div(step.weight.rows, tile_n),), arguments, warps)]


@dataclass(frozen=True)
class Gemm:
    rows: int
    tile_n: int
    tile_k: int  # for 16-bit operands
    warps: int
    stages: int
    expands: bool = False  # decode packed weights once, into scratch memory, and not once for each tile of rows
    fewest_rows: int = 0

    def suits(self, step: Linear) -> bool:
        if self.expands and step.weight.is_packed and step.weight.rows * step.weight.columns > LARGEST_EXPANSION:
            return False
        return len(step.x) >= self.fewest_rows and self._programs(step) >= _ENOUGH_PROGRAMS

    def launches(self, step: Linear, scratch: Scratch) -> list[Launch]:
        (x, before), weight = normalized(step, scratch), step.weight
        if self.expands and weight.is_packed:
            expanded = scratch("expanded", x.dtype, weight.rows, weight.columns)
            before.append(expand_launch(weight, expanded))
            weight = Matrix(weight.rows, weight.columns, x.dtype, expanded)
        arguments = dict(
            rows_of(x=x) | weight_arguments(weight) | _output_arguments(step),
            # One TF32 matmul has float16's precision and float32's range; three come close to float32.
            PRECISION="tf32x3" if step.precision == torch.float32 else "tf32",
            ROWS=self.rows,
            TILE_N=self.tile_n,
            TILE_K=self.tile_k * 2 // x.dtype.itemsize,
        )
        return [*before, Launch(gemm, (self._programs(step),), arguments, self.warps, self.stages)]

    def _programs(self, step: Linear) -> int:
        return ceil_div(len(step.x), self.rows) * ceil_div(step.weight.rows, self.tile_n)


# The first that suits a step is taken, or else the last. All fit the 99 KB of shared memory of the smallest cards.
ROUTES: tuple[Route, ...] = (
    Gemv(),
    Gemm(rows=128, tile_n=128, tile_k=64, warps=8, stages=3, expands=True, fewest_rows=512),
    Gemm(rows=64, tile_n=64, tile_k=128, warps=4, stages=3, fewest_rows=17),
    Gemm(rows=16, tile_n=32, tile_k=256, warps=4, stages=3),
)


def choose_route(step: Linear, routes: Sequence[Route]) -> Route:
    return next((route for route in routes if route.suits(step)), routes[-1])


def prepares_input(step: Linear) -> bool:
    """Whether a launch must first normalize it, or round it. As it comes, it may be too large for float16."""
    is_rounded = step.x.dtype == torch.float32 and step.precision == torch.bfloat16
    return step.norm is not None or step.normed is not None or is_rounded


def normalized(step: Linear, scratch: Scratch) -> tuple[Tensor, list[Launch]]:
    """The matmul's input, and any launch that must first make it."""
    if not prepares_input(step):
        return step.x, []
    x = scratch("normalized", step.precision, *step.x.shape)
    return x, [normalize_launch(step.x, step.norm, x, step.normed)]


def _output_arguments(step: Linear) -> dict[str, Any]:
    epilogue = step.epilogue
    reads = "gate" if epilogues.is_gated(epilogue) else "residual" if epilogues.reads_residual(epilogue) else "product"
    return dict(
        rows_of(out=step.out),
        bias=step.bias,
        count=len(step.x),
        EPILOGUE=epilogue_function(epilogue),
        READS=reads,
    )

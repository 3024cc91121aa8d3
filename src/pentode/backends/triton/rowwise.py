"""Kernels that make one row of output from one row of input: embedding, expansion of packed weights, RMS norm."""

import triton
import triton.language as tl
from torch import Tensor

from pentode.backends.triton.common import await_previous, release_and_await, release_next, store_rounded
from pentode.backends.triton.launch import Launch, rows_of
from pentode.backends.triton.weights import load_weights, weight_arguments
from pentode.core.sizes import ceil_div, next_power_of_two
from pentode.ir.plan import Embed, Matrix, Normalize

_WIDTH = 256


def embed_launch(step: Embed) -> Launch:
    return _look_up_launch(step.table, step.ids, 0, step.out, height=1, warps=1)


def expand_launch(matrix: Matrix, out: Tensor, first_row: int = 0) -> Launch:
    return _look_up_launch(matrix, None, first_row, out, height=8, warps=4)


def _look_up_launch(matrix: Matrix, ids: Tensor | None, first_row: int, out: Tensor, height: int, warps: int) -> Launch:
    arguments = weight_arguments(matrix) | rows_of(ids=ids, out=out) | {"first_row": first_row}
    grid = ceil_div(len(out), height), ceil_div(out.shape[1], _WIDTH)
    return Launch(look_up, grid, dict(arguments, count=len(out), HEIGHT=height, WIDTH=_WIDTH), warps)


@triton.jit(do_not_specialize=["count", "first_row"])
def look_up(
    weights: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ids: tl.tensor,
    ids_stride: tl.tensor,
    first_row: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    PLANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """out[i] = weights[ids[i]], or weights[first_row + i] if there are no ids."""
    release_and_await(OVERLAP)
    rows, first = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tl.program_id(1) * WIDTH
    wanted = tl.minimum(rows, count - 1)
    if ids is not None:
        wanted = tl.load(ids + wanted * ids_stride)
    tile = load_weights(weights, n, k, first_row + wanted, first, WIDTH, PLANES)
    columns = first + tl.arange(0, WIDTH)[None, :]
    inside = (rows[:, None] < count) & (columns < k)
    store_rounded(out + rows.to(tl.int64)[:, None] * out_stride + columns, tile.to(tl.float32), inside)


def normalize_launch(step: Normalize) -> Launch:
    rows, columns = step.x.shape
    width = min(next_power_of_two(columns), 8192)
    arguments = dict(
        rows_of(x=step.x, out=step.out),
        weight=step.norm.weight,
        epsilon=step.norm.epsilon,
        columns=columns,
        WIDTH=width,
    )
    return Launch(normalize, (rows,), arguments, warps=max(1, min(width // 256, 8)))


@triton.jit
def normalize(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The first WIDTH columns stay in registers; any others are read twice."""
    release_next(OVERLAP)
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    x, out = x + row * x_stride + lanes, out + row * out_stride + lanes
    head_weights = tl.load(weight + lanes, mask=lanes < columns).to(tl.float32)
    await_previous(OVERLAP)
    head = tl.load(x, mask=lanes < columns, other=0).to(tl.float32)
    squares = head * head
    for first in range(WIDTH, columns, WIDTH):
        values = tl.load(x + first, mask=first + lanes < columns, other=0).to(tl.float32)
        squares += values * values
    factor = 1 / tl.sqrt_rn(tl.sum(squares) / columns + epsilon)
    store_rounded(out, head * factor * head_weights, lanes < columns)
    for first in range(WIDTH, columns, WIDTH):
        inside = first + lanes < columns
        values = tl.load(x + first, mask=inside).to(tl.float32)
        weights = tl.load(weight + first + lanes, mask=inside).to(tl.float32)
        store_rounded(out + first, values * factor * weights, inside)

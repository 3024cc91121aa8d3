"""Rows of a matrix in any format: embedding, and the expansion of packed weights."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pentode.backends.triton.common import release_and_await, store_rounded
from pentode.backends.triton.launch import Launch, rows_of
from pentode.backends.triton.norm import affine, norm_arguments, statistics, warps_for
from pentode.backends.triton.weights import load_weights, weight_arguments
from pentode.core.sizes import ceil_div, next_power_of_two
from pentode.ir.plan import Embed, Matrix, Norm, Positions

_WIDTH = 256


def embed_launch(step: Embed) -> Launch:
    width = max(next_power_of_two(step.table.columns), _WIDTH) if step.norm else _WIDTH
    arguments = rows_of(ids=step.ids) | _embedding_arguments(step.scale, step.positions, step.norm) | {"first_row": 0}
    return _look_up_launch(step.table, step.out, arguments, 1, width, warps_for(width))


def expand_launch(matrix: Matrix, out: Tensor, first_row: int = 0) -> Launch:
    arguments = rows_of(ids=None) | _embedding_arguments(1.0, None, None) | {"first_row": first_row}
    return _look_up_launch(matrix, out, arguments, 8, _WIDTH, warps=4)


def _embedding_arguments(scale: float, positions: Positions | None, norm: Norm | None) -> dict[str, Any]:
    table, indices = (positions.table, positions.indices) if positions else (None, None)
    arguments = rows_of(table=table, indices=indices) | norm_arguments(norm)
    last_index, skipped = (len(positions.table) - 1, positions.skipped_token) if positions else (None, -1)
    return dict(arguments, last_index=last_index, SKIPPED_TOKEN=skipped, SCALE=float(scale))


def _look_up_launch(matrix: Matrix, out: Tensor, own: dict[str, Any], height: int, width: int, warps: int) -> Launch:
    arguments = dict(weight_arguments(matrix) | rows_of(out=out) | own, count=len(out), HEIGHT=height, WIDTH=width)
    return Launch(look_up, (ceil_div(len(out), height), ceil_div(out.shape[1], width)), arguments, warps)


@triton.jit(do_not_specialize=["count", "first_row", "last_index"])
def look_up(
    weights: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ids: tl.tensor,
    ids_stride: tl.tensor,
    first_row: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    indices: tl.tensor,
    indices_stride: tl.tensor,
    last_index: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    PLANES: tl.constexpr,
    SKIPPED_TOKEN: tl.constexpr,
    SCALE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """As `Embed`, or from weights[first_row + i] if there are no ids. With a norm, a tile is one whole row."""
    release_and_await(OVERLAP)
    rows, first = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tl.program_id(1) * WIDTH
    clamped = tl.minimum(rows, count - 1)
    wanted = clamped if ids is None else tl.load(ids + clamped * ids_stride)
    if table is not None:
        index = tl.minimum(tl.load(indices + clamped * indices_stride), last_index)
        table += tl.where(wanted == SKIPPED_TOKEN, last_index, index)[:, None] * table_stride
    tile = load_weights(weights, n, k, first_row + wanted, first, WIDTH, PLANES).to(tl.float32) * SCALE
    columns = first + tl.arange(0, WIDTH)[None, :]
    if table is not None:
        tile += tl.load(table + columns, mask=columns < k, other=0)
    if norm_weight is not None:
        mean, factor = statistics(tile, None, columns, k, epsilon, norm_bias is not None)
        tile = affine((tile - mean) * factor, norm_weight, norm_bias, columns, k)
    inside = (rows[:, None] < count) & (columns < k)
    store_rounded(out + rows.to(tl.int64)[:, None] * out_stride + columns, tile, inside)

"""RMSNorm and LayerNorm: a kernel of their own, and the pieces that other kernels fuse."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pentode.backends.triton.common import await_previous, release_next, store_rounded
from pentode.backends.triton.launch import Launch, rows_of
from pentode.core.sizes import next_power_of_two
from pentode.ir.plan import Norm


def norm_arguments(norm: Norm | None) -> dict[str, Any]:
    weight, bias, epsilon = (norm.weight, norm.bias, norm.epsilon) if norm else (None, None, 0.0)
    return {"norm_weight": weight, "norm_bias": bias, "epsilon": epsilon}


def warps_for(width: int) -> int:
    """That hold so much of a row."""
    return max(1, min(width // 256, 8))


def normalize_launch(x: Tensor, norm: Norm | None, out: Tensor, normed: Tensor | None = None) -> Launch:
    """With no norm it only rounds. `normed` gets the result too, in float32."""
    rows, k = x.shape
    width = min(next_power_of_two(k), 8192)
    arguments = dict(rows_of(x=x, out=out, normed=normed) | norm_arguments(norm), k=k, WIDTH=width)
    return Launch(normalize, (rows,), arguments, warps_for(width))


@triton.jit
def normalize(
    x: tl.tensor,
    x_stride: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    normed: tl.tensor,
    normed_stride: tl.tensor,
    k: tl.tensor,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The first WIDTH columns stay in registers; any others are read again."""
    release_next(OVERLAP)
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    x, out = x + row * x_stride, out + row * out_stride
    if normed is not None:
        normed += row * normed_stride
    head_weights = 1.0 if norm_weight is None else load_columns(norm_weight, lanes, k)
    if norm_bias is not None:
        head_biases = load_columns(norm_bias, lanes, k)
    await_previous(OVERLAP)
    head = load_columns(x, lanes, k)
    mean, factor = 0.0, 1.0
    if norm_weight is not None:
        mean, factor = statistics(head, x, lanes, k, epsilon, norm_bias is not None)
    head = (head - mean) * factor * head_weights
    _store_both(out, normed, lanes, k, head if norm_bias is None else head + head_biases)
    for first in range(WIDTH, k, WIDTH):
        columns = first + lanes
        standard = (load_columns(x, columns, k) - mean) * factor
        _store_both(out, normed, columns, k, affine(standard, norm_weight, norm_bias, columns, k))


@triton.jit
def _store_both(out: tl.tensor, normed: tl.tensor, columns: tl.tensor, k: tl.tensor, values: tl.tensor) -> None:
    store_rounded(out + columns, values, columns < k)
    if normed is not None:
        tl.store(normed + columns, values, mask=columns < k)


@triton.jit
def load_columns(row: tl.tensor, columns: tl.tensor, k: tl.tensor) -> tl.tensor:
    return tl.load(row + columns, mask=columns < k, other=0).to(tl.float32)


@triton.jit
def statistics(
    head: tl.tensor, row: tl.tensor, lanes: tl.tensor, k: tl.tensor, epsilon: tl.tensor, CENTRES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What a norm takes from a row, and what it then multiplies by. `row` may be None if `head` is all of it.

    The mean has a pass of its own: beside a large one, the mean of the squares would lose the variance.
    """
    WIDTH: tl.constexpr = lanes.numel
    mean = 0.0
    if CENTRES:
        sums = head
        if row is not None:
            for first in range(WIDTH, k, WIDTH):
                sums += load_columns(row, first + lanes, k)
        mean = tl.div_rn(tl.sum(sums), k.to(tl.float32))
        head = tl.where(lanes < k, head - mean, 0)
    squares = head * head
    if row is not None:
        for first in range(WIDTH, k, WIDTH):
            values = load_columns(row, first + lanes, k)
            if CENTRES:
                values = tl.where(first + lanes < k, values - mean, 0)
            squares += values * values
    return mean, 1 / tl.sqrt_rn(tl.sum(squares) / k + epsilon)


@triton.jit
def affine(x: tl.tensor, weight: tl.tensor, bias: tl.tensor, columns: tl.tensor, k: tl.tensor) -> tl.tensor:
    if weight is not None:
        x *= load_columns(weight, columns, k)
    return x if bias is None else x + load_columns(bias, columns, k)

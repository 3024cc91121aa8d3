"""Float activations times weights of any format, with the epilogue applied before anything is stored."""

import triton
import triton.language as tl

from pentode.backends.triton.common import await_previous, dot, release_next, rounded, store_rounded, take_turn
from pentode.backends.triton.weights import load_weights


@triton.jit(do_not_specialize=["count"])
def vector_product(
    x: tl.tensor,
    x_stride: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.tensor,
    weights: tl.tensor,
    depth: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    features: tl.tensor,
    PLANES: tl.constexpr,
    EPILOGUE: tl.constexpr,
    READS: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One row a program, in float32. The norm's factor is a scalar, so it waits for the end."""
    row, first_feature = tl.program_id(0) % count, tl.program_id(0) // count * FEATURES
    wanted = tl.minimum(first_feature + tl.arange(0, FEATURES), features - 1)
    release_next(OVERLAP)
    tile = load_weights(weights, features, depth, wanted, 0, DEPTH, PLANES)
    await_previous(OVERLAP)
    x += row.to(tl.int64) * x_stride
    inputs, squares = _load_inputs(x, norm_weight, 0, depth, DEPTH)
    sums = tl.sum(tile.to(tl.float32) * inputs, 1)
    for first in range(DEPTH, depth, DEPTH):
        tile = load_weights(weights, features, depth, wanted, first, DEPTH, PLANES)
        inputs, more_squares = _load_inputs(x, norm_weight, first, depth, DEPTH)
        sums += tl.sum(tile.to(tl.float32) * inputs, 1)
        squares += more_squares
    if norm_weight is not None:
        sums /= tl.sqrt_rn(tl.sum(squares) / depth + epsilon)
    _finish(sums[None, :], out, out_stride, row + tl.arange(0, 1), count, first_feature, features, EPILOGUE, READS)


@triton.jit
def _load_inputs(
    x: tl.tensor, norm_weight: tl.tensor, first: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    columns = first + tl.arange(0, DEPTH)[None, :]
    inputs = tl.load(x + columns, mask=columns < depth, other=0).to(tl.float32)
    squares = inputs * inputs
    if norm_weight is not None:
        inputs *= tl.load(norm_weight + columns, mask=columns < depth, other=0)
    return inputs, squares


@triton.jit(do_not_specialize=["count"])
def matrix_product(
    x: tl.tensor,
    x_stride: tl.tensor,
    weights: tl.tensor,
    depth: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    features: tl.tensor,
    PLANES: tl.constexpr,
    EPILOGUE: tl.constexpr,
    READS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """On the tensor cores, in the dtype of x."""
    take_turn(OVERLAP)
    # Neighbouring programs take a band of 8 row tiles across the weights, so both operands stay in L2.
    per_band = 8 * tl.cdiv(features, FEATURES)
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    band_height = tl.minimum(tl.cdiv(count, ROWS) - 8 * band, 8)
    rows = (8 * band + place % band_height) * ROWS + tl.arange(0, ROWS)
    first_feature = place // band_height * FEATURES

    wanted = tl.minimum(first_feature + tl.arange(0, FEATURES), features - 1)
    x += tl.minimum(rows, count - 1).to(tl.int64)[:, None] * x_stride
    # Decoded weights are in registers, where the tensor cores take only their left operand from.
    sums = tl.zeros((ROWS, FEATURES) if PLANES is None else (FEATURES, ROWS), tl.float32)
    for first in range(0, depth, DEPTH):
        columns = first + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(x + columns, mask=columns < depth, other=0)
        tile = rounded(load_weights(weights, features, depth, wanted, first, DEPTH, PLANES), inputs.dtype)
        sums = dot(inputs, tile.T, sums, PRECISION) if PLANES is None else dot(tile, inputs.T, sums, PRECISION)
    _finish(sums if PLANES is None else sums.T, out, out_stride, rows, count, first_feature, features, EPILOGUE, READS)


@triton.jit
def _finish(
    sums: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    first_feature: tl.tensor,
    features: tl.tensor,
    EPILOGUE: tl.constexpr,
    READS: tl.constexpr,
) -> None:
    SHRINK: tl.constexpr = 2 if READS == "gate" else 1
    WIDTH: tl.constexpr = sums.shape[1] // SHRINK
    columns = first_feature // SHRINK + tl.arange(0, WIDTH)[None, :]
    inside = (rows[:, None] < count) & (columns < features // SHRINK)
    out += rows.to(tl.int64)[:, None] * out_stride + columns
    if READS == "gate":
        gate, up = sums.reshape(sums.shape[0], WIDTH, 2).split()
        results = EPILOGUE(gate, up)
    elif READS == "residual":
        results = EPILOGUE(sums, tl.load(out, mask=inside).to(tl.float32))
    else:
        results = EPILOGUE(sums)
    store_rounded(out, results, inside)

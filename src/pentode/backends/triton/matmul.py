"""Float activations times weights of any format, with the epilogue applied before anything is stored."""

import triton
import triton.language as tl

from pentode.backends.triton.common import await_previous, dot, release_and_await, release_next, rounded, store_rounded
from pentode.backends.triton.norm import affine, load_columns, statistics
from pentode.backends.triton.weights import load_weights


@triton.jit(do_not_specialize=["count"])
def gemv(
    x: tl.tensor,
    x_stride: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    epsilon: tl.tensor,
    normed: tl.tensor,
    normed_stride: tl.tensor,
    weights: tl.tensor,
    k: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    n: tl.tensor,
    PLANES: tl.constexpr,
    EPILOGUE: tl.constexpr,
    READS: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One row a program, in float32. An RMSNorm's factor is a scalar, so it can wait for the end."""
    MEASURES_FIRST: tl.constexpr = norm_weight is not None and (norm_bias is not None or normed is not None)
    row, first_n = tl.program_id(0) % count, tl.program_id(0) // count * TILE_N
    wanted, lanes = tl.minimum(first_n + tl.arange(0, TILE_N), n - 1), tl.arange(0, TILE_K)[None, :]
    release_next(OVERLAP)
    tile = load_weights(weights, n, k, wanted, 0, TILE_K, PLANES)
    await_previous(OVERLAP)
    x += row.to(tl.int64) * x_stride
    if normed is not None:
        normed += row.to(tl.int64) * normed_stride
    inputs = load_columns(x, lanes, k)
    squares, mean, factor = inputs * inputs, 0.0, 1.0
    if MEASURES_FIRST:
        mean, factor = statistics(inputs, x, lanes, k, epsilon, norm_bias is not None)
    inputs = _weighted((inputs - mean) * factor, norm_weight, norm_bias, normed, first_n == 0, lanes, k)
    sums = tl.sum(tile.to(tl.float32) * inputs, 1)
    for first in range(TILE_K, k, TILE_K):
        tile = load_weights(weights, n, k, wanted, first, TILE_K, PLANES)
        inputs = load_columns(x, first + lanes, k)
        squares += inputs * inputs
        inputs = _weighted((inputs - mean) * factor, norm_weight, norm_bias, normed, first_n == 0, first + lanes, k)
        sums += tl.sum(tile.to(tl.float32) * inputs, 1)
    if norm_weight is not None and not MEASURES_FIRST:
        sums /= tl.sqrt_rn(tl.sum(squares) / k + epsilon)
    _finish(sums[None, :], bias, out, out_stride, row + tl.arange(0, 1), count, first_n, n, EPILOGUE, READS)


@triton.jit
def _weighted(
    inputs: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    normed: tl.tensor,
    stores: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
) -> tl.tensor:
    inputs = affine(inputs, norm_weight, norm_bias, columns, k)
    if normed is not None:
        tl.store(normed + columns, inputs, mask=stores & (columns < k))
    return inputs


@triton.jit(do_not_specialize=["count"])
def gemm(
    x: tl.tensor,
    x_stride: tl.tensor,
    weights: tl.tensor,
    k: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    n: tl.tensor,
    PLANES: tl.constexpr,
    EPILOGUE: tl.constexpr,
    READS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """On the tensor cores, in the dtype of x."""
    release_and_await(OVERLAP)
    # Neighbouring programs take a band of 8 row tiles across the weights, so both operands stay in L2.
    per_band = 8 * tl.cdiv(n, TILE_N)
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    band_height = tl.minimum(tl.cdiv(count, ROWS) - 8 * band, 8)
    rows = (8 * band + place % band_height) * ROWS + tl.arange(0, ROWS)
    first_n = place // band_height * TILE_N

    wanted = tl.minimum(first_n + tl.arange(0, TILE_N), n - 1)
    x += tl.minimum(rows, count - 1).to(tl.int64)[:, None] * x_stride
    # Decoded weights are in registers, where the tensor cores take only their left operand from.
    sums = tl.zeros((ROWS, TILE_N) if PLANES is None else (TILE_N, ROWS), tl.float32)
    for first in range(0, k, TILE_K):
        columns = first + tl.arange(0, TILE_K)[None, :]
        inputs = tl.load(x + columns, mask=columns < k, other=0)
        tile = rounded(load_weights(weights, n, k, wanted, first, TILE_K, PLANES), inputs.dtype)
        sums = dot(inputs, tile.T, sums, PRECISION) if PLANES is None else dot(tile, inputs.T, sums, PRECISION)
    _finish(sums if PLANES is None else sums.T, bias, out, out_stride, rows, count, first_n, n, EPILOGUE, READS)


@triton.jit
def _finish(
    sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    first_n: tl.tensor,
    n: tl.tensor,
    EPILOGUE: tl.constexpr,
    READS: tl.constexpr,
) -> None:
    if bias is not None:
        sums += load_columns(bias, first_n + tl.arange(0, sums.shape[1])[None, :], n)
    SHRINK: tl.constexpr = 2 if READS == "gate" else 1
    WIDTH: tl.constexpr = sums.shape[1] // SHRINK
    columns = first_n // SHRINK + tl.arange(0, WIDTH)[None, :]
    inside = (rows[:, None] < count) & (columns < n // SHRINK)
    out += rows.to(tl.int64)[:, None] * out_stride + columns
    if READS == "gate":
        gate, up = sums.reshape(sums.shape[0], WIDTH, 2).split()
        results = EPILOGUE(gate, up)
    elif READS == "residual":
        results = EPILOGUE(sums, tl.load(out, mask=inside).to(tl.float32))
    else:
        results = EPILOGUE(sums)
    store_rounded(out, results, inside)

"""Float activations times weights of any format, with the epilogue applied before anything is stored."""

import triton
import triton.language as tl

from pentode.backends.triton.common import await_previous, dot, release_and_await, release_next, rounded, store_rounded
from pentode.backends.triton.weights import load_weights


@triton.jit(do_not_specialize=["count"])
def gemv(
    x: tl.tensor,
    x_stride: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.tensor,
    weights: tl.tensor,
    k: tl.tensor,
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
    """One row a program, in float32. The norm's factor is a scalar, so it waits for the end."""
    row, first_n = tl.program_id(0) % count, tl.program_id(0) // count * TILE_N
    wanted = tl.minimum(first_n + tl.arange(0, TILE_N), n - 1)
    release_next(OVERLAP)
    tile = load_weights(weights, n, k, wanted, 0, TILE_K, PLANES)
    await_previous(OVERLAP)
    x += row.to(tl.int64) * x_stride
    inputs, squares = _load_inputs(x, norm_weight, 0, k, TILE_K)
    sums = tl.sum(tile.to(tl.float32) * inputs, 1)
    for first in range(TILE_K, k, TILE_K):
        tile = load_weights(weights, n, k, wanted, first, TILE_K, PLANES)
        inputs, more_squares = _load_inputs(x, norm_weight, first, k, TILE_K)
        sums += tl.sum(tile.to(tl.float32) * inputs, 1)
        squares += more_squares
    if norm_weight is not None:
        sums /= tl.sqrt_rn(tl.sum(squares) / k + epsilon)
    _finish(sums[None, :], out, out_stride, row + tl.arange(0, 1), count, first_n, n, EPILOGUE, READS)


@triton.jit
def _load_inputs(
    x: tl.tensor, norm_weight: tl.tensor, first: tl.tensor, k: tl.tensor, TILE_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    columns = first + tl.arange(0, TILE_K)[None, :]
    inputs = tl.load(x + columns, mask=columns < k, other=0).to(tl.float32)
    squares = inputs * inputs
    if norm_weight is not None:
        inputs *= tl.load(norm_weight + columns, mask=columns < k, other=0)
    return inputs, squares


@triton.jit(do_not_specialize=["count"])
def gemm(
    x: tl.tensor,
    x_stride: tl.tensor,
    weights: tl.tensor,
    k: tl.tensor,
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
    _finish(sums if PLANES is None else sums.T, out, out_stride, rows, count, first_n, n, EPILOGUE, READS)


@triton.jit
def _finish(
    sums: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    first_n: tl.tensor,
    n: tl.tensor,
    EPILOGUE: tl.constexpr,
    READS: tl.constexpr,
) -> None:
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

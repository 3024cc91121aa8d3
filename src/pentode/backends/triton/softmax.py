"""The pieces of flash attention that all its kernels share. Scores are in units of log 2.

Past the bias line's reach every distance shares one bucket, so only the band of tiles around the diagonal reads the
line. On either side of it the bias is one number, and tiles are whole, so they need no mask. The band's loop is not
pipelined: prefetching its bias would take the registers and shared memory of a second thread block.
"""

import triton
import triton.language as tl

from pentode.backends.triton.common import INFINITY, dot, rounded, store_rounded
from pentode.backends.work import MIXERS
from pentode.core.buckets import LINE_MARGIN
from pentode.core.sizes import next_power_of_two

LOG2E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # a finite start for the running maximum, so that hidden keys give exp(-inf), not NaN
BEFORE, NEAR, AFTER = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # the parts of a sweep
_MARGIN, _FIRST_MIXER, _SECOND_MIXER = tl.constexpr(LINE_MARGIN), tl.constexpr(MIXERS[0]), tl.constexpr(MIXERS[1])


def tile_for(head_size: int, itemsize: int) -> tuple[int, int]:
    """The padded head size, and the side of a tile of scores."""
    padded = max(16, next_power_of_two(head_size))
    return padded, 64 if padded * itemsize <= 256 else 32 if padded * itemsize == 512 else 16


@triton.jit
def part_of(
    PART: tl.constexpr, first: tl.tensor, OWN: tl.constexpr, end: tl.tensor, STEP: tl.constexpr, reach: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Where a part of a sweep up to `end` starts and stops, for the tile of OWN positions from `first`.

    The band also takes the last tile if that is partial, as one step past the third value: see `tile_at`.
    """
    band, whole = tl.maximum(reach - _MARGIN, 0), end // STEP * STEP
    band_start = tl.minimum(tl.maximum(first - band, 0) // STEP * STEP, whole)
    band_end = tl.minimum(tl.cdiv(tl.maximum(first + OWN + band, 0), STEP) * STEP, whole)
    start = 0 if PART == BEFORE else band_start if PART == NEAR else band_end
    stop = band_start if PART == BEFORE else band_end + end - whole if PART == NEAR else whole
    return start, stop, band_end


@triton.jit
def tile_at(PART: tl.constexpr, step: tl.tensor, band_end: tl.tensor, end: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    return (tl.where(step < band_end, step, end) if PART == NEAR else step) // STEP * STEP


@triton.jit
def load_rows(
    first_row: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    MAY_END: tl.constexpr,
) -> tl.tensor:
    rows, lanes = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    pointers = first_row + tl.cast(first, tl.int64) * stride + (rows.to(tl.int64) * stride + lanes)
    if MAY_END:
        tile = tl.load(pointers, mask=(rows < end - first) & (lanes < HEAD_SIZE), other=0)
    else:
        tile = tl.load(pointers) if HEAD_SIZE == PADDED else tl.load(pointers, mask=lanes < HEAD_SIZE, other=0)
    return tile


@triton.jit
def load_run(
    first: tl.tensor, indices: tl.tensor, end: tl.tensor, OTHER: tl.constexpr, MAY_END: tl.constexpr
) -> tl.tensor:
    return tl.load(first + indices, mask=indices < end, other=OTHER) if MAY_END else tl.load(first + indices)


@triton.jit
def store_rows(
    first_row: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.tensor, tile: tl.tensor, HEAD_SIZE: tl.constexpr
) -> None:
    rows, lanes = first + tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    pointers = first_row + rows.to(tl.int64) * stride + lanes
    store_rounded(pointers, tile, (rows < end) & (lanes < HEAD_SIZE))


@triton.jit
def products(a: tl.tensor, b: tl.tensor, start: tl.tensor = 0.0) -> tl.tensor:
    return dot(a, b.T, tl.zeros((a.shape[0], b.shape[0]), tl.float32) + start, "tf32x3")


@triton.jit
def far_bias(line: tl.tensor, place: tl.tensor) -> tl.tensor:
    return 0.0 if line is None else tl.load(line + place).to(tl.float32) * LOG2E


@triton.jit
def near_bias(
    line: tl.tensor, reach: tl.tensor, corner: tl.tensor, queries: tl.tensor, keys: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """What the products start from. Added afterwards, it would pull the softmax out of the tensor cores' layout.

    `corner` is the distance of the tile's first query and key. Only it is clamped, thanks to the line's margin.
    """
    if line is None:
        bias = 0.0
    else:
        centre = line + tl.minimum(tl.maximum(reach + corner, _MARGIN // 2), 2 * reach - _MARGIN // 2)
        bias = tl.load(centre + queries + -keys).to(tl.float32) * (1 / scale)
    return bias


@triton.jit
def masked(
    scores: tl.tensor, exists: tl.tensor, corner: tl.tensor, queries: tl.tensor, keys: tl.tensor, CAUSAL: tl.constexpr
) -> tl.tensor:
    return tl.where(exists & (corner + queries >= keys) if CAUSAL else exists, scores, -INFINITY)


@triton.jit
def is_kept(a: tl.tensor, b: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    mixed = (a[:, None] ^ b[None, :]) * _FIRST_MIXER
    return (mixed ^ mixed >> 15) * _SECOND_MIXER >= threshold


@triton.jit
def sweep_keys(
    q: tl.tensor,
    position: tl.tensor,
    keys: tl.tensor,
    keys_stride: tl.tensor,
    values: tl.tensor,
    values_stride: tl.tensor,
    key_count: tl.tensor,
    line: tl.tensor,
    reach: tl.tensor,
    key_mask: tl.tensor,
    scale: tl.tensor,
    query_noise: tl.tensor,
    key_noise: tl.tensor,
    threshold: tl.tensor,
    CAUSAL: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For a tile of queries from `position` on: the weighted values, and the log of each softmax's denominator."""
    QUERIES: tl.constexpr = q.shape[0]
    PADDED: tl.constexpr = q.shape[1]
    end = tl.minimum(key_count, position + QUERIES) if CAUSAL else key_count
    factor, context = scale * LOG2E, tl.zeros((QUERIES, PADDED), tl.float32)
    maxima, totals = tl.full((QUERIES,), NO_SCORE, tl.float32), tl.zeros((QUERIES,), tl.float32)
    down, across = tl.arange(0, QUERIES)[:, None], tl.arange(0, KEYS)[None, :]
    for part in tl.static_range(2 if CAUSAL else 3):
        start, stop, band_end = part_of(part, position, QUERIES, end, KEYS, reach)
        bias = 0.0 if part == NEAR else far_bias(line, 2 * reach if part == BEFORE else 0)
        for step in tl.range(start, stop, KEYS, num_stages=1 if part == NEAR else None):
            first = tile_at(part, step, band_end, end, KEYS)
            indices = first + tl.arange(0, KEYS)
            near = near_bias(line, reach, position - first, down, across, scale) if part == NEAR else 0.0
            scores = products(q, load_rows(keys, keys_stride, first, end, KEYS, HEAD_SIZE, PADDED, part == NEAR), near)
            if part == NEAR:
                scores = masked(scores, across < end - first, position - first, down, across, CAUSAL)
            if key_mask is not None:
                scores += load_run(key_mask, indices, end, 0, part == NEAR)[None, :]
            # The scale and a far bias cost nothing: they join the subtraction of the maximum.
            new_maxima = tl.maximum(maxima, tl.max(scores, 1) * factor + bias)
            weights = tl.exp2(scores * factor - (new_maxima - bias)[:, None])
            decay = tl.exp2(maxima - new_maxima)
            maxima, totals = new_maxima, totals * decay + tl.sum(weights, 1)
            if key_noise is not None:
                noise = load_run(key_noise, indices, end, 0, part == NEAR)
                weights = tl.where(is_kept(query_noise, noise, threshold), weights, 0.0)
            v = load_rows(values, values_stride, first, end, KEYS, HEAD_SIZE, PADDED, part == NEAR)
            context = dot(rounded(weights, v.dtype), v, context * decay[:, None], "tf32x3")
    sees_nothing = totals == 0
    log_totals = tl.where(sees_nothing, INFINITY, (maxima + tl.log2(totals)) / LOG2E)
    return context / tl.where(sees_nothing, 1.0, totals)[:, None], log_totals

"""The pieces of flash attention that all its kernels share. Scores are in units of log 2.

Past the bias line's reach every distance shares one bucket, so a sweep has four parts. Only the band of tiles NEAR the
diagonal reads the line: BEFORE and AFTER it, the bias is one number. Those three take whole tiles, and leave to the
EDGE any that are cut short by the sequence's end or a causal mask.
"""

import triton
import triton.language as tl

from pentode.backends.triton.common import INFINITY, dot, load_in_place, rounded, store_rounded
from pentode.backends.work import MIXERS
from pentode.core.buckets import LINE_MARGIN
from pentode.core.sizes import next_power_of_two

LOG2E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # a finite start for the running maximum, so that hidden keys give exp(-inf), not NaN
BEFORE, NEAR, EDGE, AFTER = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
_MARGIN, _FIRST_MIXER, _SECOND_MIXER = tl.constexpr(LINE_MARGIN), tl.constexpr(MIXERS[0]), tl.constexpr(MIXERS[1])


def tile_for(head_size: int, itemsize: int) -> tuple[int, int]:
    """The padded head size, and the side of a tile of scores."""
    padded = max(16, next_power_of_two(head_size))
    return padded, 64 if padded * itemsize <= 256 else 32 if padded * itemsize == 512 else 16


@triton.jit
def part_of(
    PART: tl.constexpr, first: tl.tensor, unmasked: tl.tensor, end: tl.tensor, TILE: tl.constexpr, reach: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where a part of the sweep starts and stops, for the tile of positions from `first`."""
    band, whole = tl.maximum(reach - _MARGIN, 0), unmasked // TILE * TILE
    band_start = tl.minimum(tl.maximum(first - band, 0) // TILE * TILE, whole)
    band_end = tl.minimum(tl.cdiv(tl.maximum(first + TILE + band, 0), TILE) * TILE, whole)
    start = 0 if PART == BEFORE else band_start if PART == NEAR else band_end if PART == AFTER else whole
    stop = band_start if PART == BEFORE else band_end if PART == NEAR else whole if PART == AFTER else end
    return start, stop


@triton.jit
def keys_seen(
    position: tl.tensor, key_count: tl.tensor, TILE: tl.constexpr, CAUSAL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """By every query of the tile from `position`, and by any."""
    by_all = tl.minimum(key_count, position + 1) if CAUSAL else key_count
    return by_all, tl.minimum(key_count, position + TILE) if CAUSAL else key_count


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
    hidden: tl.tensor = None,
) -> tl.tensor:
    """A row is zeros where `hidden` is -inf: a weight of 0 would not cancel a NaN in it."""
    rows, lanes = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    pointers = first_row + tl.cast(first, tl.int64) * stride + (rows.to(tl.int64) * stride + lanes)
    if hidden is not None:
        is_read = (hidden != -INFINITY)[:, None] & (lanes < HEAD_SIZE)
        tile = tl.load(pointers, mask=is_read & (rows < end - first) if MAY_END else is_read, other=0)
    elif MAY_END:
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
def far_bias(PART: tl.constexpr, line: tl.tensor, place: tl.tensor) -> tl.tensor:
    return 0.0 if line is None or PART == NEAR or PART == EDGE else tl.load(line + place).to(tl.float32) * LOG2E


@triton.jit
def near_bias(
    PART: tl.constexpr,
    line: tl.tensor,
    reach: tl.tensor,
    corner: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    """What the matmuls start from. Added afterwards, it would pull the softmax out of the tensor cores' layout.

    `corner` is the distance of the tile's first query and key. Only it is clamped, thanks to the line's margin.
    """
    if line is None or PART == BEFORE or PART == AFTER:
        bias = 0.0
    else:
        centre = line + tl.minimum(tl.maximum(reach + corner, _MARGIN // 2), 2 * reach - _MARGIN // 2)
        bias = load_in_place(centre + queries + -keys).to(tl.float32) * (1 / scale)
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
    SKIPS_HIDDEN: tl.constexpr = False,
) -> tuple[tl.tensor, ...]:
    """For a tile of queries from `position` on: the weighted values, and the log of each softmax's denominator."""
    TILE: tl.constexpr = q.shape[0]
    PADDED: tl.constexpr = q.shape[1]
    unmasked, end = keys_seen(position, key_count, TILE, CAUSAL)
    factor, context = scale * LOG2E, tl.zeros((TILE, PADDED), tl.float32)
    maxima, totals = tl.full((TILE,), NO_SCORE, tl.float32), tl.zeros((TILE,), tl.float32)
    down, across = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    for part in tl.static_range(3 if CAUSAL else 4):
        start, stop = part_of(part, position, unmasked, end, TILE, reach)
        bias = far_bias(part, line, 2 * reach if part == BEFORE else 0)
        for first in tl.range(start, stop, TILE, num_stages=1 if part == EDGE else None):
            indices = first + tl.arange(0, TILE)
            hidden = load_run(key_mask, indices, end, 0, part == EDGE) if SKIPS_HIDDEN else None
            near = near_bias(part, line, reach, position - first, down, across, scale)
            k = load_rows(keys, keys_stride, first, end, TILE, HEAD_SIZE, PADDED, part == EDGE, hidden)
            scores = products(q, k, near)
            if part == EDGE:
                scores = masked(scores, across < end - first, position - first, down, across, CAUSAL)
            if key_mask is not None:
                scores += load_run(key_mask, indices, end, 0, part == EDGE)[None, :]
            # The scale and a far bias cost nothing: they join the subtraction of the maximum.
            new_maxima = tl.maximum(maxima, tl.max(scores, 1) * factor + bias)
            weights = tl.exp2(scores * factor - (new_maxima - bias)[:, None])
            decay = tl.exp2(maxima - new_maxima)
            maxima, totals = new_maxima, totals * decay + tl.sum(weights, 1)
            if key_noise is not None:
                noise = load_run(key_noise, indices, end, 0, part == EDGE)
                weights = tl.where(is_kept(query_noise, noise, threshold), weights, 0.0)
            v = load_rows(values, values_stride, first, end, TILE, HEAD_SIZE, PADDED, part == EDGE, hidden)
            context = dot(rounded(weights, v.dtype), v, context * decay[:, None], "tf32x3")
    sees_nothing = totals == 0
    logsumexp = tl.where(sees_nothing, INFINITY, (maxima + tl.log2(totals)) / LOG2E)
    return context / tl.where(sees_nothing, 1.0, totals)[:, None], logsumexp

"""Flash attention over whole sequences.

Past the bias line's reach every distance shares one bucket, so only the band of tiles around the diagonal reads the
line: on either side of it the bias is one number.
"""

import triton
import triton.language as tl

from pentode.backends.plan import Attend
from pentode.backends.triton.common import INFINITY, dot, rounded, store_rounded, take_turn
from pentode.backends.triton.launch import Launch, rows_of
from pentode.core.buckets import LINE_MARGIN
from pentode.core.sizes import ceil_div, next_power_of_two

LOG2E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # a finite start for the running maximum, so that hidden keys give exp(-inf), not NaN
_MARGIN = tl.constexpr(LINE_MARGIN)


def attend_launch(step: Attend) -> Launch:
    head_size = step.out.shape[1] // step.heads
    padded = max(16, next_power_of_two(head_size))
    row_bytes = padded * step.queries.dtype.itemsize
    queries, keys = (64, 64) if row_bytes <= 256 else (32, 32) if row_bytes == 512 else (16, 16)
    arguments = dict(
        rows_of(queries=step.queries, keys=step.keys, values=step.values, out=step.out, bias=step.bias),
        key_mask=step.key_mask,
        query_spans=step.query_spans.table,
        key_spans=step.key_spans.table,
        CAUSAL=step.causal,
        HEAD_SIZE=head_size,
        PADDED=padded,
        QUERIES=queries,
        KEYS=keys,
    )
    grid = ceil_div(step.query_spans.longest, queries), step.heads, len(step.query_spans.table)
    return Launch(attend, grid, arguments, stages=2 if row_bytes <= 128 else 1)


@triton.jit
def attend(
    queries: tl.tensor,
    queries_stride: tl.tensor,
    keys: tl.tensor,
    keys_stride: tl.tensor,
    values: tl.tensor,
    values_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    key_mask: tl.tensor,
    query_spans: tl.tensor,
    key_spans: tl.tensor,
    CAUSAL: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    first, head, sequence = tl.program_id(0) * QUERIES, tl.program_id(1), tl.program_id(2)
    query_row, query_count = tl.load(query_spans + 2 * sequence).to(tl.int64), tl.load(query_spans + 2 * sequence + 1)
    key_row, key_count = tl.load(key_spans + 2 * sequence).to(tl.int64), tl.load(key_spans + 2 * sequence + 1)
    if first >= query_count:
        return
    positions, lanes = first + tl.arange(0, QUERIES)[:, None], tl.arange(0, PADDED)[None, :]
    columns, inside = head * HEAD_SIZE + lanes, (positions < query_count) & (lanes < HEAD_SIZE)
    q = tl.load(queries + (query_row + positions) * queries_stride + columns, mask=inside, other=0)
    keys += key_row * keys_stride + columns
    values += key_row * values_stride + columns

    end = tl.minimum(key_count, first + QUERIES) if CAUSAL else key_count
    reach = bias_stride // 2
    band = tl.maximum(reach - _MARGIN, 0)
    band_start = tl.minimum(tl.maximum(first - band, 0) // KEYS * KEYS, end)
    band_end = tl.minimum(tl.cdiv(first + QUERIES + band, KEYS) * KEYS, end)

    context = tl.zeros((QUERIES, PADDED), tl.float32)
    maxima, totals = tl.full((QUERIES,), NO_SCORE, tl.float32), tl.zeros((QUERIES,), tl.float32)
    for part in tl.static_range(3):  # the keys behind the band, in it, and ahead of it
        start = 0 if part == 0 else band_start if part == 1 else band_end
        stop = band_start if part == 0 else band_end if part == 1 else end
        far_bias = 0.0
        if bias is not None and part != 1:
            far_bias = tl.load(bias + head * bias_stride + (2 * reach if part == 0 else 0))
        for first_key in range(start, stop, KEYS):
            indices = tl.multiple_of(first_key, KEYS) + tl.arange(0, KEYS)
            rows, present = indices.to(tl.int64)[:, None], (indices[:, None] < end) & (lanes < HEAD_SIZE)
            k = tl.load(keys + rows * keys_stride, mask=present, other=0)
            scores = dot(q, k.T, tl.zeros((QUERIES, KEYS), tl.float32), "tf32x3")
            distances = positions - indices[None, :]
            if bias is not None and part == 1:
                scores += tl.load(bias + head * bias_stride + reach + tl.minimum(tl.maximum(distances, -reach), reach))
            if CAUSAL and part == 1:
                scores = tl.where(distances >= 0, scores, -INFINITY)
            if key_mask is not None:
                scores += tl.load(key_mask + key_row + indices, mask=indices < end, other=0)[None, :]
            scores = tl.where(indices[None, :] < end, scores, -INFINITY)

            new_maxima = tl.maximum(maxima, tl.max(scores, 1) + far_bias)
            weights = tl.exp2(scores * LOG2E - ((new_maxima - far_bias) * LOG2E)[:, None])
            decay = tl.exp2((maxima - new_maxima) * LOG2E)
            maxima, totals = new_maxima, totals * decay + tl.sum(weights, 1)
            v = tl.load(values + rows * values_stride, mask=present, other=0)
            context = dot(rounded(weights, v.dtype), v, context * decay[:, None], "tf32x3")

    context /= tl.where(totals == 0, 1.0, totals)[:, None]
    store_rounded(out + (query_row + positions) * out_stride + columns, context, inside)

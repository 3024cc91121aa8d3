"""Flash attention over whole sequences that are packed end to end."""

import triton
import triton.language as tl

from pentode.backends.triton.common import release_and_await
from pentode.backends.triton.launch import Launch, rows_of
from pentode.backends.triton.softmax import load_rows, store_rows, sweep_keys, tile_for
from pentode.core.sizes import ceil_div
from pentode.ir.plan import Attend


def attend_launch(step: Attend) -> Launch:
    head_size = step.out.shape[1] // step.heads
    padded, side = tile_for(head_size, step.queries.itemsize)
    arguments = dict(
        rows_of(queries=step.queries, keys=step.keys, values=step.values, out=step.out, bias=step.bias),
        key_mask=step.key_mask,
        query_spans=step.query_spans.table,
        key_spans=step.key_spans.table,
        SCALE=float(step.scale),
        CAUSAL=step.causal,
        HEAD_SIZE=head_size,
        PADDED=padded,
        TILE=side,
    )
    grid = ceil_div(step.query_spans.longest, side), step.heads, len(step.query_spans.table)
    return Launch(attend, grid, arguments, stages=2 if padded * step.queries.itemsize <= 128 else 1)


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
    SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release_and_await(OVERLAP)
    first, head, sequence = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2)
    query_row, query_count = tl.load(query_spans + 2 * sequence).to(tl.int64), tl.load(query_spans + 2 * sequence + 1)
    key_row, key_count = tl.load(key_spans + 2 * sequence).to(tl.int64), tl.load(key_spans + 2 * sequence + 1)
    if first >= query_count:
        return
    column = head * HEAD_SIZE
    queries += query_row * queries_stride + column
    keys += key_row * keys_stride + column
    values += key_row * values_stride + column
    if bias is not None:
        bias += head * bias_stride
    if key_mask is not None:
        key_mask += key_row
    q = load_rows(queries, queries_stride, first, query_count, TILE, HEAD_SIZE, PADDED, True)
    context, _ = sweep_keys(
        q, first, keys, keys_stride, values, values_stride, key_count, bias, bias_stride // 2, key_mask, SCALE,
        None, None, None, CAUSAL, HEAD_SIZE,
    )  # fmt: skip
    store_rows(out + query_row * out_stride + column, out_stride, first, query_count, context, HEAD_SIZE)

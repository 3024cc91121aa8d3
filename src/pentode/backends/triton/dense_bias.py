"""T5's bias as a whole tensor. Away from the diagonal, a tile is filled with one number."""

import triton
import triton.language as tl

from pentode.backends.triton.launch import Launch
from pentode.backends.work import DenseBias
from pentode.core.buckets import LINE_MARGIN
from pentode.core.sizes import ceil_div

_ROWS, _COLUMNS = 32, 128
_MARGIN = tl.constexpr(LINE_MARGIN)


def dense_bias_launches(work: DenseBias) -> list[Launch]:
    heads, queries, keys = work.out.shape
    strides = {"bucket_stride": work.table.stride(0), "head_stride": work.table.stride(1)}
    sizes = {"queries": queries, "keys": keys, "offset": work.query_offset, "reach": len(work.buckets) // 2}
    arguments = dict(
        strides | sizes, table=work.table, buckets=work.buckets, out=work.out, ROWS=_ROWS, COLUMNS=_COLUMNS
    )
    return [Launch(dense_bias, (heads * ceil_div(queries, _ROWS) * ceil_div(keys, _COLUMNS),), arguments)]


@triton.jit(do_not_specialize=["bucket_stride", "head_stride", "queries", "offset", "reach"])
def dense_bias(
    table: tl.tensor,
    bucket_stride: tl.tensor,
    head_stride: tl.tensor,
    buckets: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    offset: tl.tensor,
    reach: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across, down = tl.cdiv(keys, COLUMNS), tl.cdiv(queries, ROWS)
    first_key, strip = tl.program_id(0) % across * COLUMNS, tl.program_id(0) // across
    first_query, head = strip % down * ROWS, (strip // down).to(tl.int64)
    rows, columns = first_query + tl.arange(0, ROWS)[:, None], first_key + tl.arange(0, COLUMNS)[None, :]
    pointers, inside = out + (head * queries + rows) * keys + columns, (rows < queries) & (columns < keys)
    table += head * head_stride
    corner, band = first_query + offset - first_key, reach - _MARGIN
    if (corner - COLUMNS >= band) | (corner + ROWS <= -band):
        bucket = tl.load(buckets + tl.where(corner > 0, 2 * reach, 0))
        tl.store(pointers, tl.load(table + bucket.to(tl.int64) * bucket_stride), mask=inside)
    else:
        places = reach + tl.minimum(tl.maximum(rows + offset - columns, -reach), reach)
        tl.store(pointers, tl.load(table + tl.load(buckets + places).to(tl.int64) * bucket_stride), mask=inside)

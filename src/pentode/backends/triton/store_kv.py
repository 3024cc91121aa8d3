"""Rows of keys and values into their places in the KV cache."""

import triton
import triton.language as tl

from pentode.backends.triton.common import release_and_await
from pentode.backends.triton.launch import Launch, rows_of
from pentode.core.sizes import ceil_div, next_power_of_two
from pentode.ir.plan import StoreKV


def store_kv_launch(step: StoreKV) -> Launch:
    count, columns = step.new_kv.shape
    width = min(next_power_of_two(columns), 2048)
    arguments = dict(rows_of(new_kv=step.new_kv, kv_cache=step.kv_cache), cache_rows=step.cache_rows, columns=columns)
    return Launch(store_kv, (count, ceil_div(columns, width)), arguments | {"WIDTH": width})


@triton.jit
def store_kv(
    new_kv: tl.tensor,
    new_kv_stride: tl.tensor,
    kv_cache: tl.tensor,
    kv_cache_stride: tl.tensor,
    cache_rows: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release_and_await(OVERLAP)
    row, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    destination = tl.load(cache_rows + row).to(tl.int64)
    values = tl.load(new_kv + row * new_kv_stride + lanes, mask=lanes < columns)
    tl.store(kv_cache + destination * kv_cache_stride + lanes, values, mask=(lanes < columns) & (destination >= 0))

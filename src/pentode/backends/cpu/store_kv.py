"""Rows of keys and values into their places in the KV cache."""

from pentode.backends.cpu.ir import Value, share, target, when
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.pointer import Pointer, sweep
from pentode.core.sizes import ceil_div
from pentode.ir.plan import StoreKV

_ROWS = 16  # in a chunk


def store_kv_task(step: StoreKV) -> Task:
    count, columns = step.new_kv.shape
    return store_kv.task(ceil_div(count, _ROWS), **vars(step), count=count, columns=columns)


@kernel
def store_kv(
    chunk: Chunk, new_kv: Pointer, cache_rows: Pointer, kv_cache: Pointer, count: Value, columns: Value
) -> None:
    lanes = 2 * target().lanes
    for row in share(chunk.index, _ROWS, count):
        with when(cache_rows[row] >= 0):
            source, destination = new_kv.row(row), kv_cache.row(cache_rows[row])
            for column, mask in sweep(columns, lanes):
                (destination + column).store((source + column).load(lanes, mask), mask)

"""T5's bias as a whole tensor. Each row is a copy of a window on one line."""

import torch

from pentode.backends.cpu.ir import Value, share
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.memory import items_per_chunk
from pentode.backends.cpu.pointer import CACHE_LINE, Pointer, sweep
from pentode.backends.work import DenseBias
from pentode.core.sizes import ceil_div


def dense_bias_task(work: DenseBias, threads: int) -> Task:
    heads, queries, keys = work.out.shape
    bits = torch.int32 if work.out.itemsize == 4 else torch.int16
    rows = items_per_chunk(heads * queries, keys * work.out.itemsize, threads)
    tensors = {"line": work.spread().view(bits), "out": work.out.view(-1, keys).view(bits)}
    sizes = {"rows": rows, "all_rows": heads * queries, "queries": queries, "keys": keys}
    return dense_bias.task(ceil_div(heads * queries, rows), **tensors, **sizes)  # type: ignore[arg-type]


@kernel
def dense_bias(
    chunk: Chunk, line: Pointer, out: Pointer, rows: Value, all_rows: Value, queries: Value, keys: Value
) -> None:
    lanes = CACHE_LINE // out.dtype.itemsize
    for row in share(chunk.index, rows, all_rows):
        window = line.row(row // queries) + (queries - 1 - row % queries)
        for key, mask in sweep(keys, lanes):
            (out.row(row) + key).store((window + key).load(lanes, mask), mask)

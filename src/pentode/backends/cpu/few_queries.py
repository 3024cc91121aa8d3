"""Batched attention for too few queries to fill a vector. It is bound by reading keys and values, once."""

import math
from collections.abc import Iterator

from pentode.backends.cpu.attention import batch_arguments, line_at, one_head
from pentode.backends.cpu.ir import F32, Value, constant, loop, minimum, select, vector
from pentode.backends.cpu.isa import Isa
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.lone_query import BACKWARDS, KEYS, MOST_RUNNING, Running, among_first, dots
from pentode.backends.cpu.pointer import Pointer, local
from pentode.backends.work import Attention

_ROWS_AHEAD = 16  # to prefetch


def has_few_queries(work: Attention, isa: Isa) -> bool:
    _, _, queries, head_size = work.queries.shape
    return queries < isa.lanes and head_size % 4 == 0 and work.noise is None


def attend_few_task(work: Attention) -> Task:
    return attend_few.task(math.prod(work.queries.shape[:2]), **batch_arguments(work))


@kernel
def attend_few(
    chunk: Chunk,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    out: Pointer,
    logsumexp: Pointer,
    line: Pointer | None,
    key_mask: Pointer | None,
    strides: Pointer,
    heads: Value,
    query_count: Value,
    key_count: Value,
    offset: Value,
    scale: Value,
    causal: bool,
    head_size: int,
) -> None:
    sequence, head = chunk.index // heads, chunk.index % heads
    queries, keys, values, out = one_head((queries, keys, values, out), strides, sequence, head)
    running, scaled = Running(head_size), local(F32, MOST_RUNNING, head_size)
    end = minimum(key_count, offset + query_count) if causal else key_count
    zeros = local(F32, head_size)
    zeros.store(constant(0, F32, head_size))

    def block(rows: Pointer, first: Value) -> Iterator[Pointer]:
        """The last key stands in for any past it, and zeros for a hidden one, which may hold NaN."""
        for place, key in enumerate(BACKWARDS):
            rows.row(first + _ROWS_AHEAD + place).prefetch(head_size * rows.dtype.itemsize)
            row = rows.row(index := minimum(first + key, end - 1))
            yield row if key_mask is None else row.unless(key_mask.row(sequence)[index].equals(-math.inf), zeros)

    for query in loop(0, query_count):
        running.start(query)
        scaled.row(query).store(queries.row(query).load(head_size) * scale)

    for first in loop(0, end, KEYS):
        for query in loop(0, query_count):
            scores, distance = dots(scaled.row(query), block(keys, first), head_size), offset + query - first
            if line is not None:
                scores += line_at(line.row(head), distance - (KEYS - 1), KEYS).load(KEYS)
            if key_mask is not None:
                is_key = vector(range(KEYS)) < end - first
                scores += (key_mask.row(sequence) + first).load(KEYS, is_key).shuffle(BACKWARDS)
            is_seen = among_first(minimum(end - first, distance + 1) if causal else end - first)
            running.weigh(query, select(is_seen, scores, -math.inf))
            running.add(query, block(values, first))

    for query in loop(0, query_count):
        out.row(query).store(running.result(query))
        logsumexp[chunk.index * query_count + query] = running.logsumexp(query)

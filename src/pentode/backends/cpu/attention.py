"""Flash attention over whole sequences.

A lane is a query. Scores and outputs are held transposed, so both products are the float register tile, the softmax
needs no horizontal step, and the bias of a key and a vector of queries is one load from the bias line.
"""

import math
from collections.abc import Callable

from pentode.backends.cpu.ir import (
    F32,
    I64,
    Index,
    Value,
    Variable,
    as_value,
    constant,
    loop,
    maximum,
    minimum,
    select,
    target,
    vector,
    when,
)
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.maths import exp, fma, reciprocal_or_zero
from pentode.backends.cpu.panels import VECTORS, Panels
from pentode.backends.cpu.pointer import Pointer
from pentode.backends.cpu.tiles import float_tile_height, rank_one_update, zero_sums
from pentode.backends.plan import Attend
from pentode.core.sizes import ceil_div, round_up

_QUERIES = 256  # in a chunk
_KEYS = 96  # in a block; a multiple of every tile's height
_UNROLL = 4
_ROWS_AHEAD = 8  # to prefetch, since the hardware does not follow rows so far apart

NO_SCORE = -1e30  # a finite start for the running maximum, so that hidden keys give exp(-inf) and not NaN
NEGLIGIBLE = -40.0  # weights below its exponential are zero: their products could be subnormal, and slow


def attend_task(step: Attend) -> Task:
    head_size = step.out.shape[1] // step.heads
    chunks_per_head = ceil_div(step.query_spans.longest, _QUERIES)
    return attend.task(
        len(step.query_spans.table) * step.heads * chunks_per_head,
        scratch_bytes=4 * sum(_scratch_floats(head_size)),
        multiply_adds=2 * step.out.numel() * step.key_spans.longest,
        queries=step.queries,
        keys=step.keys,
        values=step.values,
        out=step.out,
        query_spans=step.query_spans.table,
        key_spans=step.key_spans.table,
        bias=step.bias,
        key_mask=step.key_mask,
        heads=step.heads,
        chunks_per_head=chunks_per_head,
        causal=step.causal,
        head_size=head_size,
    )


def _key_stride(head_size: int) -> int:
    return round_up(head_size, 32) + 16  # an odd number of cache lines


def _scratch_floats(head_size: int) -> list[int]:
    """For queries, outputs, maxima, totals, keys, values and scores."""
    return [_QUERIES * head_size] * 2 + [_QUERIES] * 2 + [_KEYS * _key_stride(head_size)] * 2 + [_KEYS * 32]


@kernel
def attend(
    chunk: Chunk,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    out: Pointer,
    query_spans: Pointer,
    key_spans: Pointer,
    bias: Pointer | None,
    key_mask: Pointer | None,
    heads: Value,
    chunks_per_head: Value,
    causal: bool,
    head_size: int,
) -> None:
    first_query = chunk.index % chunks_per_head * _QUERIES
    head, sequence = chunk.index // chunks_per_head % heads, chunk.index // chunks_per_head // heads
    query_row, key_row = query_spans.row(sequence)[0] + first_query, key_spans.row(sequence)[0].to(I64)
    query_count = minimum(query_spans.row(sequence)[1] - first_query, _QUERIES)
    key_end = first_query + query_count if causal else key_spans.row(sequence)[1]
    column = head * head_size
    state = _State(chunk.scratch.view(F32), head_size)

    def add_bias(query: Value, key: Value, scores: Value) -> Value:
        distance = first_query + query - key
        if bias is not None:
            start = minimum(maximum(as_value(bias.stride) // 2 + distance, 0), bias.stride - state.width)
            scores += (bias.row(head) + start).load(state.width)
        if key_mask is not None:
            scores += key_mask[key_row + key]
        return select(vector(range(state.width)) < -distance, -math.inf, scores) if causal else scores

    with when(query_count > 0):
        state.start(queries.row(query_row) + column, query_count)
        for first_key in loop(0, key_end, _KEYS):
            key_count, row = minimum(key_end - first_key, _KEYS), key_row + first_key
            state.load_keys(keys.row(row) + column, values.row(row) + column, key_count)
            for first in loop(0, query_count, state.width):
                state.update(first, first_key, key_count, add_bias)
        state.finish(out.row(query_row) + column, query_count)


class _State:
    """The running softmax of a chunk's queries. Queries and outputs are [tile][head size][queries in a tile]."""

    def __init__(self, scratch: Pointer, head_size: int) -> None:
        self._panels, self._head_size = Panels(F32, target().lanes), head_size
        self._height = float_tile_height(target())
        self.width = VECTORS * target().lanes
        sizes = _scratch_floats(head_size)
        parts = [(scratch + sum(sizes[:i])).view(F32, self.width) for i in range(len(sizes))]
        self._queries, self._outputs, self._maxima, self._totals, keys, values, self._scores = parts
        self._keys, self._values = (part.view(F32, _key_stride(head_size)) for part in (keys, values))

    def start(self, queries: Pointer, count: Value) -> None:
        zeros = constant(0, F32, self.width)
        for first in loop(0, count, self.width):
            (self._maxima + first).store(zeros + NO_SCORE)
            (self._totals + first).store(zeros)
            for line in loop(0, self._head_size):
                self._tile(self._queries, first).row(line).store(zeros)
                self._tile(self._outputs, first).row(line).store(zeros)
        for query in loop(0, count):
            transposed, row = self._column(self._queries, query), queries.row(query)
            row.row(_ROWS_AHEAD).prefetch(self._head_size * row.dtype.itemsize)
            for dimension in range(self._head_size):
                transposed.row(dimension)[0] = row[dimension]

    def load_keys(self, keys: Pointer, values: Pointer, count: Value) -> None:
        """Gather a block as float32. In place its rows lie far apart, and crowd a few sets of the cache."""
        for key in loop(0, count):
            for rows in (keys, values):
                rows.row(key + _ROWS_AHEAD).prefetch(self._head_size * rows.dtype.itemsize)
            self._keys.row(key).store(keys.row(key).load(self._head_size))
            self._values.row(key).store(values.row(key).load(self._head_size))
        for key in loop(count, (count + self._height - 1) // self._height * self._height):
            self._keys.row(key).store(constant(0, F32, self._head_size))

    def update(self, first: Value, first_key: Value, key_count: Value, add_bias: Callable[..., Value]) -> None:
        """Fold the block of keys into one tile of queries."""
        for key in loop(0, key_count, self._height):
            rows = [self._keys.row(key + i) for i in range(self._height)]
            products = self._product(rows, 1, self._tile(self._queries, first), self._head_size)
            for i, scores in enumerate(products):
                self._scores.row(key + i).store(scores)

        old_maximum = (self._maxima + first).load(self.width)
        new_maximum = Variable(old_maximum)
        for key in loop(0, key_count):
            scores = add_bias(first, first_key + key, self._scores.row(key).load(self.width))
            self._scores.row(key).store(scores)
            new_maximum.value = maximum(scores, new_maximum.value)
        decay = exp(old_maximum - new_maximum.value, NEGLIGIBLE)
        total = Variable((self._totals + first).load(self.width) * decay)
        for key in loop(0, key_count):
            weights = exp(self._scores.row(key).load(self.width) - new_maximum.value, NEGLIGIBLE)
            self._scores.row(key).store(weights)
            total.value += weights
        (self._maxima + first).store(new_maximum.value)
        (self._totals + first).store(total.value)

        def weigh_values(dimension: Index, height: int) -> None:
            columns = [self._values + dimension + i for i in range(height)]
            for i, part in enumerate(self._product(columns, self._values.stride, self._scores, key_count)):
                output = self._tile(self._outputs, first).row(dimension + i)
                output.store(fma(output.load(self.width), decay, part))

        spare = self._head_size % self._height
        for dimension in loop(0, self._head_size - spare, self._height):
            weigh_values(dimension, self._height)
        if spare:
            weigh_values(self._head_size - spare, spare)

    def finish(self, out: Pointer, count: Value) -> None:
        for query in loop(0, count):
            total, transposed, row = self._totals[query], self._column(self._outputs, query), out.row(query)
            factor = reciprocal_or_zero(total)
            for dimension in range(self._head_size):
                row[dimension] = transposed.row(dimension)[0] * factor

    def _product(self, scalars: list[Pointer], step: Index, vectors: Pointer, depth: Index) -> list[Value]:
        """For each of `scalars`, the sum over k of scalars[k * step] * vectors.row(k)."""
        sums = zero_sums(len(scalars), self._panels.lanes)
        whole = depth - depth % _UNROLL
        for start, stop, count in ((0, whole, _UNROLL), (whole, depth, 1)):
            for first in loop(start, stop, count):
                for k in (first + i for i in range(count)):
                    rank_one_update(sums, (row[k * step] for row in scalars), self._panels.across(vectors.row(k)))
        return [low.value.shuffle(range(self.width), high.value) for low, high in sums]

    def _tile(self, tiles: Pointer, first: Value) -> Pointer:
        return tiles + first * self._head_size

    def _column(self, tiles: Pointer, query: Value) -> Pointer:
        return self._tile(tiles, query - query % self.width) + query % self.width

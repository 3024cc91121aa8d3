"""Flash attention over whole sequences.

A lane is a query. Scores and outputs are held transposed, so both matmuls are the float register tile, the softmax
needs no horizontal step, and the bias of a key and a vector of queries is one load from the bias line.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pentode.backends.cpu.ir import (
    F32,
    I64,
    Index,
    Operand,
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
from pentode.backends.cpu.maths import fma, reciprocal_or_zero
from pentode.backends.cpu.panels import VECTORS, DensePanels
from pentode.backends.cpu.pointer import Pointer
from pentode.backends.cpu.softmax import NO_SCORE, logsumexp, weight
from pentode.backends.cpu.tiles import float_tile_height, rank_one_update, zero_sums
from pentode.backends.work import MIXERS, Attention
from pentode.core.sizes import ceil_div, round_up
from pentode.ir.plan import Attend

_QUERIES = 256  # in a chunk
_KEYS = 96  # in a block; a multiple of every tile's height
_UNROLL = 4
_ROWS_AHEAD = 8  # to prefetch, since the hardware does not follow rows so far apart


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
    column, state = head * head_size, _State(chunk.scratch.view(F32), head_size)
    scoring = _Scoring(first_query, None if bias is None else bias.row(head), key_mask and key_mask + key_row, causal)
    with when(query_count > 0):
        state.start(queries.row(query_row) + column, query_count)
        key_count = key_spans.row(sequence)[1]
        state.sweep(query_count, keys.row(key_row) + column, values.row(key_row) + column, key_count, scoring)
        state.finish(out.row(query_row) + column, query_count)


def attend_batch_task(work: Attention) -> Task:
    batch, heads, queries, head_size = work.queries.shape
    return attend_batch.task(
        batch * heads * ceil_div(queries, _QUERIES),
        scratch_bytes=4 * sum(_scratch_floats(head_size)),
        **batch_arguments(work),
        noise=work.noise,
        threshold=work.threshold,
        boost=work.boost,
    )


def batch_arguments(work: Attention) -> dict[str, Any]:
    """All but dropout's."""
    as_given = "queries", "keys", "values", "out", "logsumexp", "line", "key_mask", "scale", "causal"
    _, heads, queries, head_size = work.queries.shape
    return {name: getattr(work, name) for name in as_given} | {
        "strides": torch.tensor([x.stride()[1:3] for x in work[:4]], device="cpu"),
        "heads": heads,
        "query_count": queries,
        "key_count": work.keys.shape[2],
        "offset": work.query_offset,
        "head_size": head_size,
    }


def one_head(tensors: Sequence[Pointer], strides: Pointer, sequence: Value, head: Value) -> Iterator[Pointer]:
    """The rows of each tensor, for which `strides` has those between heads and between rows."""
    for i, x in enumerate(tensors):
        yield (x.row(sequence) + head * strides.row(i)[0]).view(x.dtype, strides.row(i)[1])


def line_at(line: Pointer, distance: Value, count: int) -> Pointer:
    """The biases of so many distances, from this one up. A line's stride is its length, and its ends are flat."""
    return line + minimum(maximum(as_value(line.stride) // 2 + distance, 0), line.stride - count)


@kernel
def attend_batch(
    chunk: Chunk,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    out: Pointer,
    logsumexp: Pointer,
    line: Pointer | None,
    key_mask: Pointer | None,
    noise: Pointer | None,
    strides: Pointer,
    heads: Value,
    query_count: Value,
    key_count: Value,
    offset: Value,
    threshold: Value,
    scale: Value,
    boost: Value,
    causal: bool,
    head_size: int,
) -> None:
    chunks_per_head = (query_count + _QUERIES - 1) // _QUERIES
    first, pair = chunk.index % chunks_per_head * _QUERIES, chunk.index // chunks_per_head
    sequence, head, count = pair // heads, pair % heads, minimum(query_count - first, _QUERIES)
    queries, keys, values, out = one_head((queries, keys, values, out), strides, sequence, head)
    noise = noise and noise + pair * (query_count + key_count)
    dropout = None if noise is None else _Dropout(noise + first, count, noise + query_count, threshold)
    state = _State(chunk.scratch.view(F32), head_size)
    state.start(queries.row(first), count, scale)
    scoring = _Scoring(first + offset, line and line.row(head), key_mask and key_mask.row(sequence), causal, dropout)
    state.sweep(count, keys, values, key_count, scoring)
    state.finish(out.row(first), count, boost)
    state.store_logsumexp(logsumexp + pair * query_count + first, count)


@dataclass(frozen=True)
class _Dropout:
    query_noise: Pointer
    queries: Value
    key_noise: Pointer
    threshold: Value

    def applied(self, query: Value, key: Value, weights: Value) -> Value:
        is_query = vector(range(weights.lanes or 1)) < self.queries - query
        mixed = ((self.query_noise + query).load(weights.lanes, is_query) ^ self.key_noise[key]) * MIXERS[0]
        return select((mixed ^ mixed.shift_signed(15)) * MIXERS[1] >= self.threshold, weights, 0.0)


@dataclass(frozen=True)
class _Scoring:
    position: Value  # of the chunk's first query
    line: Pointer | None
    key_mask: Pointer | None
    causal: bool
    dropout: _Dropout | None = None

    def biased(self, query: Value, key: Value, scores: Value) -> Value:
        distance, width = self.position + query - key, scores.lanes or 1
        if self.line is not None:
            scores += line_at(self.line, distance, width).load(width)
        if self.key_mask is not None:
            scores += self.key_mask[key]
        return select(vector(range(width)) < -distance, -math.inf, scores) if self.causal else scores


class _State:
    """The running softmax of a chunk's queries. Queries and outputs are [tile][head size][queries in a tile]."""

    def __init__(self, scratch: Pointer, head_size: int) -> None:
        self._panels, self._head_size = DensePanels(target().lanes, F32), head_size
        self._height = float_tile_height(target())
        self.width = VECTORS * target().lanes
        sizes = _scratch_floats(head_size)
        parts = [(scratch + sum(sizes[:i])).view(F32, self.width) for i in range(len(sizes))]
        self._queries, self._outputs, self._maxima, self._totals, keys, values, self._scores = parts
        self._keys, self._values = (part.view(F32, _key_stride(head_size)) for part in (keys, values))

    def start(self, queries: Pointer, count: Value, scale: Operand = 1.0) -> None:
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
                transposed.row(dimension)[0] = row[dimension] * scale

    def sweep(self, query_count: Value, keys: Pointer, values: Pointer, key_count: Value, scoring: _Scoring) -> None:
        end = minimum(key_count.to(I64), scoring.position + query_count) if scoring.causal else key_count
        for first_key in loop(0, end, _KEYS):
            count = minimum(end - first_key, _KEYS)
            self._load_keys(keys.row(first_key), values.row(first_key), count)
            if scoring.key_mask is not None:
                self._zero_hidden(scoring.key_mask + first_key, count)
            for first in loop(0, query_count, self.width):
                self._update(first, first_key, count, scoring)

    def _load_keys(self, keys: Pointer, values: Pointer, count: Value) -> None:
        """Gather a block as float32. In place its rows lie far apart, and crowd a few sets of the cache."""
        for key in loop(0, count):
            for rows in (keys, values):
                rows.row(key + _ROWS_AHEAD).prefetch(self._head_size * rows.dtype.itemsize)
            self._keys.row(key).store(keys.row(key).load(self._head_size))
            self._values.row(key).store(values.row(key).load(self._head_size))
        for key in loop(count, (count + self._height - 1) // self._height * self._height):
            self._keys.row(key).store(constant(0, F32, self._head_size))

    def _zero_hidden(self, key_mask: Pointer, count: Value) -> None:
        """A weight of 0 would not cancel a NaN."""
        for key in loop(0, count):
            with when(key_mask[key].equals(-math.inf)):
                for rows in (self._keys, self._values):
                    rows.row(key).store(constant(0, F32, self._head_size))

    def _update(self, first: Value, first_key: Value, key_count: Value, scoring: _Scoring) -> None:
        """Fold the block of keys into one tile of queries."""
        for key in loop(0, key_count, self._height):
            rows = [self._keys.row(key + i) for i in range(self._height)]
            products = self._matmul(rows, 1, self._tile(self._queries, first), self._head_size)
            for i, scores in enumerate(products):
                self._scores.row(key + i).store(scores)

        old_maximum = (self._maxima + first).load(self.width)
        new_maximum = Variable(old_maximum)
        for key in loop(0, key_count):
            scores = scoring.biased(first, first_key + key, self._scores.row(key).load(self.width))
            self._scores.row(key).store(scores)
            new_maximum.value = maximum(scores, new_maximum.value)
        decay = weight(old_maximum, new_maximum.value)
        total = Variable((self._totals + first).load(self.width) * decay)
        for key in loop(0, key_count):
            weights = weight(self._scores.row(key).load(self.width), new_maximum.value)
            total.value += weights
            kept = scoring.dropout.applied(first, first_key + key, weights) if scoring.dropout else weights
            self._scores.row(key).store(kept)
        (self._maxima + first).store(new_maximum.value)
        (self._totals + first).store(total.value)

        def weigh_values(dimension: Index, height: int) -> None:
            columns = [self._values + dimension + i for i in range(height)]
            for i, part in enumerate(self._matmul(columns, self._values.stride, self._scores, key_count)):
                output = self._tile(self._outputs, first).row(dimension + i)
                output.store(fma(output.load(self.width), decay, part))

        spare = self._head_size % self._height
        for dimension in loop(0, self._head_size - spare, self._height):
            weigh_values(dimension, self._height)
        if spare:
            weigh_values(self._head_size - spare, spare)

    def finish(self, out: Pointer, count: Value, boost: Operand = 1.0) -> None:
        for query in loop(0, count):
            total, transposed, row = self._totals[query], self._column(self._outputs, query), out.row(query)
            factor = reciprocal_or_zero(total) * boost
            for dimension in range(self._head_size):
                row[dimension] = transposed.row(dimension)[0] * factor

    def store_logsumexp(self, out: Pointer, count: Value) -> None:
        for query in loop(0, count):
            out[query] = logsumexp(self._maxima[query], self._totals[query])

    def _matmul(self, scalars: list[Pointer], step: Index, vectors: Pointer, k_size: Index) -> list[Value]:
        """For each of `scalars`, the sum over k of scalars[k * step] * vectors.row(k)."""
        sums = zero_sums(len(scalars), self._panels.lanes)
        whole = k_size - k_size % _UNROLL
        for start, stop, count in ((0, whole, _UNROLL), (whole, k_size, 1)):
            for first in loop(start, stop, count):
                for k in (first + i for i in range(count)):
                    rank_one_update(sums, (row[k * step] for row in scalars), self._panels.across(vectors.row(k)))
        return [low.value.shuffle(range(self.width), high.value) for low, high in sums]

    def _tile(self, tiles: Pointer, first: Value) -> Pointer:
        return tiles + first * self._head_size

    def _column(self, tiles: Pointer, query: Value) -> Pointer:
        return self._tile(tiles, query - query % self.width) + query % self.width

"""Flash attention over whole sequences.

A lane is a query. Scores and outputs are held transposed, so both matmuls are one register tile, the softmax
needs no horizontal step, and the bias of a key and a vector of queries is one load from the bias line.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pentode.backends.cpu.attention_operands import KEYS, BlockScales, Floats, Words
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
    transposed,
    vector,
    when,
)
from pentode.backends.cpu.isa import Isa
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.maths import fma, reciprocal_or_zero
from pentode.backends.cpu.panels import VECTORS
from pentode.backends.cpu.pointer import Pointer, local
from pentode.backends.cpu.softmax import NO_SCORE, logsumexp, weight
from pentode.backends.cpu.tiles import float_tile_height
from pentode.backends.work import MIXERS, Attention
from pentode.core.sizes import ceil_div, next_power_of_two
from pentode.ir.plan import Attend

_QUERIES = 256  # in a chunk
_UNROLL = 4
_ROWS_AHEAD = 8  # to prefetch


def attend_task(step: Attend, isa: Isa) -> Task:
    has_words = not (isa.is_arm or isa.is_portable)  # whose 16-bit matmuls are slower than their floats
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
        scale=float(step.scale),
        causal=step.causal,
        head_size=head_size,
        rounds=step.may_round and has_words,
    )


def _row_size(head_size: int) -> int:
    """With zeros after the head's values."""
    return max(next_power_of_two(head_size), 32)


def _key_stride(head_size: int) -> int:
    return _row_size(head_size) + 16  # an odd number of cache lines


def _scratch_floats(head_size: int) -> list[int]:
    """For queries and outputs; the queries' scales, maxima and totals; keys and values; and scores."""
    keys = KEYS * _key_stride(head_size)
    return [_QUERIES * _row_size(head_size)] * 2 + [_QUERIES] * 3 + [keys] * 2 + [(KEYS + 1) * 32]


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
    scale: Value,
    causal: bool,
    head_size: int,
    rounds: bool,
) -> None:
    first_query = chunk.index % chunks_per_head * _QUERIES
    head, sequence = chunk.index // chunks_per_head % heads, chunk.index // chunks_per_head // heads
    query_row, key_row = query_spans.row(sequence)[0] + first_query, key_spans.row(sequence)[0].to(I64)
    query_count = minimum(query_spans.row(sequence)[1] - first_query, _QUERIES)
    column, key_count = head * head_size, key_spans.row(sequence)[1]
    scoring = _Scoring(first_query, None if bias is None else bias.row(head), key_mask and key_mask + key_row, causal)

    def run(operands: Floats) -> None:
        state = _State(chunk.scratch.view(F32), head_size, operands)
        state.start(queries.row(query_row) + column, query_count, scale)
        state.sweep(query_count, keys.row(key_row) + column, values.row(key_row) + column, key_count, scoring)
        state.finish(out.row(query_row) + column, query_count)

    with when(query_count > 0):
        run(operands := (Words if rounds else Floats)(_row_size(head_size)))
        if isinstance(operands, Words):
            with when(operands.were_too_coarse):
                run(Floats(_row_size(head_size)))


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
    state = _State(chunk.scratch.view(F32), head_size, Floats(_row_size(head_size)))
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
    """The running softmax of a chunk's queries. Queries and outputs are [tile][row size][queries in a tile]."""

    def __init__(self, scratch: Pointer, head_size: int, operands: Floats) -> None:
        self._head_size, self._size, self._lanes = head_size, _row_size(head_size), target().lanes
        self._operands, self._height = operands, float_tile_height(target())
        self.width = VECTORS * self._lanes
        sizes = _scratch_floats(head_size)
        parts = [(scratch + sum(sizes[:i])).view(F32, self.width) for i in range(len(sizes))]
        self._queries, self._outputs, self._scales, self._maxima, self._totals, keys, values, self._scores = parts
        self._keys, self._values = (part.view(F32, _key_stride(head_size)) for part in (keys, values))
        self._rows = local(F32, self._lanes, self._size)  # on their way to or from a tile

    def start(self, queries: Pointer, count: Value, scale: Value) -> None:
        zeros = constant(0, F32, self._lanes)
        for first in loop(0, (count + self.width - 1) // self.width * self.width, self._lanes):
            (self._maxima + first).store(zeros + NO_SCORE)
            (self._totals + first).store(zeros)
            for line in loop(0, self._head_size):
                self._column(self._outputs, first).row(line).store(zeros)
            for lane in loop(0, self._lanes):  # the last query stands in for any past it
                query = self._fetched(queries.row(minimum(first + lane, count - 1)))
                words, self._scales[first + lane] = self._operands.query(query * scale)
                self._rows.row(lane).store(words.view(F32))
            for word in loop(0, ceil_div(self._head_size, self._operands.packing), self._lanes):
                self._transpose(self._rows + word, self._column(self._queries, first).row(word))

    def sweep(self, query_count: Value, keys: Pointer, values: Pointer, key_count: Value, scoring: _Scoring) -> None:
        end = minimum(key_count.to(I64), scoring.position + query_count) if scoring.causal else key_count
        for first_key in loop(0, end, KEYS):
            count = minimum(end - first_key, KEYS)
            self._load_keys(keys.row(first_key), values.row(first_key), count)
            if scoring.key_mask is not None:
                self._zero_hidden(scoring.key_mask + first_key, count)
            scales = self._operands.round_block(self._keys, self._values, count)
            for first in loop(0, query_count, self.width):
                self._update(first, first_key, count, scoring, scales)

    def finish(self, out: Pointer, count: Value, boost: Operand = 1.0) -> None:
        for first in loop(0, count, self._lanes):
            for dimension in loop(0, self._head_size, self._lanes):
                self._transpose(self._column(self._outputs, first).row(dimension), self._rows + dimension)
            for query in loop(first, minimum(first + self._lanes, count)):
                factor = reciprocal_or_zero(self._totals[query]) * boost
                out.row(query).store(self._rows.row(query - first).load(self._head_size) * factor)
                self._prefetch(out.row(query))

    def store_logsumexp(self, out: Pointer, count: Value) -> None:
        for query in loop(0, count):
            out[query] = logsumexp(self._maxima[query], self._totals[query])

    def _load_keys(self, keys: Pointer, values: Pointer, count: Value) -> None:
        """Gather a block as float32. In place its rows lie far apart, and crowd a few sets of the cache."""
        for key in loop(0, count):
            self._keys.row(key).store(self._fetched(keys.row(key)))
            self._values.row(key).store(self._fetched(values.row(key)))

    def _zero_hidden(self, key_mask: Pointer, count: Value) -> None:
        """A weight of 0 would not cancel a NaN."""
        for key in loop(0, count):
            with when(key_mask[key].equals(-math.inf)):
                for rows in (self._keys, self._values):
                    rows.row(key).store(constant(0, F32, self._size))

    def _update(self, first: Value, first_key: Value, count: Value, scoring: _Scoring, scales: BlockScales) -> None:
        """Fold the block of keys into one tile of queries. Its weights are relative to its own largest score."""
        largest = self._score(first, first_key, count, scoring, scales.scores)
        total = self._weigh(first, first_key, count, scoring, largest)
        old_maximum = (self._maxima + first).load(self.width)
        new_maximum = maximum(largest, old_maximum)
        decay, gain = weight(old_maximum, new_maximum), weight(largest, new_maximum)
        (self._maxima + first).store(new_maximum)
        (self._totals + first).store(fma((self._totals + first).load(self.width), decay, total * gain))

        def add_values(dimension: Index, height: int) -> None:
            columns = [self._values + dimension + i for i in range(height)]
            for i, part in enumerate(self._matmul(columns, self._values.stride, self._scores, count)):
                output = self._column(self._outputs, first).row(dimension + i)
                scaled = part if scales.outputs is None else part * scales.outputs[dimension + i]
                output.store(fma(output.load(self.width), decay, scaled * gain))

        spare = self._head_size % self._height
        for dimension in loop(0, self._head_size - spare, self._height):
            add_values(dimension, self._height)
        if spare:
            add_values(self._head_size - spare, spare)

    def _score(self, first: Value, first_key: Value, count: Value, scoring: _Scoring, key_scale: Operand) -> Value:
        """Returns each query's largest score. The last key stands in for any past it."""
        scale, largest = (
            (self._scales + first).load(self.width) * key_scale,
            Variable(constant(NO_SCORE, F32, self.width)),
        )
        for top in loop(0, count, self._height):
            keys = [minimum(top + i, count - 1) for i in range(self._height)]
            products = self._matmul(
                [*map(self._keys.row, keys)], 1, self._column(self._queries, first), self._head_size
            )
            for i, (key, product) in enumerate(zip(keys, products, strict=True)):
                scores = scoring.biased(first, first_key + key, product * scale)
                self._scores.row(top + i).store(scores)
                largest.value = maximum(scores, largest.value)
        return largest.value

    def _weigh(self, first: Value, first_key: Value, count: Value, scoring: _Scoring, largest: Value) -> Value:
        """Replace the scores with their weights, and return the total before dropout."""
        total, packing = Variable(constant(0, F32, self.width)), self._operands.packing
        self._scores.row(count).store(constant(-math.inf, F32, self.width))  # in case the last key has no partner
        for key in loop(0, count, packing):
            kept = []
            for i in range(packing):
                weights = weight(self._scores.row(key + i).load(self.width), largest)
                total.value += weights
                kept.append(
                    scoring.dropout.applied(first, first_key + key + i, weights) if scoring.dropout else weights
                )
            self._scores.row(key // packing).store(self._operands.weights(kept).view(F32))
        return total.value

    def _matmul(self, scalars: list[Pointer], step: Index, vectors: Pointer, depth: Index) -> list[Value]:
        """For each of `scalars`, the sum over k of scalars[k * step] * vectors.row(k), for `depth` values."""
        operands, lanes = self._operands, self._lanes
        sums = [[Variable(constant(0, operands.dtype, lanes)) for _ in range(VECTORS)] for _ in scalars]

        def add(k: Value) -> None:
            across = [(vectors.row(k) + i * lanes).view(operands.dtype).load(lanes) for i in range(VECTORS)]
            for row, row_sums in zip(scalars, sums, strict=True):
                scalar = row.view(operands.dtype)[k * step].spread(lanes)
                for total, factors in zip(row_sums, across, strict=True):
                    total.value = operands.add_products(total.value, scalar, factors)

        words = (depth + operands.packing - 1) // operands.packing
        whole = words - words % _UNROLL
        for start, stop, count in ((0, whole, _UNROLL), (whole, words, 1)):
            for first in loop(start, stop, count):
                for i in range(count):
                    add(first + i)
        return [Value.joined([total.value for total in row_sums]).to(F32) for row_sums in sums]

    def _fetched(self, row: Pointer) -> Value:
        self._prefetch(row)
        picks = (min(lane, self._head_size) for lane in range(self._size))
        return row.load(self._head_size).shuffle(picks, constant(0, F32, self._head_size))

    def _prefetch(self, row: Pointer) -> None:
        """The hardware does not follow rows so far apart. A thread's next chunk is often the next head."""
        nbytes = self._head_size * row.dtype.itemsize
        row.row(_ROWS_AHEAD).prefetch(nbytes)
        (row + self._head_size).prefetch(nbytes, level=2)

    def _transpose(self, source: Pointer, destination: Pointer) -> None:
        for i, column in enumerate(transposed([source.row(i).load(self._lanes) for i in range(self._lanes)])):
            destination.row(i).store(column)

    def _column(self, tiles: Pointer, query: Value) -> Pointer:
        return tiles + (query - query % self.width) * self._size + query % self.width

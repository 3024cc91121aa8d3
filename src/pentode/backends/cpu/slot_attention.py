"""Attention for one query a slot. It is bound by reading keys and values, so it fetches the next few throughout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from pentode.backends.cpu.attention import NEGLIGIBLE, NO_SCORE
from pentode.backends.cpu.ir import (
    F32,
    I64,
    Value,
    constant,
    loop,
    maximum,
    minimum,
    select,
    share,
    target,
    vector,
    when,
)
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.maths import exp, fma, reciprocal_or_zero
from pentode.backends.cpu.pointer import Pointer, local
from pentode.backends.plan import AttendSlots
from pentode.backends.slots import Field
from pentode.core.sizes import ceil_div

_KEYS = 8  # in a block
_MOST_HEADS = 16  # in a chunk
_CHUNKS_PER_THREAD = 4


def attend_slots_task(step: AttendSlots, threads: int) -> Task:
    slots = step.slots
    chunk_heads = min(ceil_div(step.heads, ceil_div(threads, slots.count)), _MOST_HEADS)
    chunk_slots = ceil_div(slots.count, _CHUNKS_PER_THREAD * threads)
    return attend_slots.task(
        ceil_div(slots.count, chunk_slots) * ceil_div(step.heads, chunk_heads),
        queries=step.queries,
        memory=step.memory,
        fresh=step.fresh,
        out=step.out,
        state=slots.state,
        lineage=slots.lineage,
        bias=step.bias,
        slots=slots.count,
        width=step.width,
        heads=step.heads,
        chunk_slots=chunk_slots,
        chunk_heads=chunk_heads,
        head_size=step.out.shape[1] // step.heads,
    )


@kernel
def attend_slots(
    chunk: Chunk,
    queries: Pointer,
    memory: Pointer,
    fresh: Pointer | None,
    out: Pointer,
    state: Pointer,
    lineage: Pointer,
    bias: Pointer | None,
    slots: Value,
    width: Value,
    heads: Value,
    chunk_slots: Value,
    chunk_heads: Value,
    head_size: int,
) -> None:
    chunks_across, values_offset = (heads + chunk_heads - 1) // chunk_heads, heads * head_size
    group, running = chunk.index % chunks_across, _Running(head_size)
    keys = _Keys(memory, state, None if fresh is None else lineage, width)

    def own_heads() -> Iterator[tuple[Value, Value, Value]]:
        """Each one's number, its place in the chunk and its first column."""
        return ((head, head - group * chunk_heads, head * head_size) for head in share(group, chunk_heads, heads))

    def fetching(rows: list[Pointer], column: Value, following: list[Pointer], wanted: Value) -> Iterator[Pointer]:
        for row, later in zip(rows, following, strict=True):
            (later + wanted).prefetch(head_size * memory.dtype.itemsize)
            yield row + column

    for slot in share(chunk.index // chunks_across, chunk_slots, slots):
        count = keys.count(slot)
        for _, own, column in own_heads():
            running.start(own)
            if fresh is not None:
                with when(count > 0):
                    for start in (column, values_offset + column):
                        (keys.row(slot, count - 1) + start).store((fresh.row(slot) + start).load(head_size))

        for first in loop(0, count, _KEYS):
            is_last, rows = first + _KEYS >= count, keys.block(slot, first)
            following = keys.block(minimum(slot + is_last, slots - 1), select(is_last, 0, first + _KEYS))
            hiding = select(vector(reversed(range(_KEYS))) < count - first, 0.0, -math.inf)
            for head, own, column in own_heads():
                # Whole rows are fetched from left to right, which the hardware follows: that is half as quick again.
                early = select(chunks_across > 1, column, 2 * column)
                late = early + select(chunks_across > 1, values_offset, head_size)
                scores = _dots(queries.row(slot) + column, fetching(rows, column, following, early), head_size) + hiding
                if bias is not None:
                    end = minimum(count - first + bias.stride // 2, bias.stride)  # the line's last values are all alike
                    scores += (bias.row(head) + (end - _KEYS)).load(_KEYS)
                running.add(own, scores, fetching(rows, values_offset + column, following, late))

        for _, own, column in own_heads():
            (out.row(slot) + column).store(running.result(own))


@dataclass(frozen=True)
class _Keys:
    """Where a slot's keys and values lie: in its source's span, or with a lineage in the cache."""

    memory: Pointer
    state: Pointer
    lineage: Pointer | None
    width: Value

    def count(self, slot: Value) -> Value:
        fields = self.state.row(slot)
        count = fields[Field.SOURCE_LENGTH] if self.lineage is None else fields[Field.POSITION] + 1
        return select(fields[Field.DONE] > 0, 0, count).to(I64)

    def row(self, slot: Value, key: Value) -> Pointer:
        if self.lineage is None:
            return self.memory.row(self.state.row(slot)[Field.SOURCE_START] + key)
        return self.memory.row(key * self.width + self.lineage.row(slot)[key])

    def block(self, slot: Value, first: Value) -> list[Pointer]:
        """Backwards, as in the bias line. The slot's last key stands in for any past it."""
        last = maximum(self.count(slot) - 1, 0)
        return [self.row(slot, minimum(first + key, last)) for key in reversed(range(_KEYS))]


class _Running:
    """The running softmax of each head in a chunk."""

    def __init__(self, head_size: int) -> None:
        self._size, self._outputs = head_size, local(F32, _MOST_HEADS, head_size)
        self._maxima, self._totals = local(F32, _MOST_HEADS), local(F32, _MOST_HEADS, _KEYS)

    def start(self, head: Value) -> None:
        self._maxima[head] = NO_SCORE
        self._totals.row(head).store(constant(0, F32, _KEYS))
        self._outputs.row(head).store(constant(0, F32, self._size))

    def add(self, head: Value, scores: Value, values: Iterator[Pointer]) -> None:
        largest = maximum(scores.fold(maximum), self._maxima[head])
        weights, decay = exp(scores - largest, NEGLIGIBLE), exp(self._maxima[head] - largest, NEGLIGIBLE)
        self._maxima[head] = largest
        self._totals.row(head).store(fma(self._totals.row(head).load(_KEYS), decay, weights))
        output = self._outputs.row(head).load(self._size) * decay
        for key, row in enumerate(values):
            output = fma(weights[key], row.load(self._size), output)
        self._outputs.row(head).store(output)

    def result(self, head: Value) -> Value:
        return self._outputs.row(head).load(self._size) * reciprocal_or_zero(self._totals.row(head).load(_KEYS).sum())


def _dots(query: Pointer, keys: Iterator[Pointer], size: int) -> Value:
    lanes, parts = math.gcd(size, target().lanes), []
    for key in keys:
        part = query.load(lanes) * key.load(lanes)
        for offset in range(lanes, size, lanes):
            part = fma((query + offset).load(lanes), (key + offset).load(lanes), part)
        parts.append(part)
    return Value.joined(parts).sums(lanes)

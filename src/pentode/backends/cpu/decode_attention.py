"""Attention for one query a slot. It is bound by reading keys and values, so it fetches the next few throughout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from pentode.backends.cpu.ir import I64, Value, loop, maximum, minimum, select, share, when
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.lone_query import BACKWARDS, KEYS, MOST_RUNNING, Running, among_first, dots
from pentode.backends.cpu.maths import fma
from pentode.backends.cpu.pointer import Pointer
from pentode.core.sizes import ceil_div
from pentode.ir.plan import DecodeAttention
from pentode.ir.slots import Field

_CHUNKS_PER_THREAD = 4


def decode_attention_task(step: DecodeAttention, threads: int) -> Task:
    slots = step.slots
    # One thread takes a head of every fork, in order. It then finds their keys stored, and in its own cache.
    chunk_slots = slots.count if step.has_forks else ceil_div(slots.count, _CHUNKS_PER_THREAD * threads)
    slot_chunks = ceil_div(slots.count, chunk_slots)
    chunk_heads = min(ceil_div(step.heads, ceil_div(threads, slot_chunks)), MOST_RUNNING)
    return decode_attention.task(
        slot_chunks * ceil_div(step.heads, chunk_heads),
        queries=step.queries,
        kv_cache=step.kv_cache,
        new_kv=step.new_kv,
        out=step.out,
        state=slots.state,
        cache_indirection=slots.cache_indirection,
        bias=step.bias,
        slots=slots.count,
        heads=step.heads,
        chunk_slots=chunk_slots,
        chunk_heads=chunk_heads,
        scale=float(step.scale),
        head_size=step.out.shape[1] // step.heads,
    )


@kernel
def decode_attention(
    chunk: Chunk,
    queries: Pointer,
    kv_cache: Pointer,
    new_kv: Pointer | None,
    out: Pointer,
    state: Pointer,
    cache_indirection: Pointer,
    bias: Pointer | None,
    slots: Value,
    heads: Value,
    chunk_slots: Value,
    chunk_heads: Value,
    scale: Value,
    head_size: int,
) -> None:
    chunks_across, values_offset = (heads + chunk_heads - 1) // chunk_heads, heads * head_size
    group, running = chunk.index % chunks_across, Running(head_size)
    keys = _Keys(kv_cache, state, None if new_kv is None else cache_indirection)

    def own_heads() -> Iterator[tuple[Value, Value, Value]]:
        """Each one's number, its place in the chunk and its first column."""
        return ((head, head - group * chunk_heads, head * head_size) for head in share(group, chunk_heads, heads))

    def fetching(rows: list[Pointer], column: Value, following: list[Pointer], wanted: Value) -> Iterator[Pointer]:
        for row, later in zip(rows, following, strict=True):
            (later + wanted).prefetch(head_size * kv_cache.dtype.itemsize)
            yield row + column

    for slot in share(chunk.index // chunks_across, chunk_slots, slots):
        count = keys.count(slot)
        for _, own, column in own_heads():
            running.start(own)
            if new_kv is not None:
                with when(count > 0):
                    for start in (column, values_offset + column):
                        (keys.row(slot, count - 1) + start).store((new_kv.row(slot) + start).load(head_size))

        for first in loop(0, count, KEYS):
            is_last, rows = first + KEYS >= count, keys.block(slot, first)
            following = keys.block(minimum(slot + is_last, slots - 1), select(is_last, 0, first + KEYS))
            hiding = select(among_first(count - first), 0.0, -math.inf)
            for head, own, column in own_heads():
                # Whole rows are fetched from left to right, which the hardware follows: that is half as quick again.
                early = select(chunks_across > 1, column, 2 * column)
                late = early + select(chunks_across > 1, values_offset, head_size)
                products = dots(queries.row(slot) + column, fetching(rows, column, following, early), head_size)
                scores = fma(products, scale, hiding)
                if bias is not None:
                    end = minimum(count - first + bias.stride // 2, bias.stride)  # the line's last values are all alike
                    scores += (bias.row(head) + (end - KEYS)).load(KEYS)
                running.add(own, scores, fetching(rows, values_offset + column, following, late))

        for _, own, column in own_heads():
            (out.row(slot) + column).store(running.result(own))


@dataclass(frozen=True)
class _Keys:
    """Where a slot's keys and values lie: in its source's span, or where its cache indirection says."""

    kv_cache: Pointer
    state: Pointer
    cache_indirection: Pointer | None

    def count(self, slot: Value) -> Value:
        fields = self.state.row(slot)
        count = fields[Field.SOURCE_LENGTH] if self.cache_indirection is None else fields[Field.POSITION] + 1
        return select(fields[Field.DONE] > 0, 0, count).to(I64)

    def row(self, slot: Value, key: Value) -> Pointer:
        if self.cache_indirection is None:
            return self.kv_cache.row(self.state.row(slot)[Field.SOURCE_START] + key)
        return self.kv_cache.row(self.cache_indirection.row(slot)[key])

    def block(self, slot: Value, first: Value) -> list[Pointer]:
        """The slot's last key stands in for any past it."""
        last = maximum(self.count(slot) - 1, 0)
        return [self.row(slot, minimum(first + key, last)) for key in BACKWARDS]

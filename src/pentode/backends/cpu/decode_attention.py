"""Attention for one query a slot. It is bound by reading keys and values, so it fetches the next few throughout."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pentode.backends.cpu.ir import F32, I64, Value, loop, maximum, minimum, select, share, when
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.lone_query import BACKWARDS, KEYS, MOST_RUNNING, Running, among_first, dots
from pentode.backends.cpu.maths import fma
from pentode.backends.cpu.pointer import Pointer, local
from pentode.core.sizes import ceil_div
from pentode.ir.plan import DecodeAttention
from pentode.ir.slots import Field

_CHUNKS_PER_THREAD = 4
_MOST_BEAMS = 8  # in a group, which reads its source's keys and values once


def decode_attention_task(step: DecodeAttention, threads: int) -> Task:
    slots = step.slots
    beams = max(n for n in range(1, _MOST_BEAMS + 1) if step.beams % n == 0) if step.new_kv is None else 1
    groups = slots.count // beams
    # One thread takes a head of every fork, in order. It then finds their keys stored, and in its own cache.
    chunk_groups = groups if step.has_forks else ceil_div(groups, _CHUNKS_PER_THREAD * threads)
    chunks_down = ceil_div(groups, chunk_groups)
    chunk_heads = min(ceil_div(step.heads, ceil_div(threads, chunks_down)), MOST_RUNNING // beams)
    return decode_attention.task(
        chunks_down * ceil_div(step.heads, chunk_heads),
        queries=step.queries,
        kv_cache=step.kv_cache,
        new_kv=step.new_kv,
        out=step.out,
        state=slots.state,
        cache_indirection=slots.cache_indirection,
        bias=step.bias,
        groups=groups,
        beams=beams,
        has_beams=beams > 1,
        heads=step.heads,
        chunk_groups=chunk_groups,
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
    groups: Value,
    beams: Value,
    heads: Value,
    chunk_groups: Value,
    chunk_heads: Value,
    scale: Value,
    has_beams: bool,
    head_size: int,
) -> None:
    chunks_across, values_offset = (heads + chunk_heads - 1) // chunk_heads, heads * head_size
    across, running = chunk.index % chunks_across, Running(head_size)
    keys = _Keys(kv_cache, state, None if new_kv is None else cache_indirection)

    def own_heads() -> Iterator[tuple[Value, Value]]:
        """Each one's number and its first column."""
        return ((head, head * head_size) for head in share(across, chunk_heads, heads))

    def own_slots(group: Value, head: Value) -> Iterator[tuple[Value, Value]]:
        """Each one's number, and the place in the chunk of its query."""
        for beam in loop(0, beams) if has_beams else [0]:
            yield group * beams + beam, (head - across * chunk_heads) * beams + beam

    def read(rows: list[Pointer], following: list[Pointer], column: Value) -> Iterable[Pointer]:
        in_place = _fetching(rows, following, column, head_size)
        return _staged(in_place, head_size) if has_beams else in_place

    for group in share(chunk.index // chunks_across, chunk_groups, groups):
        count = keys.count(leader := group * beams)
        for head, column in own_heads():
            for _, own in own_slots(group, head):
                running.start(own)
            if new_kv is not None:
                with when(count > 0):
                    for start in (column, values_offset + column):
                        (keys.row(leader, count - 1) + start).store((new_kv.row(leader) + start).load(head_size))

        for first in loop(0, count, KEYS):
            is_last, rows = first + KEYS >= count, keys.block(leader, first)
            following = keys.block(minimum(group + is_last, groups - 1) * beams, select(is_last, 0, first + KEYS))
            hiding = select(among_first(count - first), 0.0, -math.inf)
            # A query's weights and then its values are one long chain. Cut in two, the chains of several overlap.
            for head, column in own_heads():
                own_keys = read(rows, following, column)
                for slot, own in own_slots(group, head):
                    scores = fma(dots(queries.row(slot) + column, own_keys, head_size), scale, hiding)
                    if bias is not None:
                        end = minimum(count - first + bias.stride // 2, bias.stride)  # the line's ends are flat
                        scores += (bias.row(head) + (end - KEYS)).load(KEYS)
                    running.weigh(own, scores)
            for head, column in own_heads():
                own_values = read(rows, following, values_offset + column)
                for _, own in own_slots(group, head):
                    running.add(own, own_values)

        for head, column in own_heads():
            for slot, own in own_slots(group, head):
                (out.row(slot) + column).store(running.result(own))


def _fetching(rows: list[Pointer], following: list[Pointer], column: Value, size: int) -> Iterator[Pointer]:
    """A head's part of each row. The next block's rows are fetched from left to right, which the hardware follows."""
    for row, later in zip(rows, following, strict=True):
        (later + column).prefetch(size * row.dtype.itemsize)
        yield row + column


def _staged(rows: Iterable[Pointer], size: int) -> list[Pointer]:
    """As float32, for every beam. In place they would be widened again, and crowd a few sets of the cache."""
    block = local(F32, KEYS, size)
    for key, row in enumerate(rows):
        block.row(key).store(row.load(size))
    return [block.row(key) for key in range(KEYS)]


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

"""Attention for one query a slot. It is bound by reading keys and values, so a chunk reads whole runs of heads."""

import math

from pentode.backends.cpu.attention import NEGLIGIBLE, NO_SCORE
from pentode.backends.cpu.ir import (
    F32,
    I64,
    Value,
    Variable,
    as_value,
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

_KEYS = 64  # in a block
_MOST_HEADS = 16  # in a chunk
_KEYS_AHEAD = 2  # to prefetch


def attend_slots_task(step: AttendSlots, threads: int) -> Task:
    slots = step.slots
    chunk_heads = min(ceil_div(step.heads, ceil_div(threads, slots.count)), _MOST_HEADS)
    return attend_slots.task(
        slots.count * ceil_div(step.heads, chunk_heads),
        queries=step.queries,
        memory=step.memory,
        fresh=step.fresh,
        out=step.out,
        state=slots.state,
        lineage=slots.lineage,
        bias=step.bias,
        width=step.width,
        heads=step.heads,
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
    width: Value,
    heads: Value,
    chunk_heads: Value,
    head_size: int,
) -> None:
    chunks_per_slot = (heads + chunk_heads - 1) // chunk_heads
    slot, group = chunk.index // chunks_per_slot, chunk.index % chunks_per_slot
    fields, first_head, values_offset = state.row(slot), group * chunk_heads, heads * head_size
    position, is_done = fields[Field.POSITION].to(I64), fields[Field.DONE] > 0
    key_end = select(is_done, 0, fields[Field.SOURCE_LENGTH].to(I64) if fresh is None else position + 1)

    def memory_row(key: Value) -> Pointer:
        return memory.row(fields[Field.SOURCE_START] + key if fresh is None else key * width + lineage.row(slot)[key])

    scores, outputs = local(F32, _MOST_HEADS, _KEYS), local(F32, _MOST_HEADS, head_size)
    maxima, totals = local(F32, _MOST_HEADS), local(F32, _MOST_HEADS)
    for head in share(group, chunk_heads, heads):
        maxima[head - first_head], totals[head - first_head] = NO_SCORE, 0.0
        outputs.row(head - first_head).store(constant(0, F32, head_size))
        if fresh is not None:
            with when(~is_done):
                for column in (head * head_size, values_offset + head * head_size):
                    (memory_row(position) + column).store((fresh.row(slot) + column).load(head_size))

    for first_key in loop(0, key_end, _KEYS):
        count = minimum(key_end - first_key, _KEYS)
        for key in loop(0, count):
            row, later = memory_row(first_key + key), memory_row(minimum(first_key + key + _KEYS_AHEAD, key_end - 1))
            distance = position - first_key - key
            for head in share(group, chunk_heads, heads):
                column = head * head_size
                for wanted in (later + column, row + values_offset + column):
                    wanted.prefetch(head_size * memory.dtype.itemsize)
                score = _dot(queries.row(slot) + column, row + column, head_size)
                scores.row(head - first_head)[key] = score if bias is None else score + _bias_at(bias, head, distance)

        for head in share(group, chunk_heads, heads):
            own = head - first_head
            block = select(vector(range(_KEYS)) < count, scores.row(own).load(_KEYS), -math.inf)
            new_maximum = maximum(block.fold(maximum), maxima[own])
            weights, decay = exp(block - new_maximum, NEGLIGIBLE), exp(maxima[own] - new_maximum, NEGLIGIBLE)
            scores.row(own).store(weights)
            maxima[own], totals[own] = new_maximum, fma(totals[own], decay, weights.sum())
            output = Variable(outputs.row(own).load(head_size) * decay)
            for key in loop(0, count):
                values = (memory_row(first_key + key) + values_offset + head * head_size).load(head_size)
                output.value = fma(scores.row(own)[key], values, output.value)
            outputs.row(own).store(output.value)

    for head in share(group, chunk_heads, heads):
        total = totals[head - first_head]
        context = outputs.row(head - first_head).load(head_size) * reciprocal_or_zero(total)
        (out.row(slot) + head * head_size).store(context)


def _bias_at(bias: Pointer, head: Value, distance: Value) -> Value:
    reach = as_value(bias.stride) // 2
    return bias.row(head)[reach + minimum(distance, reach)]


def _dot(a: Pointer, b: Pointer, size: int) -> Value:
    lanes = math.gcd(size, 2 * target().lanes)
    total = a.load(lanes) * b.load(lanes)
    for offset in range(lanes, size, lanes):
        total = fma((a + offset).load(lanes), (b + offset).load(lanes), total)
    return total.sum()

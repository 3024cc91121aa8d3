"""Attention for one query a slot: a program for each slot and head."""

from typing import Any

import triton
import triton.language as tl

from pentode.backends.triton.common import INFINITY, await_previous, release_next, store_rounded
from pentode.backends.triton.fields import DONE, FIELDS, POSITION, SOURCE_LENGTH, SOURCE_START
from pentode.backends.triton.launch import Launch, rows_of
from pentode.backends.triton.softmax import NO_SCORE
from pentode.core.sizes import next_power_of_two
from pentode.ir.plan import DecodeAttention
from pentode.ir.slots import Slots

_MANY_PROGRAMS = 512  # from here on, each is one warp, which needs no barrier and wastes less on a short sequence


def operands_of(step: DecodeAttention) -> dict[str, Any]:
    """The first arguments of this kernel, and of CUDA's."""
    rows = rows_of(queries=step.queries, kv_cache=step.kv_cache, new_kv=step.new_kv, out=step.out, bias=step.bias)
    return rows | slot_arguments(step.slots)


def slot_arguments(slots: Slots) -> dict[str, Any]:
    return {"state": slots.state, "cache_indirection": slots.cache_indirection, "capacity": slots.capacity}


def decode_attention_launches(step: DecodeAttention) -> list[Launch]:
    """The one for this many slots comes first."""
    head_size, slots = step.out.shape[1] // step.heads, step.slots
    padded = next_power_of_two(head_size)
    arguments = dict(operands_of(step), SCALE=float(step.scale), HEAD_SIZE=head_size, PADDED=padded)

    def launch(values: int, warps: int) -> Launch:
        keys = {"KEYS": max(1, min(128, values // padded))}
        return Launch(decode_attention, (slots.count, step.heads), arguments | keys, warps)

    few, many = launch(8192 if step.new_kv is None else 4096, warps=4), launch(2048, warps=1)
    return [few, many] if slots.count * step.heads < _MANY_PROGRAMS else [many, few]


@triton.jit(do_not_specialize=["capacity"])
def decode_attention(
    queries: tl.tensor,
    queries_stride: tl.tensor,
    kv_cache: tl.tensor,
    kv_cache_stride: tl.tensor,
    new_kv: tl.tensor,
    new_kv_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    state: tl.tensor,
    cache_indirection: tl.tensor,
    capacity: tl.tensor,
    SCALE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release_next(OVERLAP)
    slot, head = tl.program_id(0), tl.program_id(1)
    lanes, to_values = tl.arange(0, PADDED)[None, :], tl.num_programs(1) * HEAD_SIZE
    columns, inside = head * HEAD_SIZE + lanes, lanes < HEAD_SIZE
    state += slot * FIELDS
    position, is_live = tl.load(state + POSITION), tl.load(state + DONE) == 0
    count = tl.where(is_live, tl.load(state + SOURCE_LENGTH) if new_kv is None else position, 0)
    place = tl.load(state + SOURCE_START) if new_kv is None else cache_indirection + slot * capacity
    if new_kv is not None:
        own_row = tl.load(place + position, mask=is_live, other=0)
    kv_cache += columns
    reach = bias_stride // 2

    # The first block is on its way while the query is still being computed.
    k, v = _load_block(kv_cache, kv_cache_stride, to_values, place, 0, count, inside, new_kv is not None, KEYS)
    await_previous(OVERLAP)
    q = tl.load(queries + slot * queries_stride + columns, mask=inside, other=0).to(tl.float32) * SCALE
    if new_kv is None:
        maximum, total, context = tl.full((), NO_SCORE, tl.float32), 0.0, tl.zeros((1, PADDED), tl.float32)
    else:
        written = lanes < tl.where(is_live, HEAD_SIZE, 0)
        own_key = tl.load(new_kv + slot * new_kv_stride + columns, mask=written, other=0)
        own_value = tl.load(new_kv + slot * new_kv_stride + to_values + columns, mask=written, other=0)
        row = kv_cache + own_row.to(tl.int64) * kv_cache_stride
        tl.store(row, own_key, mask=written)
        tl.store(row + to_values, own_value, mask=written)
        maximum, total, context = tl.sum(q * own_key.to(tl.float32)), 1.0, own_value.to(tl.float32)
        if bias is not None:
            maximum += tl.load(bias + head * bias_stride + reach)

    for first in range(0, count, KEYS):
        indices = first + tl.arange(0, KEYS)[:, None]
        scores = tl.sum(k.to(tl.float32) * q, 1, keep_dims=True)
        if bias is not None:
            distances = tl.minimum(tl.maximum(position - indices, 0), reach)
            scores += tl.load(bias + head * bias_stride + reach + distances)
        scores = tl.where(indices < count, scores, -INFINITY)
        new_maximum = tl.maximum(maximum, tl.max(scores))
        weights, decay = tl.exp(scores - new_maximum), tl.exp(maximum - new_maximum)
        maximum, total = new_maximum, total * decay + tl.sum(weights)
        context = context * decay + tl.sum(weights * v.to(tl.float32), 0, keep_dims=True)
        k, v = _load_block(
            kv_cache, kv_cache_stride, to_values, place, first + KEYS, count, inside, new_kv is not None, KEYS
        )

    store_rounded(out + slot * out_stride + columns, tl.where(is_live & (total != 0), context / total, 0.0), inside)


@triton.jit
def _load_block(
    kv_cache: tl.tensor,
    stride: tl.tensor,
    to_values: tl.tensor,
    place: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    inside: tl.tensor,
    IS_INDIRECT: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`place` is the slot's cache indirection, or else the first row of its span."""
    indices = first + tl.arange(0, KEYS)[:, None]
    rows = tl.load(place + indices, mask=indices < count, other=0) if IS_INDIRECT else place + indices
    keys, present = kv_cache + rows.to(tl.int64) * stride, (indices < count) & inside
    return tl.load(keys, mask=present, other=0), tl.load(keys + to_values, mask=present, other=0)

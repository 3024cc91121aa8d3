"""Floats to canonical blocks, exactly as each format's reference codec makes them."""

import triton
import triton.language as tl

from pentode.backends.triton.launch import Launch
from pentode.backends.work import Encoding
from pentode.core.sizes import ceil_div
from pentode.formats import Q4_0, Q8_0, Q8_1
from pentode.formats.q8_0 import JUST_UNDER_HALF

_BLOCKS = 32  # in a program
_JUST_UNDER_HALF = tl.constexpr(JUST_UNDER_HALF)


@triton.jit
def _round_q4(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    places, sizes = tl.arange(0, 32)[None, :], tl.abs(values)
    first = tl.min(tl.where(sizes == tl.max(sizes, 1, keep_dims=True), places, 31), 1, keep_dims=True)
    scales = tl.sum(tl.where(places == first, values, 0.0), 1, keep_dims=True) * -0.125
    codes = tl.minimum(tl.maximum(values * _reciprocal_or_zero(scales) + 8.5, 0.0), 15.0).to(tl.int32)
    return scales, tl.sum(codes.reshape(values.shape[0], 2, 16) << tl.arange(0, 2)[None, :, None] * 4, 1)


@triton.jit
def _round_q8(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scales = tl.div_rn(tl.max(tl.abs(values), 1, keep_dims=True), 127.0)
    scaled = values * _reciprocal_or_zero(scales)
    nudged = scaled + tl.where(scaled < 0, -_JUST_UNDER_HALF, _JUST_UNDER_HALF)
    return scales, tl.minimum(tl.maximum(nudged, -127.0), 127.0).to(tl.int32)


@triton.jit
def _reciprocal_or_zero(scales: tl.tensor) -> tl.tensor:
    return tl.where(scales == 0, 0.0, tl.div_rn(1.0, scales))


_ROUNDINGS = {Q4_0: _round_q4, Q8_0: _round_q8, Q8_1: _round_q8}  # values -> scales, and the bytes of the codes


def encode_launches(work: Encoding) -> list[Launch]:
    tensors = {"values": work.values, "out": work.out, "count": len(work.values)}
    arguments = dict(tensors, ROUND=_ROUNDINGS[work.format], HAS_SUM=work.format.has_sum, BLOCKS=_BLOCKS)
    return [Launch(encode, (ceil_div(len(work.values), _BLOCKS),), arguments, is_exact=True)]


@triton.jit(do_not_specialize=["count"])
def encode(
    values: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    ROUND: tl.constexpr,
    HAS_SUM: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    inside = blocks < count
    floats = tl.load(values + blocks * 32 + tl.arange(0, 32)[None, :], mask=inside).to(tl.float32)
    scales, codes = ROUND(floats)
    damage = tl.sum(tl.where(floats == floats, 0.0, floats), 1, keep_dims=True)  # a maximum passes over NaN
    scales = tl.where(damage == 0, scales, damage)
    HEADER: tl.constexpr = 4 if HAS_SUM else 2
    out += blocks * (HEADER + codes.shape[1])
    header = out.to(tl.pointer_type(tl.float16))
    tl.store(header, scales.to(tl.float16), mask=inside)
    if HAS_SUM:
        tl.store(header + 1, (scales * tl.sum(codes, 1, keep_dims=True)).to(tl.float16), mask=inside)
    tl.store(out + HEADER + tl.arange(0, codes.shape[1])[None, :], codes.to(tl.uint8), mask=inside)

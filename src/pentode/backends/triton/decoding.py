"""Canonical blocks to floats, by a kernel written from the format's decoder."""

from functools import cache
from typing import Any, assert_never

from pentode.backends.triton.formulas import define, function_source
from pentode.backends.triton.launch import Launch
from pentode.backends.work import Decoding
from pentode.core.sizes import ceil_div
from pentode.formats.decoder import STRIP, Bits, Decoder, Field, Number, Part

_VALUES = 1024  # in a program
_WARPS = 4

_KERNEL = """
@triton.jit(do_not_specialize=["blocks"])
def decode(data, out, blocks):
    first_block = tl.program_id(0).to(tl.int64) * {blocks}
    strips = tl.arange(0, {strips})[:, None]
    block, first = strips // {strips_in_block}, strips % {strips_in_block} * {strip}
    last = tl.minimum(blocks - first_block, {blocks}).to(tl.int32) - 1
    start = data + first_block * {block_bytes} + tl.minimum(block, last) * {block_bytes}
    index = first + tl.arange(0, {strip})[None, :]
    values = decoded({fields})
    tl.store(out + first_block * {values} + (block * {values} + index), values, mask=block <= last)
"""


def decode_launches(work: Decoding) -> list[Launch]:
    arguments = {"data": work.data, "out": work.out, "blocks": len(work.data)}
    return [Launch(_kernel(work.decoder), (ceil_div(work.out.numel(), _VALUES),), arguments, _WARPS, is_exact=True)]


@cache
def _kernel(decoder: Decoder) -> Any:
    kernel = _KERNEL.format(
        blocks=_VALUES // decoder.values,
        strips=_VALUES // STRIP,
        strips_in_block=decoder.values // STRIP,
        strip=STRIP,
        values=decoder.values,
        block_bytes=decoder.block_bytes,
        fields=", ".join(map(_read, decoder.fields)),
    )
    return define(function_source(decoder.formula, "decoded") + kernel, "decode")


def _read(field: Field) -> str:
    match field:
        case Number():
            return f"tl.load((start + {field.offset}).to(tl.pointer_type(tl.float16))).to(tl.float32)"
        case Part():
            return f"first // {field.shared_by}"
        case Bits():
            byte, shift = field.place(_Source("index" if field.shared_by < STRIP else "first"))
            return f"tl.load(start + {byte}).to(tl.int32) >> {shift} & {field.mask}"
    assert_never(field)


class _Source(str):
    """Arithmetic on it gives the source of that arithmetic."""

    def __add__(self, other: object) -> "_Source":
        return _Source(f"({self} + {other})")

    def __mul__(self, other: object) -> "_Source":
        return _Source(f"({self} * {other})")

    def __floordiv__(self, other: object) -> "_Source":
        return self if other == 1 else _Source(f"({self} // {other})")

    def __mod__(self, other: object) -> "_Source":
        return _Source("0" if other == 1 else f"({self} % {other})")

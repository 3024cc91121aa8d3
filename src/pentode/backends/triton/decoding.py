"""Canonical blocks to floats, by a kernel written from the format's description."""

from collections.abc import Callable
from functools import cache
from typing import Any

from pentode.backends.triton.formulas import define
from pentode.backends.triton.launch import Launch
from pentode.backends.work import Decoding
from pentode.core.sizes import ceil_div
from pentode.formats import BlockFormat
from pentode.formats.block import SMALLEST_GROUP
from pentode.formats.fields import Bits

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
    tl.store(out + first_block * {values} + (block * {values} + index), {decoded}, mask=block <= last)
"""


def decode_launches(work: Decoding) -> list[Launch]:
    arguments = {"data": work.data, "out": work.out, "blocks": len(work.data)}
    return [Launch(_kernel(work.format), (ceil_div(work.out.numel(), _VALUES),), arguments, _WARPS, is_exact=True)]


@cache
def _kernel(block_format: BlockFormat) -> Any:
    codes = block_format.codes.assemble(lambda bits: _read_bits(bits, _Source("index")))
    group = _Source("first") // block_format.group
    kernel = _KERNEL.format(
        blocks=_VALUES // block_format.values,
        strips=_VALUES // SMALLEST_GROUP,
        strips_in_block=block_format.values // SMALLEST_GROUP,
        strip=SMALLEST_GROUP,
        values=block_format.values,
        block_bytes=block_format.block_bytes,
        decoded=block_format.evaluate(codes, _read_float, lambda bits: _read_bits(bits, group)),
    )
    return define(kernel, "decode")


def _read_float(offset: int) -> "_Source":
    return _Source(f"tl.load((start + {offset}).to(tl.pointer_type(tl.float16))).to(tl.float32)")


def _read_bits(bits: Bits, index: "_Source") -> "_Source":
    byte, shift = bits.place(index)
    return _Source(f"(tl.load(start + {byte}).to(tl.int32) >> {shift} & {bits.mask})")


def _operator(symbol: str, identity: int) -> Callable[["_Source", object], "_Source"]:
    return lambda self, other: self if other == identity else _Source(f"({self} {symbol} {other})")


class _Source(str):
    """Arithmetic on it gives the source of that arithmetic."""

    __add__, __sub__, __xor__ = (_operator(symbol, 0) for symbol in "+-^")
    __mul__, __floordiv__ = _operator("*", 1), _operator("//", 1)

    def __mod__(self, other: object) -> "_Source":
        return _Source("0" if other == 1 else f"({self} % {other})")

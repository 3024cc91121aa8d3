"""Every block format that Pentode reads. The arithmetic is in GGML's order, so the values match to the bit."""

from typing import Annotated

from pentode.formats.decoder import Bits, Number, Part, decoder
from pentode.formula import Expr
from pentode.formula.functions import where

Scale = Annotated[Expr, Number(0)]
Minimum = Annotated[Expr, Number(2)]


def _signed(byte: Expr) -> Expr:
    return (byte ^ 128) - 128


@decoder(values=32, block_bytes=18)
def q4_0(scale: Scale, code: Annotated[Expr, Bits(2, width=4)]) -> Expr:
    return scale * (code - 8)


@decoder(values=32, block_bytes=20)
def q4_1(scale: Scale, minimum: Minimum, code: Annotated[Expr, Bits(4, width=4)]) -> Expr:
    return scale * code + minimum


@decoder(values=32, block_bytes=22)
def q5_0(scale: Scale, high: Annotated[Expr, Bits(2, width=1, run=1)], low: Annotated[Expr, Bits(6, width=4)]) -> Expr:
    return scale * (low + 16 * high - 16)


@decoder(values=32, block_bytes=24)
def q5_1(
    scale: Scale,
    minimum: Minimum,
    high: Annotated[Expr, Bits(4, width=1, run=1)],
    low: Annotated[Expr, Bits(8, width=4)],
) -> Expr:
    return scale * (low + 16 * high) + minimum


@decoder(values=32, block_bytes=34)
def q8_0(scale: Scale, code: Annotated[Expr, Bits(2)]) -> Expr:
    return scale * _signed(code)


@decoder(values=32, block_bytes=36)
def q8_1(scale: Scale, code: Annotated[Expr, Bits(4)]) -> Expr:
    return scale * _signed(code)


@decoder(values=256, block_bytes=110)
def q3_k(
    high: Annotated[Expr, Bits(0, width=1, run=32)],
    low: Annotated[Expr, Bits(32, width=2, run=32)],
    factor_low: Annotated[Expr, Bits(96, width=4, run=8, shared_by=16)],
    factor_high: Annotated[Expr, Bits(104, width=2, run=4, shared_by=16)],
    scale: Annotated[Expr, Number(108)],
) -> Expr:
    return scale * (factor_low + 16 * factor_high - 32) * (low + 4 * high - 4)


# Q4_K and Q5_K have a 6-bit factor and minimum for each 32 values, in the 12 bytes from offset 4. Those of part j are
# in bytes j - 4, j and j + 4 of the 12.
Eighth = Annotated[Expr, Part(shared_by=32)]
Before = Annotated[Expr, Bits(0, shared_by=32)]
Own = Annotated[Expr, Bits(4, shared_by=32)]
After = Annotated[Expr, Bits(8, shared_by=32)]


def _with_six_bits(code: Expr, scale: Expr, minimum: Expr, part: Expr, before: Expr, own: Expr, after: Expr) -> Expr:
    factor = where(part < 4, own & 63, after & 15 | before >> 6 << 4)
    return scale * factor * code - minimum * where(part < 4, after & 63, after >> 4 | own >> 6 << 4)


@decoder(values=256, block_bytes=144)
def q4_k(
    scale: Scale, minimum: Minimum, part: Eighth, before: Before, own: Own, after: After,
    code: Annotated[Expr, Bits(16, width=4, run=32)],
) -> Expr:  # fmt: skip
    return _with_six_bits(code, scale, minimum, part, before, own, after)


@decoder(values=256, block_bytes=176)
def q5_k(
    scale: Scale, minimum: Minimum, part: Eighth, before: Before, own: Own, after: After,
    high: Annotated[Expr, Bits(16, width=1, run=32)],
    low: Annotated[Expr, Bits(48, width=4, run=32)],
) -> Expr:  # fmt: skip
    return _with_six_bits(low + 16 * high, scale, minimum, part, before, own, after)


@decoder(values=256, block_bytes=210)
def q6_k(
    low: Annotated[Expr, Bits(0, width=4, run=64)],
    high: Annotated[Expr, Bits(128, width=2, run=32)],
    factor: Annotated[Expr, Bits(192, shared_by=16)],
    scale: Annotated[Expr, Number(208)],
) -> Expr:
    return scale * _signed(factor) * (low + 16 * high - 32)


GGML_DECODERS = {one.name: one for one in (q4_0, q4_1, q5_0, q5_1, q8_0, q8_1, q3_k, q4_k, q5_k, q6_k)}

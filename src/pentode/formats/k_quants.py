"""GGML's K-quants: 256 values share their floats, and each group has small factors for them."""

from dataclasses import replace

from pentode.formats.block import BlockFormat
from pentode.formats.fields import Bits, Coefficient, Integers, runs, signed_bytes

Q3_K = BlockFormat(
    name="q3_k",
    values=256,
    block_bytes=110,
    group=16,
    scale=Coefficient(108, Integers((runs(96, width=4, run=8), runs(104, width=2, run=4)), zero=32)),
    codes=Integers((runs(32, width=2, run=32), runs(0, width=1, run=32)), zero=4),
)


def _six_bits(offset: int, later_shift: int) -> Integers:
    """The first four fill the low bits of four bytes. The others have the top of those, and half of bytes 12 to 15."""
    low = Bits(4, lambda i: (i % 4 + i // 4 * (12 - offset) + offset, i // 4 * later_shift))
    return Integers((low, Bits(2, lambda i: (i % 4 + offset, i // 4 * 2 + 4))))


Q4_K = BlockFormat(
    name="q4_k",
    values=256,
    block_bytes=144,
    scale=Coefficient(0, _six_bits(4, later_shift=0)),
    minimum=Coefficient(2, _six_bits(8, later_shift=4), is_negated=True),
    codes=Integers((runs(16, width=4, run=32),)),
)
Q5_K = replace(
    Q4_K, name="q5_k", block_bytes=176, codes=Integers((runs(48, width=4, run=32), runs(16, width=1, run=32)))
)
Q6_K = BlockFormat(
    name="q6_k",
    values=256,
    block_bytes=210,
    group=16,
    scale=Coefficient(208, signed_bytes(192)),
    codes=Integers((runs(0, width=4, run=64), runs(128, width=2, run=32)), zero=32),
)

"""GGML's other formats of one block. Those that end in 1 have a minimum in place of a zero point."""

from pentode.formats.block import BlockFormat
from pentode.formats.fields import Coefficient, Integers, runs

Q4_1 = BlockFormat(
    name="q4_1",
    block_bytes=20,
    scale=Coefficient(0),
    minimum=Coefficient(2),
    codes=Integers((runs(4, width=4, run=16),)),
)
Q5_0 = BlockFormat(
    name="q5_0",
    block_bytes=22,
    scale=Coefficient(0),
    codes=Integers((runs(6, width=4, run=16), runs(2, width=1, run=1)), zero=16),
)
Q5_1 = BlockFormat(
    name="q5_1",
    block_bytes=24,
    scale=Coefficient(0),
    minimum=Coefficient(2),
    codes=Integers((runs(8, width=4, run=16), runs(4, width=1, run=1))),
)

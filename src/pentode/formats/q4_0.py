"""Q4_0: codes from -8 to 7, stored plus 8. Byte j holds values j (low half) and j + 16 (high half)."""

import torch
from torch import Tensor

from pentode.formats.fields import Coefficient, Integers, runs
from pentode.formats.writable import WritableFormat, divide, reciprocal_or_zero


def _round(blocks: Tensor) -> tuple[Tensor, Tensor]:
    # The first value of the largest magnitude takes code -8. Adding zero turns -0 into +0.
    extremes = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) + 0.0
    scales = divide(extremes, -8)
    return scales, (blocks * reciprocal_or_zero(scales) + 8.5).clamp(0, 15).to(torch.int8) - 8


def _pack(codes: Tensor) -> Tensor:
    low, high = (codes + 8).view(torch.uint8).chunk(2, -1)
    return low | high << 4


Q4_0 = WritableFormat(
    name="q4_0",
    block_bytes=18,
    scale=Coefficient(0),
    codes=Integers((runs(2, width=4, run=16),), zero=8),
    round=_round,
    pack=_pack,
)

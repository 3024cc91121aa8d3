"""Q8_0, and the formats that share its codes: one signed byte a value."""

from dataclasses import replace

import torch
from torch import Tensor

from pentode.formats.fields import Coefficient, signed_bytes
from pentode.formats.writable import WritableFormat, divide, reciprocal_or_zero

# Adding this and truncating rounds halves away from zero. Adding 0.5 would also round 0.49999997 up.
JUST_UNDER_HALF = 0.5 - 2**-25


def _round(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales = divide(blocks.abs().amax(-1, keepdim=True), 127)
    scaled = blocks * reciprocal_or_zero(scales)
    return scales, (scaled + JUST_UNDER_HALF * scaled.sign()).clamp(-127, 127).to(torch.int8)


Q8_0 = WritableFormat(
    name="q8_0",
    block_bytes=34,
    scale=Coefficient(0),
    codes=signed_bytes(2),
    round=_round,
    pack=lambda codes: codes.view(torch.uint8),
)
Q8_1 = replace(Q8_0, name="q8_1", block_bytes=36, codes=signed_bytes(4), has_sum=True)  # GGML's activations
# Grouped int8: each block repeats its group's scale.
INT8 = replace(Q8_0, name="int8", block_bytes=36, codes=signed_bytes(4), scale_dtype=torch.float32)

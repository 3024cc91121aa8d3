"""8-bit floats as blocks, each of which repeats its matrix's scale. So matrices with different scales can be joined."""

import torch
from torch import Tensor

from pentode.core.facts import dtype_name
from pentode.formats.block import BLOCK, BlockFormat
from pentode.formats.fields import Coefficient, Integers, runs

FLOAT8_FORMATS = {
    dtype: BlockFormat(
        name=dtype_name(dtype),
        block_bytes=36,
        scale=Coefficient(0),
        codes=Integers((runs(4, width=8, run=16),)),
        scale_dtype=torch.float32,
        code_dtype=dtype,
    )
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
}


def float8_blocks(matrix: Tensor, scale: float) -> Tensor:
    codes = matrix.view(torch.uint8).contiguous().unflatten(1, (-1, BLOCK))
    scales = torch.full((*codes.shape[:2], 1), scale, dtype=torch.float32, device=codes.device)
    return torch.cat([scales.view(torch.uint8), codes], -1).flatten(1)

"""The GPU's layout of a matrix, and its decoders.

A dense matrix is row-major. A packed one is two row-major planes in one buffer: the codes, in the order of their
values, and then the scales. Codes are signed bytes; 4-bit codes are stored plus 8, the first in the low half.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pentode.backends.base import columns_of
from pentode.backends.plan import Matrix
from pentode.formats import BLOCK, INT8, Q4_0, Q8_0, BlockFormat, Format
from pentode.formats.block import as_pairs


@triton.jit
def _q4_codes(packed: tl.tensor) -> tl.tensor:
    return tl.interleave(_to_float(packed & 15, 8), _to_float(packed >> 4, 8))


@triton.jit
def _q8_codes(packed: tl.tensor) -> tl.tensor:
    return _to_float(packed ^ 128, 128)


@triton.jit
def _to_float(x: tl.tensor, ZERO_POINT: tl.constexpr) -> tl.tensor:
    # Written into the mantissa of 2^23: the conversion instruction runs at a fraction of this rate.
    return (x.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + ZERO_POINT)


@dataclass(frozen=True)
class Codec:
    pack: Callable[[Tensor], Tensor]  # int8 codes -> the plane's bytes
    unpack: Callable[[Tensor], Tensor]
    decode: Any  # on the device: the plane's bytes -> float32 codes


CODECS = {
    Q4_0: Codec(
        pack=lambda codes: (codes[..., ::2] + 8).view(torch.uint8) | (codes[..., 1::2] + 8).view(torch.uint8) << 4,
        unpack=lambda packed: torch.stack([packed & 15, packed >> 4], -1).flatten(-2).view(torch.int8) - 8,
        decode=_q4_codes,
    ),
    **dict.fromkeys([Q8_0, INT8], Codec(pack=Q8_0.pack, unpack=Q8_0.unpack, decode=_q8_codes)),
}


def lay_out(canonical: Tensor, stored_as: Format) -> Matrix:
    data = canonical.contiguous()
    if isinstance(stored_as, BlockFormat):
        scales, packed = stored_as.split(data)
        codes = CODECS[stored_as].pack(stored_as.unpack(packed))
        data = torch.cat([codes.flatten().view(torch.int16), as_pairs(scales).flatten()]).view(torch.uint8)
    return Matrix(len(canonical), columns_of(canonical, stored_as), stored_as, data)


def canonical(matrix: Matrix) -> Tensor:
    if not isinstance(matrix.format, BlockFormat):
        return matrix.data
    codes, scales = planes(matrix, matrix.format)
    return matrix.format.join(scales, matrix.format.pack(CODECS[matrix.format].unpack(codes)))


def planes(matrix: Matrix, block_format: BlockFormat) -> tuple[Tensor, Tensor]:
    """The codes [rows, blocks, code bytes] and the scales [rows, blocks, 1]."""
    blocks = matrix.columns // BLOCK
    boundary = matrix.rows * blocks * block_format.code_bytes
    codes = matrix.data[:boundary].view(matrix.rows, blocks, block_format.code_bytes)
    return codes, matrix.data[boundary:].view(block_format.scale_dtype).view(matrix.rows, blocks, 1)


def weight_arguments(matrix: Matrix) -> dict[str, Any]:
    """What a kernel passes on to `load_weights`."""
    if not isinstance(matrix.format, BlockFormat):
        return {"weights": matrix.data, "scales": None, "depth": matrix.columns, "BITS": 0, "DECODE": None}
    codes, scales = planes(matrix, matrix.format)
    decode = CODECS[matrix.format].decode
    return {"weights": codes, "scales": scales, "depth": matrix.columns, "BITS": matrix.format.bits, "DECODE": decode}


@triton.jit
def load_weights(
    weights: tl.tensor,
    scales: tl.tensor,
    depth: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    DECODE: tl.constexpr,
) -> tl.tensor:
    """A tile [rows, WIDTH] from column `first`, zero past the last column. Packed weights come as float32."""
    rows = rows.to(tl.int64)[:, None]
    if DECODE is None:
        columns = first + tl.arange(0, WIDTH)[None, :]
        tile = tl.load(weights + rows * depth + columns, mask=columns < depth, other=0)
    else:
        blocks, first_block = depth // 32, first // 32
        row_bytes = blocks * (4 * BITS)
        offsets = first_block * (4 * BITS) + tl.arange(0, WIDTH * BITS // 8)[None, :]
        codes = DECODE(tl.load(weights + rows * row_bytes + offsets, mask=offsets < row_bytes, other=0))
        indices = first_block + tl.arange(0, WIDTH // 32)[None, :]
        factors = tl.load(scales + rows * blocks + indices, mask=indices < blocks, other=0).to(tl.float32)
        tile = (codes.reshape(rows.shape[0], WIDTH // 32, 32) * factors[:, :, None]).reshape(rows.shape[0], WIDTH)
    return tile

"""Tiles of a matrix in any format, for the matmuls and the row lookup."""

from typing import Any

import torch
import triton
import triton.language as tl

from pentode.backends.triton.planes import Planes
from pentode.formats import BlockFormat
from pentode.ir.plan import Matrix

_E5M2 = tl.constexpr(torch.float8_e5m2)


def weight_arguments(matrix: Matrix) -> dict[str, Any]:
    """What a kernel passes on to `load_weights`."""
    planes = Planes(matrix.format) if isinstance(matrix.format, BlockFormat) else None
    return {"weights": matrix.data, "n": matrix.rows, "k": matrix.columns, "PLANES": planes}


@triton.jit
def load_weights(
    weights: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    PLANES: tl.constexpr,
) -> tl.tensor:
    """A tile [rows, WIDTH] from column `first`, zero past the last column. Packed weights come as float32."""
    rows = rows.to(tl.int64)[:, None]
    if PLANES is None:
        columns = first + tl.arange(0, WIDTH)[None, :]
        tile = tl.load(weights + rows * k + columns, mask=columns < k, other=0)
    else:
        FORMAT: tl.constexpr = PLANES.format
        blocks, first_block = k // 32, first // 32
        all_blocks = blocks.to(tl.int64) * n
        codes = _fields(weights, blocks, rows, first_block, WIDTH, PLANES.low_bits)
        if PLANES.high_bits > 0:
            highs = weights + all_blocks * 4 * PLANES.low_bits
            codes |= _high_fields(highs, blocks, rows, first_block, WIDTH, PLANES.high_bits) << PLANES.low_bits
        tile = _levels(codes, FORMAT).reshape(rows.shape[0], WIDTH // FORMAT.group, FORMAT.group)

        factors = weights + all_blocks * 4 * FORMAT.bits
        floats = factors + all_blocks * FORMAT.factor_count
        groups = first_block * FORMAT.groups + tl.arange(0, WIDTH // FORMAT.group)[None, :]
        tile *= _coefficients(floats, factors, blocks, rows, groups, FORMAT, 0)[:, :, None]
        if FORMAT.minimum is not None:
            tile += _coefficients(floats, factors, blocks, rows, groups, FORMAT, 1)[:, :, None]
        tile = tile.reshape(rows.shape[0], WIDTH)
    return tile


@triton.jit
def _fields(
    plane: tl.tensor, blocks: tl.tensor, rows: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """In the order in which they lie."""
    row_bytes = blocks * (4 * BITS)
    offsets = first * (4 * BITS) + tl.arange(0, WIDTH * BITS // 8)[None, :]
    fields = tl.load(plane + rows * row_bytes + offsets, mask=offsets < row_bytes, other=0)
    for halving in tl.static_range(1, 4):
        if 8 >> halving >= BITS:
            fields = tl.interleave(fields & (1 << (8 >> halving)) - 1, fields >> (8 >> halving))
    return fields


@triton.jit
def _high_fields(
    plane: tl.tensor, blocks: tl.tensor, rows: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    eights, places = 4 * first + tl.arange(0, WIDTH // 8)[None, :], tl.arange(0, 8)[None, None, :]
    words = plane.to(tl.pointer_type(tl.int32)) + rows * blocks * BITS + eights * BITS // 4
    shifted = tl.load(words, mask=eights < 4 * blocks, other=0) >> eights * 2 * BITS % 8
    fields = shifted[:, :, None] >> places // 2 * 8 + places % 2 * BITS & (1 << BITS) - 1
    return fields.to(tl.uint8).reshape(rows.shape[0], WIDTH)


@triton.jit
def _levels(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.code_dtype is None:
        # Written into the mantissa of 2^23: the conversion instruction runs at a fraction of this rate.
        biased = codes.to(tl.int32) ^ (0x4B000000 + FORMAT.codes.flip)
        levels = biased.to(tl.float32, bitcast=True) - (2.0**23 + FORMAT.codes.zero)
    elif FORMAT.code_dtype == _E5M2:
        levels = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        # In a float16's bits, E4M3's exponent falls short by 8, and its NaN is lost.
        wide = codes.to(tl.uint16)
        bits = tl.where(wide & 127 == 127, 0x7E00, wide + (wide & 128) << 7).to(tl.uint16)
        levels = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    return levels


@triton.jit
def _coefficients(
    floats: tl.tensor,
    factors: tl.tensor,
    blocks: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    FORMAT: tl.constexpr,
    NUMBER: tl.constexpr,
) -> tl.tensor:
    """The scales of these groups, or with NUMBER 1 their minima."""
    COEFFICIENT: tl.constexpr = FORMAT.minimum if NUMBER == 1 else FORMAT.scale
    SIZE: tl.constexpr = FORMAT.scale_dtype.itemsize
    inside, block = groups < blocks * FORMAT.groups, groups // FORMAT.groups
    superblock = rows * (blocks // FORMAT.blocks) + block // FORMAT.blocks
    floats = floats.to(tl.pointer_type(tl.float16 if SIZE == 2 else tl.float32))
    values = tl.load(floats + superblock * (FORMAT.float_bytes // SIZE) + NUMBER, mask=inside, other=0).to(tl.float32)
    if COEFFICIENT.factors is not None:
        place = (rows * blocks + block) * FORMAT.factor_count + NUMBER * FORMAT.groups + groups % FORMAT.groups
        values *= tl.load(factors + place, mask=inside, other=0).to(tl.float32) - COEFFICIENT.factors.zero
    return -values if COEFFICIENT.is_negated else values

"""The CPU's layout of a matrix.

A panel is two vectors' worth of rows, interleaved so that a lane is a row: matmuls then need no horizontal sums.
Along a panel come blocks of 32 columns, with zeros past the matrix's edges:

    dense     values [32][rows]
    packed    codes [bits][rows] of 4 bytes, then any factors [rows] of 1. A superblock starts with its floats [rows].
    staged    codes [8][rows] of 4 bytes, then each group's scales and any minima [rows] as float32

Codes are unsigned. They come in quads: those of values 4q to 4q + 3, a byte each.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import starmap
from operator import or_
from typing import NamedTuple

import torch

from pentode.backends.cpu.ir import F16, F32, I8, I16, I32, Index, Value, select, vector
from pentode.backends.cpu.maths import fma
from pentode.backends.cpu.pointer import Pointer, widen
from pentode.core.sizes import ceil_div
from pentode.formats import BLOCK, BlockFormat, Format
from pentode.formats.fields import Bits, Coefficient

VECTORS = 2  # across a panel
QUADS = BLOCK // 4


class Block(NamedTuple):
    start: Pointer
    floats: Pointer  # those of its superblock


@dataclass(frozen=True)
class Panels(ABC):
    lanes: int

    @property
    def rows(self) -> int:
        return VECTORS * self.lanes

    @property
    @abstractmethod
    def block_bytes(self) -> int:
        """With its share of its superblock's."""

    def panel_bytes(self, columns: int) -> int:
        return ceil_div(columns, BLOCK) * self.block_bytes

    def block(self, panel: Pointer, index: Value) -> Block:
        start = panel + index * self.block_bytes
        return Block(start, start)

    @abstractmethod
    def values(self, block: Block) -> Iterator[tuple[int, list[Value]]]:
        """Each column's place in the block and its exact float32 vectors."""

    def across(self, start: Pointer) -> list[Value]:
        return [(start + vector * self.lanes).load(self.lanes) for vector in range(VECTORS)]

    def store_across(self, start: Pointer, vectors: list[Value]) -> None:
        for index, values in enumerate(vectors):
            (start + index * self.lanes).store(values)


@dataclass(frozen=True)
class DensePanels(Panels):
    dtype: torch.dtype

    @property
    def block_bytes(self) -> int:
        return self.rows * BLOCK * self.dtype.itemsize

    def values(self, block: Block) -> Iterator[tuple[int, list[Value]]]:
        return ((column, self.across(self._columns(block).row(column))) for column in range(BLOCK))

    def row_values(self, block: Block, row: Value) -> Value:
        return (self._columns(block) + row).load(BLOCK, gap=self.rows)

    def fill(self, block: Block, source: Panels, source_block: Block) -> None:
        for column, weights in source.values(source_block):
            self.store_across(self._columns(block).row(column), weights)

    def _columns(self, block: Block) -> Pointer:
        return block.start.view(self.dtype, self.rows)


@dataclass(frozen=True)
class CodedPanels(Panels):
    """A value is `scale * (code - zero) + minimum`."""

    format: BlockFormat

    @abstractmethod
    def quad(self, block: Block, quad: int) -> list[Value]: ...

    @abstractmethod
    def coefficients(self, block: Block, group: int, coefficient: Coefficient) -> list[Value]: ...

    @property
    def zero(self) -> int:
        return self.format.codes.zero

    def quads_of(self, group: int) -> range:
        count = self.format.group // 4
        return range(group * count, (group + 1) * count)

    def scales(self, block: Block, group: int) -> list[Value]:
        return self.coefficients(block, group, self.format.scale)

    def minima(self, block: Block, group: int) -> list[Value] | None:
        return self.coefficients(block, group, self.format.minimum) if self.format.minimum else None

    def float_codes(self, block: Block, group: int) -> Iterator[tuple[int, list[Value]]]:
        for quad in self.quads_of(group):
            vectors = self.quad(block, quad)
            for byte in range(4):
                yield 4 * quad + byte, [self._as_float(codes >> 8 * byte & 255) for codes in vectors]

    def values(self, block: Block) -> Iterator[tuple[int, list[Value]]]:
        for group in range(self.format.groups):
            scales = self.scales(block, group)
            offsets = self.minima(block, group) or [scale * -self.zero for scale in scales]
            for column, codes in self.float_codes(block, group):
                yield column, list(map(fma, codes, scales, offsets))

    def _as_float(self, codes: Value) -> Value:
        """Both 8-bit floats fit in a float16's bits. E4M3's exponent then falls short by 8, and its NaN is lost."""
        if self.format.code_dtype is None:
            return codes.to(F32)
        if self.format.code_dtype == torch.float8_e5m2:
            return widen((codes << 8).to(I16), F16)
        finite = widen((codes + (codes & 128) << 7).to(I16), F16) * 256.0
        return select((codes & 127).equals(127), math.nan, finite)

    def _words(self, block: Block) -> Pointer:
        return block.start.view(I32, self.rows)


class PackedPanels(CodedPanels):
    """A piece of the codes that is w bits wide takes w words: quad q is in word q % w, from bit q // w * w."""

    @property
    def block_bytes(self) -> int:
        return self.rows * self.superblock_row_bytes // self.format.blocks

    @property
    def block_row_bytes(self) -> int:
        return 4 * self.format.bits + self.format.factor_count

    @property
    def superblock_row_bytes(self) -> int:
        return self.format.float_bytes + self.format.blocks * self.block_row_bytes

    def block(self, panel: Pointer, index: Value) -> Block:
        superblock, place = index // self.format.blocks, index % self.format.blocks
        floats = panel + superblock * (self.rows * self.superblock_row_bytes)
        return Block(floats + (place * self.block_row_bytes + self.format.float_bytes) * self.rows, floats)

    def float_place(self, coefficient: Coefficient) -> int:
        """In a row's share of a superblock."""
        return self.format.coefficients.index(coefficient) * self.format.scale_dtype.itemsize

    def factor_place(self, coefficient: Coefficient, group: int) -> int:
        """In a row's share of a block."""
        return 4 * self.format.bits + self.format.coefficients.index(coefficient) * self.format.groups + group

    def quad(self, block: Block, quad: int) -> list[Value]:
        pieces = [
            [
                shifted(words, first - quad // piece.width * piece.width) & 0x01010101 * piece.mask << first
                for words in self.across(self._words(block).row(first + quad % piece.width))
            ]
            for first, piece in self.format.codes.by_first_bit()
        ]
        return [reduce(or_, parts) for parts in zip(*pieces, strict=True)]

    def coefficients(self, block: Block, group: int, coefficient: Coefficient) -> list[Value]:
        return [self._coefficient(block, group, coefficient, i * self.lanes, self.lanes) for i in range(VECTORS)]

    def row_values(self, block: Block, row: Value) -> Value:
        def piece_of_quads(first: int, piece: Bits) -> Value:
            width = piece.width
            words = Value.joined([(self._words(block).row(first + i) + row).load(1) for i in range(width)])
            shifts = vector(quad // width * width for quad in range(QUADS))
            return (words.shuffle(q % width for q in range(QUADS)) >> shifts & 0x01010101 * piece.mask) << first

        def spread(coefficient: Coefficient) -> Value:
            groups = [self._coefficient(block, group, coefficient, row, 1) for group in range(self.format.groups)]
            return Value.joined(groups).shuffle(column // self.format.group for column in range(BLOCK))

        quads = reduce(or_, starmap(piece_of_quads, self.format.codes.by_first_bit()))
        scaled = (self._as_float(quads.view(I8).to(I32) & 255) - self.zero) * spread(self.format.scale)
        return scaled + spread(self.format.minimum) if self.format.minimum else scaled

    def _coefficient(self, block: Block, group: int, coefficient: Coefficient, row: Index, lanes: int) -> Value:
        floats = (block.floats + self.rows * self.float_place(coefficient)).view(self.format.scale_dtype)
        values = (floats + row).load(lanes)
        if coefficient.factors:
            factors = (block.start + self.rows * self.factor_place(coefficient, group) + row).load(lanes)
            values *= (factors.to(I32) & 255) - coefficient.factors.zero
        return -values if coefficient.is_negated else values


class StagedPanels(CodedPanels):
    """Decoded as far as an integer matmul can use it, for many rows to share."""

    @property
    def block_bytes(self) -> int:
        return 4 * self.rows * (QUADS + self.format.groups * len(self.format.coefficients))

    def quad(self, block: Block, quad: int) -> list[Value]:
        return self.across(self._words(block).row(quad))

    def coefficients(self, block: Block, group: int, coefficient: Coefficient) -> list[Value]:
        return self.across(self._floats(block, group, coefficient))

    def fill(self, block: Block, source: Panels, source_block: Block) -> None:
        assert isinstance(source, CodedPanels)
        for quad in range(QUADS):
            self.store_across(self._words(block).row(quad), source.quad(source_block, quad))
        for coefficient in self.format.coefficients:
            for group in range(self.format.groups):
                decoded = source.coefficients(source_block, group, coefficient)
                self.store_across(self._floats(block, group, coefficient), decoded)

    def _floats(self, block: Block, group: int, coefficient: Coefficient) -> Pointer:
        place = self.format.coefficients.index(coefficient) * self.format.groups + group
        return block.start.view(F32, self.rows).row(QUADS + place)


StoredPanels = DensePanels | PackedPanels


def panels_of(stored_as: Format, lanes: int) -> StoredPanels:
    return PackedPanels(lanes, stored_as) if isinstance(stored_as, BlockFormat) else DensePanels(lanes, stored_as)


def shifted(bits: Value, left: int) -> Value:
    return bits << left if left > 0 else bits >> -left

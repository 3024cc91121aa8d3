"""Register tiles: a few rows of activations times one block of a panel.

Activations are rewritten once, as a record for each block of 32, in the form that a tile's multiplier wants.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from pentode.backends.cpu.codecs import largest_magnitude
from pentode.backends.cpu.ir import (
    F32,
    I8,
    I16,
    I32,
    Value,
    Variable,
    call,
    constant,
    llvm_type,
    maximum,
    pinned,
    select,
)
from pentode.backends.cpu.isa import Isa
from pentode.backends.cpu.maths import fma, round_to_integer
from pentode.backends.cpu.panels import VECTORS, Panels
from pentode.backends.cpu.pointer import Pointer
from pentode.formats import BLOCK, BlockFormat

Sums = list[list[Variable]]  # [row][vector]


@dataclass(frozen=True)
class Tile(ABC):
    panels: Panels
    isa: Isa

    @property
    @abstractmethod
    def height(self) -> int:
        """The most rows whose sums fit in registers."""

    @property
    @abstractmethod
    def record_bytes(self) -> int: ...

    @abstractmethod
    def write_record(self, values: Value, record: Pointer) -> None: ...

    @abstractmethod
    def accumulate(self, block: Pointer, records: list[Pointer], sums: Sums) -> None: ...

    @property
    def staged(self) -> "Tile | None":
        """With many rows, the tile to use on a copy of the panel expanded to float32, if that is quicker."""
        return None


def choose_tile(panels: Panels, isa: Isa, round_input: bool) -> Tile:
    return integer_tile(panels, isa) if round_input else FloatTile(panels, isa)


def integer_tile(panels: Panels, isa: Isa) -> "IntegerTile":
    return (VnniTile if isa.has_vnni else PortableTile if isa.is_portable else Avx2Tile)(panels, isa)


def float_tile_height(isa: Isa) -> int:
    # Without a fused multiply-add, products need registers too.
    return 4 if isa.is_portable else 6 if isa.registers == 16 else 8


def rank_one_update(sums: Sums, scalars: Iterable[Value], vectors: list[Value]) -> None:
    for row_sums, scalar in zip(sums, scalars, strict=True):
        for total, vector in zip(row_sums, vectors, strict=True):
            total.value = pinned(fma(scalar, vector, total.value))


def zero_sums(rows: int, lanes: int) -> Sums:
    return [[Variable(constant(0, F32, lanes)) for _ in range(VECTORS)] for _ in range(rows)]


class FloatTile(Tile):
    """Float activations times weights of any format."""

    record_bytes = 4 * BLOCK

    @property
    def height(self) -> int:
        return float_tile_height(self.isa)

    def write_record(self, values: Value, record: Pointer) -> None:
        record.view(F32).store(values)

    def accumulate(self, block: Pointer, records: list[Pointer], sums: Sums) -> None:
        if len(records) == 1 and isinstance(self.panels.format, BlockFormat):
            self._accumulate_one_row(block, records[0].view(F32), sums[0])
            return
        for column, weights in self.panels.values(block):
            rank_one_update(sums, (record.view(F32)[column] for record in records), weights)

    def _accumulate_one_row(self, block: Pointer, inputs: Pointer, sums: list[Variable]) -> None:
        """With no other row to share it, scaling each weight would be a quarter of the work: scale the sum instead."""
        parts = zero_sums(4, self.isa.lanes)  # a chain for each byte of a quad, to hide the adder's latency
        for column, codes in self.panels.float_codes(block):
            rank_one_update([parts[column % 4]], [inputs[column]], codes)
        offset = inputs.load(BLOCK).sum() * self.panels.zero_point
        for total, scale, (a, b, c, d) in zip(sums, self.panels.scales(block), zip(*parts, strict=True), strict=True):
            total.value = fma((a.value + b.value) + (c.value + d.value) - offset, scale, total.value)

    @property
    def staged(self) -> Tile | None:
        return None if self.panels.format == F32 else FloatTile(Panels(F32, self.isa.lanes), self.isa)


class IntegerTile(Tile):
    """Activations rounded to 8-bit blocks. A block's sum is an integer, scaled once.

    A record is the codes, their scale, and the term that cancels the weights' zero point.
    """

    height = 4

    def write_record(self, values: Value, record: Pointer) -> None:
        self._round(values, largest_magnitude(values), record)

    def write_codes(self, codes: Value, scale: Value, record: Pointer) -> None:
        self._store_codes(codes, record)
        self._scale(record)[0] = scale
        self._term(record)[0] = codes.sum() * -self.panels.zero_point

    @abstractmethod
    def _store_codes(self, codes: Value, record: Pointer) -> None: ...

    def _round(self, values: Value, largest: Value, record: Pointer) -> Value:
        """Write the record in which `largest` would be 127. Returns the codes."""
        codes = round_to_integer(values * select(largest > 1e-30, 127.0 / largest, 0.0))
        self.write_codes(codes, largest * (1 / 127), record)
        return codes

    def _scale(self, record: Pointer) -> Pointer:
        return (record + (self.record_bytes - 8)).view(F32)

    def _term(self, record: Pointer) -> Pointer:
        return (record + (self.record_bytes - 4)).view(I32)

    def _terms(self, records: list[Pointer]) -> list[list[Value]]:
        return [[self._term(record)[0].spread(self.isa.lanes)] * VECTORS for record in records]

    def _add_scaled(self, dots: list[list[Value]], block: Pointer, records: list[Pointer], sums: Sums) -> None:
        scales = self.panels.scales(block)
        for row_dots, record, row_sums in zip(dots, records, sums, strict=True):
            record_scale = self._scale(record)[0]
            for dot, scale, total in zip(row_dots, scales, row_sums, strict=True):
                total.value = fma(dot.to(F32), scale * record_scale, total.value)


class _ByteTile(IntegerTile):
    """Unsigned codes times signed bytes, four to a lane."""

    record_bytes = BLOCK + 8

    def _store_codes(self, codes: Value, record: Pointer) -> None:
        record.store(codes.to(I8))

    def _dots(self, dots: list[list[Value]], block: Pointer, records: list[Pointer]) -> list[list[Value]]:
        for quad, codes in self.panels.quads(block):
            for row, record in enumerate(records):
                inputs = record.view(I32)[quad].spread(self.isa.lanes)
                dots[row] = [self._dot(dot, vector, inputs) for dot, vector in zip(dots[row], codes, strict=True)]
        return dots

    @abstractmethod
    def _dot(self, total: Value, unsigned: Value, signed: Value) -> Value: ...


class VnniTile(_ByteTile):
    """Bytes multiplied and summed in 32 bits, by one instruction."""

    def accumulate(self, block: Pointer, records: list[Pointer], sums: Sums) -> None:
        self._add_scaled(self._dots(self._terms(records), block, records), block, records, sums)

    def _dot(self, total: Value, unsigned: Value, signed: Value) -> Value:
        return Value(call("llvm.x86.avx512.vpdpbusd.512", total.ref.type, total.ref, unsigned.ref, signed.ref), I32)


class Avx2Tile(_ByteTile):
    """Bytes multiplied in pairs and summed in 16 bits. For 4-bit codes that is exact.

    For 8-bit codes, two changes keep it from saturating. The activations' scale also covers the sum of each pair, so a
    pair of products is at most 255 * 128. And each pair is shifted right before the eight are added, with an error
    about a tenth of that of rounding the activations. Exact sums of 16-bit codes took a quarter longer or more.
    """

    @property
    def _shift(self) -> int:
        return 0 if self.panels.block_format.bits <= 4 else 3

    def write_record(self, values: Value, record: Pointer) -> None:
        if not self._shift:
            super().write_record(values, record)
            return
        pair_sums = values + _neighbours(values)
        codes = self._round(values, largest_magnitude(maximum(abs(pair_sums), abs(values))), record)
        # Put back what the shifts drop on average. A pair's products are multiples of its lowest set bit.
        bits = codes | _neighbours(codes) | 1 << self._shift
        self._term(record)[0] += ((1 << self._shift) - (bits & -bits)).sum() >> 2

    def accumulate(self, block: Pointer, records: list[Pointer], sums: Sums) -> None:
        zeros, units = (constant(n, I16, 2 * self.isa.lanes) for n in (0, 1 << self._shift))
        halves = self._dots([[zeros] * VECTORS for _ in records], block, records)
        dots = [
            [term + self._widen(half, units) for term, half in zip(*row, strict=True)]
            for row in zip(self._terms(records), halves, strict=True)
        ]
        self._add_scaled(dots, block, records, sums)

    def _dot(self, total: Value, unsigned: Value, signed: Value) -> Value:
        pairs = call("llvm.x86.avx2.pmadd.ub.sw", total.ref.type, unsigned.view(I8).ref, signed.view(I8).ref)
        return pinned(total + Value(pairs, I16).shift_signed(self._shift))

    def _widen(self, halves: Value, factors: Value) -> Value:
        return Value(call("llvm.x86.avx2.pmadd.wd", llvm_type(I32, self.isa.lanes), halves.ref, factors.ref), I32)


class PortableTile(IntegerTile):
    """Codes widened to 16 bits, in plain IR: a quad's even pair (w0, w2), then its odd pair (w1, w3)."""

    record_bytes = 2 * BLOCK + 8

    def _store_codes(self, codes: Value, record: Pointer) -> None:
        record.view(I16).store(codes.shuffle(4 * quad + i for quad in range(8) for i in (0, 2, 1, 3)))

    def accumulate(self, block: Pointer, records: list[Pointer], sums: Sums) -> None:
        dots = self._terms(records)
        for quad, codes in self.panels.quads(block):
            for parity in range(2):
                pairs = [vector.view(I16) >> 8 * parity & 255 for vector in codes]
                for row, record in enumerate(records):
                    inputs = record.view(I32)[2 * quad + parity].spread(self.isa.lanes).view(I16)
                    dots[row] = [dot + self._dot(pair, inputs) for dot, pair in zip(dots[row], pairs, strict=True)]
        self._add_scaled(dots, block, records, sums)

    def _dot(self, a: Value, b: Value) -> Value:
        products, count = a.to(I32) * b.to(I32), 2 * self.isa.lanes
        return products.shuffle(range(0, count, 2)) + products.shuffle(range(1, count, 2))


def _neighbours(block: Value) -> Value:
    """Each value's partner in its pair."""
    return block.shuffle(i ^ 1 for i in range(BLOCK))

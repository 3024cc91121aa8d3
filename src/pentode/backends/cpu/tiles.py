"""Register tiles: a few rows of activations times one block of a panel.

Activations are rewritten once, as a record for each block of 32, in the form that a tile's multiplier wants.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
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
from pentode.backends.cpu.panels import VECTORS, Block, CodedPanels, DensePanels, Panels, StagedPanels
from pentode.backends.cpu.pointer import Pointer
from pentode.formats import BLOCK

Sums = list[list[Variable]]  # [row][vector], as is the next
Dots = list[list[Value]]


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
    def accumulate(self, block: Block, records: list[Pointer], sums: Sums) -> None: ...

    @property
    @abstractmethod
    def staging(self) -> DensePanels | StagedPanels | None:
        """With many rows, the form to decode each panel into first, if that is quicker."""


def choose_tile(panels: Panels, isa: Isa, round_input: bool) -> Tile:
    return integer_tile(panels, isa) if round_input and isinstance(panels, CodedPanels) else FloatTile(panels, isa)


def integer_tile(panels: CodedPanels, isa: Isa) -> "IntegerTile":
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

    def accumulate(self, block: Block, records: list[Pointer], sums: Sums) -> None:
        if len(records) == 1 and isinstance(self.panels, CodedPanels):
            self._accumulate_one_row(self.panels, block, records[0].view(F32), sums[0])
            return
        for column, weights in self.panels.values(block):
            rank_one_update(sums, (record.view(F32)[column] for record in records), weights)

    def _accumulate_one_row(self, panels: CodedPanels, block: Block, inputs: Pointer, sums: list[Variable]) -> None:
        """With no other row to share it, scaling each weight would be a quarter of the work: scale the sum instead."""
        for group in range(panels.format.groups):
            parts = zero_sums(4, self.isa.lanes)  # a chain for each byte of a quad, to hide the adder's latency
            for column, codes in panels.float_codes(block, group):
                rank_one_update([parts[column % 4]], [inputs[column]], codes)
            input_sum = (inputs + group * panels.format.group).load(panels.format.group).sum()
            for total, scale, *chains in zip(sums, panels.scales(block, group), *parts, strict=True):
                a, b, c, d = (chain.value for chain in chains)
                total.value = fma((a + b) + (c + d) - input_sum * panels.zero, scale, total.value)
            if minima := panels.minima(block, group):
                rank_one_update([sums], [input_sum], minima)

    @property
    def staging(self) -> DensePanels | None:
        expanded = DensePanels(self.isa.lanes, F32)
        return None if self.panels == expanded else expanded


class IntegerTile(Tile):
    """Activations rounded to 8-bit blocks. A group's sum is an integer, scaled once.

    A record is the codes and their scale. Then, for each group, come the term that cancels the weights' zero point
    and, if they have a minimum, the sum of the rounded values.
    """

    panels: CodedPanels
    height = 4
    code_bytes = BLOCK

    @property
    def record_bytes(self) -> int:
        return self.code_bytes + 4 + 4 * self.panels.format.groups * len(self.panels.format.coefficients)

    @property
    def staging(self) -> StagedPanels | None:
        stored_as = self.panels.format
        return StagedPanels(self.isa.lanes, stored_as) if stored_as.bits not in (4, 8) or stored_as.blocks > 1 else None

    def write_record(self, values: Value, record: Pointer) -> None:
        self._round(values, largest_magnitude(values), record)

    def write_codes(self, codes: Value, scale: Value, record: Pointer) -> None:
        stored_as = self.panels.format
        self._store_codes(codes, record)
        self._scale(record)[0] = scale
        for group in range(stored_as.groups):
            total = codes.shuffle(range(group * stored_as.group, (group + 1) * stored_as.group)).sum()
            self._terms(record)[group] = total * -self.panels.zero
            if stored_as.minimum:
                self._input_sums(record)[group] = scale * total

    def accumulate(self, block: Block, records: list[Pointer], sums: Sums) -> None:
        scaled = [[constant(-0.0, F32, self.isa.lanes)] * VECTORS for _ in records]  # adding that costs nothing
        for group in range(self.panels.format.groups):
            terms = [[self._terms(record)[group].spread(self.isa.lanes)] * VECTORS for record in records]
            dots = self._dots(terms, block, self.panels.quads_of(group), records)
            scales = self.panels.scales(block, group)
            for row, row_dots in enumerate(dots):
                scaled[row] = list(map(fma, (dot.to(F32) for dot in row_dots), scales, scaled[row]))
            if minima := self.panels.minima(block, group):
                rank_one_update(sums, (self._input_sums(record)[group] for record in records), minima)
        for record, row_scaled, row_sums in zip(records, scaled, sums, strict=True):
            for part, total in zip(row_scaled, row_sums, strict=True):
                total.value = fma(part, self._scale(record)[0], total.value)

    @abstractmethod
    def _dots(self, dots: Dots, block: Block, quads: Sequence[int], records: list[Pointer]) -> Dots:
        """Add the products of these quads."""

    def _store_codes(self, codes: Value, record: Pointer) -> None:
        record.store(codes.to(I8))

    def _round(self, values: Value, largest: Value, record: Pointer) -> Value:
        """Write the record in which `largest` would be 127. Returns the codes."""
        codes = round_to_integer(values * select(largest > 1e-30, 127.0 / largest, 0.0))
        self.write_codes(codes, largest * (1 / 127), record)
        return codes

    def _scale(self, record: Pointer) -> Pointer:
        return (record + self.code_bytes).view(F32)

    def _terms(self, record: Pointer) -> Pointer:
        return self._scale(record).view(I32) + 1

    def _input_sums(self, record: Pointer) -> Pointer:
        return self._terms(record).view(F32) + self.panels.format.groups


class _ByteTile(IntegerTile):
    """Unsigned codes times signed bytes, four to a lane."""

    def _dots(self, dots: Dots, block: Block, quads: Sequence[int], records: list[Pointer]) -> Dots:
        for quad in quads:
            codes = self.panels.quad(block, quad)
            for row, record in enumerate(records):
                inputs = record.view(I32)[quad].spread(self.isa.lanes)
                dots[row] = [self._dot(dot, vector, inputs) for dot, vector in zip(dots[row], codes, strict=True)]
        return dots

    @abstractmethod
    def _dot(self, total: Value, unsigned: Value, signed: Value) -> Value: ...


class VnniTile(_ByteTile):
    """Bytes multiplied and summed in 32 bits, by one instruction."""

    def _dot(self, total: Value, unsigned: Value, signed: Value) -> Value:
        return Value(call("llvm.x86.avx512.vpdpbusd.512", total.ref.type, total.ref, unsigned.ref, signed.ref), I32)


class Avx2Tile(_ByteTile):
    """Bytes multiplied in pairs and summed in 16 bits, for as many quads as fit. Under 8 bits that is exact.

    For 8-bit codes, two changes keep it from saturating. The activations' scale also covers the sum of each pair, so a
    pair of products is at most 255 * 128. And each pair is shifted right before the eight are added, with an error
    about a tenth of that of rounding the activations. Exact sums of 16-bit codes took a quarter longer or more.
    """

    @property
    def _shift(self) -> int:
        return 3 if self.panels.format.bits == 8 else 0

    def write_record(self, values: Value, record: Pointer) -> None:
        if not self._shift:
            super().write_record(values, record)
            return
        pair_sums = values + _neighbours(values)
        codes = self._round(values, largest_magnitude(maximum(abs(pair_sums), abs(values))), record)
        # Put back what the shifts drop on average. A pair's products are multiples of its lowest set bit.
        bits = codes | _neighbours(codes) | 1 << self._shift
        self._terms(record)[0] += ((1 << self._shift) - (bits & -bits)).sum() >> 2

    def _dots(self, dots: Dots, block: Block, quads: Sequence[int], records: list[Pointer]) -> Dots:
        zeros, units = (constant(n, I16, 2 * self.isa.lanes) for n in (0, 1 << self._shift))
        fitting = len(quads) if self._shift else 128 >> self.panels.format.bits
        for first in range(0, len(quads), fitting):
            halves = super()._dots([[zeros] * VECTORS for _ in records], block, quads[first:][:fitting], records)
            dots = [
                [dot + self._widen(half, units) for dot, half in zip(*row, strict=True)]
                for row in zip(dots, halves, strict=True)
            ]
        return dots

    def _dot(self, total: Value, unsigned: Value, signed: Value) -> Value:
        pairs = call("llvm.x86.avx2.pmadd.ub.sw", total.ref.type, unsigned.view(I8).ref, signed.view(I8).ref)
        return pinned(total + Value(pairs, I16).shift_signed(self._shift))

    def _widen(self, halves: Value, factors: Value) -> Value:
        return Value(call("llvm.x86.avx2.pmadd.wd", llvm_type(I32, self.isa.lanes), halves.ref, factors.ref), I32)


class PortableTile(IntegerTile):
    """Codes widened to 16 bits, in plain IR: a quad's even pair (w0, w2), then its odd pair (w1, w3)."""

    code_bytes = 2 * BLOCK

    def _store_codes(self, codes: Value, record: Pointer) -> None:
        record.view(I16).store(codes.shuffle(4 * quad + i for quad in range(8) for i in (0, 2, 1, 3)))

    def _dots(self, dots: Dots, block: Block, quads: Sequence[int], records: list[Pointer]) -> Dots:
        for quad in quads:
            codes = self.panels.quad(block, quad)
            for parity in range(2):
                pairs = [vector.view(I16) >> 8 * parity & 255 for vector in codes]
                for row, record in enumerate(records):
                    inputs = record.view(I32)[2 * quad + parity].spread(self.isa.lanes).view(I16)
                    dots[row] = [dot + self._dot(pair, inputs) for dot, pair in zip(dots[row], pairs, strict=True)]
        return dots

    def _dot(self, a: Value, b: Value) -> Value:
        products, count = a.to(I32) * b.to(I32), 2 * self.isa.lanes
        return products.shuffle(range(0, count, 2)) + products.shuffle(range(1, count, 2))


def _neighbours(block: Value) -> Value:
    """Each value's partner in its pair."""
    return block.shuffle(i ^ 1 for i in range(BLOCK))

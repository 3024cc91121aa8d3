"""Register tiles: a few rows of activations times one block of a panel.

Activations are rewritten once, as a record for each block of 32, in the form that a tile's multiplier wants. For many
rows a tile may also stage its panel: rewrite it, in the thread's scratch memory, to be quicker to multiply by.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from pentode.backends.cpu.codecs import largest_magnitude
from pentode.backends.cpu.ir import F32, I8, I16, I32, Value, Variable, call, constant, llvm_type, pinned, select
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
    def staged_bytes(self) -> int:
        """Of one block; zero if staging would gain nothing."""
        return 0

    def stage(self, block: Pointer, staged: Pointer) -> None:
        raise NotImplementedError

    def accumulate_staged(self, staged: Pointer, records: list[Pointer], sums: Sums) -> None:
        raise NotImplementedError


def choose_tile(panels: Panels, isa: Isa, round_input: bool) -> Tile:
    if not round_input:
        return FloatTile(panels, isa)
    if isa.has_vnni or (not isa.is_portable and panels.block_format.bits <= 4):
        return ByteTile(panels, isa)
    return WordTile(panels, isa)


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
    """Float activations times weights of any format. Staging expands the weights to float32."""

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
    def staged_bytes(self) -> int:
        return 0 if self.panels.format == F32 else self._expanded.panels.block_bytes

    def stage(self, block: Pointer, staged: Pointer) -> None:
        for column, weights in self.panels.values(block):
            self.panels.store_across(staged.view(F32) + column * self.panels.rows, weights)

    def accumulate_staged(self, staged: Pointer, records: list[Pointer], sums: Sums) -> None:
        self._expanded.accumulate(staged, records, sums)

    @property
    def _expanded(self) -> "FloatTile":
        return FloatTile(Panels(F32, self.isa.lanes), self.isa)


class _IntegerTile(Tile):
    """Activations rounded to 8-bit blocks. A block's sum is an exact integer, scaled once.

    A record's last words are its scale, and the term that cancels the weights' zero point: a sum starts from that term.
    """

    height = 4

    def _round(self, values: Value, record: Pointer) -> Value:
        largest = largest_magnitude(values)
        codes = round_to_integer(values * select(largest > 1e-30, 127.0 / largest, 0.0))
        self._tail(record).view(F32)[-2] = largest * (1 / 127)
        self._tail(record)[-1] = codes.sum() * -self.panels.zero_point
        return codes

    def _tail(self, record: Pointer) -> Pointer:
        return (record + self.record_bytes).view(I32)

    def _broadcast(self, record: Pointer, word: int) -> Value:
        return (record.view(I32) if word >= 0 else self._tail(record))[word].spread(self.isa.lanes)

    def _add_scaled(self, dots: list[list[Value]], scales: list[Value], records: list[Pointer], sums: Sums) -> None:
        for row_dots, record, row_sums in zip(dots, records, sums, strict=True):
            record_scale = self._tail(record).view(F32)[-2]
            for dot, scale, total in zip(row_dots, scales, row_sums, strict=True):
                total.value = fma(dot.to(F32), scale * record_scale, total.value)


class ByteTile(_IntegerTile):
    """Unsigned codes times signed bytes, four to a lane. AVX2 sums them in 16 bits, where only 4-bit codes fit."""

    record_bytes = BLOCK + 8

    def write_record(self, values: Value, record: Pointer) -> None:
        record.store(self._round(values, record).to(I8))

    def accumulate(self, block: Pointer, records: list[Pointer], sums: Sums) -> None:
        vnni, lanes = self.isa.has_vnni, self.isa.lanes
        dots = [[self._broadcast(r, -1) if vnni else constant(0, I16, 2 * lanes)] * VECTORS for r in records]
        for quad, codes in self.panels.quads(block):
            for row, record in enumerate(records):
                inputs = self._broadcast(record, quad)
                dots[row] = [self._dot(dot, vector, inputs) for dot, vector in zip(dots[row], codes, strict=True)]
        if not vnni:
            ones = constant(1, I16, 2 * lanes)
            dots = [
                [multiply_pairs(dot, ones, self.isa) + self._broadcast(record, -1) for dot in row_dots]
                for row_dots, record in zip(dots, records, strict=True)
            ]
        self._add_scaled(dots, self.panels.scales(block), records, sums)

    def _dot(self, total: Value, unsigned: Value, signed: Value) -> Value:
        if self.isa.has_vnni:
            return Value(call("llvm.x86.avx512.vpdpbusd.512", total.ref.type, total.ref, unsigned.ref, signed.ref), I32)
        pairs = call("llvm.x86.avx2.pmadd.ub.sw", total.ref.type, unsigned.view(I8).ref, signed.view(I8).ref)
        return pinned(total + Value(pairs, I16))  # at most 8 quads * 2 * 15 * 127


class WordTile(_IntegerTile):
    """Codes widened to 16 bits: a quad's even pair (w0, w2) and its odd pair (w1, w3).

    Staged, it halves the multiplications by Winograd's identity, for processors with more adders than multipliers:

        w0 a0 + w1 a1 = (w0 + a1) (w1 + a0) - w0 w1 - a0 a1

    The last two terms are summed once for each block of weights and of activations. Integers make it exact.
    """

    record_bytes = 2 * BLOCK + 16

    def write_record(self, values: Value, record: Pointer) -> None:
        codes = self._round(values, record)
        record.view(I16).store(codes.shuffle(4 * quad + i for quad in range(8) for i in (0, 2, 1, 3)).to(I16))
        self._tail(record)[-3] = -(codes.shuffle(range(0, BLOCK, 2)) * codes.shuffle(range(1, BLOCK, 2))).sum()

    def accumulate(self, block: Pointer, records: list[Pointer], sums: Sums) -> None:
        dots = [[self._broadcast(record, -1)] * VECTORS for record in records]
        for quad, codes in self.panels.quads(block):
            for parity in range(2):
                pairs = [self._pair(vector, parity) for vector in codes]
                for row, record in enumerate(records):
                    inputs = self._broadcast(record, 2 * quad + parity).view(I16)
                    dots[row] = [self._dot(dot, pair, inputs) for dot, pair in zip(dots[row], pairs, strict=True)]
        self._add_scaled(dots, self.panels.scales(block), records, sums)

    # A staged block's lines: 8 quads of two signed pairs, then the sums of -w0 w1, then float32 scales.
    _PAIR_TERMS, _SCALES = 16, 17

    @property
    def staged_bytes(self) -> int:
        return 18 * 4 * self.panels.rows

    def stage(self, block: Pointer, staged: Pointer) -> None:
        lines, panels = staged.view(I32, self.panels.rows), self.panels
        terms = [constant(0, I32, self.isa.lanes)] * VECTORS
        for quad, codes in panels.quads(block):
            even, odd = ([self._pair(vector, parity) - panels.zero_point for vector in codes] for parity in range(2))
            panels.store_across(lines.row(2 * quad), [pair.view(I32) for pair in even])
            panels.store_across(lines.row(2 * quad + 1), [pair.view(I32) for pair in odd])
            terms = [term - multiply_pairs(e, o, self.isa) for term, e, o in zip(terms, even, odd, strict=True)]
        panels.store_across(lines.row(self._PAIR_TERMS), terms)
        panels.store_across(lines.row(self._SCALES).view(F32), panels.scales(block))

    def accumulate_staged(self, staged: Pointer, records: list[Pointer], sums: Sums) -> None:
        lines, across = staged.view(I32, self.panels.rows), self.panels.across
        dots = [[term + self._broadcast(r, -3) for term in across(lines.row(self._PAIR_TERMS))] for r in records]
        for quad in range(8):
            even, odd = ([pair.view(I16) for pair in across(lines.row(2 * quad + parity))] for parity in range(2))
            for row, record in enumerate(records):
                even_inputs, odd_inputs = (self._broadcast(record, 2 * quad + parity).view(I16) for parity in range(2))
                dots[row] = [
                    self._dot(dot, e + odd_inputs, o + even_inputs)
                    for dot, e, o in zip(dots[row], even, odd, strict=True)
                ]
        self._add_scaled(dots, across(lines.row(self._SCALES).view(F32)), records, sums)

    def _dot(self, total: Value, a: Value, b: Value) -> Value:
        return pinned(total + multiply_pairs(a, b, self.isa))

    @staticmethod
    def _pair(quad: Value, parity: int) -> Value:
        return quad.view(I16) >> 8 if parity else quad.view(I16) & 255


def multiply_pairs(a: Value, b: Value, isa: Isa) -> Value:
    """Multiply 16-bit lanes, and add neighbours into 32-bit ones."""
    if not isa.is_portable:
        return Value(call("llvm.x86.avx2.pmadd.wd", llvm_type(I32, isa.lanes), a.ref, b.ref), I32)
    products = a.to(I32) * b.to(I32)
    return products.shuffle(range(0, 2 * isa.lanes, 2)) + products.shuffle(range(1, 2 * isa.lanes, 2))

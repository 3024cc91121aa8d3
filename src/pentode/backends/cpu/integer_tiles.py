"""Register tiles for integer codes: one for each kind of multiplier."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from pentode.backends.cpu.codecs import largest_magnitude
from pentode.backends.cpu.ir import F32, I8, I16, I32, Value, call, constant, maximum, pinned, select, target
from pentode.backends.cpu.isa import Isa
from pentode.backends.cpu.maths import fma, round_to_integer
from pentode.backends.cpu.panels import QUADS, VECTORS, Block, CodedPanels, StagedPanels
from pentode.backends.cpu.pointer import Pointer
from pentode.backends.cpu.tiles import Sums, Tile, rank_one_update
from pentode.formats import BLOCK

Dots = list[list[Value]]  # [row][vector]


def integer_tile(panels: CodedPanels, isa: Isa) -> "IntegerTile":
    """The quickest, for activations that may be rounded to 8 bits."""
    kind = WordTile if isa.is_portable else NeonTile if isa.is_arm else VnniTile if isa.has_vnni else Avx2Tile
    return kind(panels, isa)


class IntegerTile(Tile):
    """Activations rounded to blocks of integers. A group's sum is an integer, scaled once.

    A record is the codes and their scale. Then come the seeds, from which the sums start, and which cancel the weights'
    zero point. If the weights have a minimum, each group's sum of the rounded values follows.
    """

    panels: CodedPanels
    code_bytes = BLOCK
    largest_code = 127

    @property
    def height(self) -> int:
        return 4

    @property
    def record_bytes(self) -> int:
        stored_as = self.panels.format
        return self.code_bytes + 4 * (1 + QUADS // self._run + (stored_as.groups if stored_as.minimum else 0))

    @property
    def staging(self) -> StagedPanels | None:
        stored_as = self.panels.format
        return StagedPanels(self.isa.lanes, stored_as) if stored_as.bits not in (4, 8) or stored_as.blocks > 1 else None

    def write_record(self, values: Value, record: Pointer) -> None:
        reach = self._reach(values)
        codes = round_to_integer(values * select(reach > 1e-30, self.largest_code / reach, 0.0))
        self.write_codes(codes, reach * (1 / self.largest_code), record)

    def write_codes(self, codes: Value, scale: Value, record: Pointer) -> None:
        stored_as = self.panels.format
        self._store_codes(codes, record)
        self._scale(record)[0] = scale
        if self._zero:
            self._store_seeds(codes, self._seeds(record))
        if stored_as.minimum:
            self._input_sums(record).store(codes.sums(stored_as.group) * scale)

    def accumulate(self, block: Block, records: list[Pointer], sums: Sums) -> None:
        scaled = [[constant(-0.0, F32, self.isa.lanes)] * VECTORS for _ in records]  # adding that costs nothing
        for group in range(self.panels.format.groups):
            dots, scales = self._dots(block, self.panels.quads_of(group), records), self.panels.scales(block, group)
            for row, row_dots in enumerate(dots):
                scaled[row] = list(map(fma, (dot.to(F32) for dot in row_dots), scales, scaled[row]))
            if minima := self.panels.minima(block, group):
                rank_one_update(sums, (self._input_sums(record)[group] for record in records), minima)
        for record, row_scaled, row_sums in zip(records, scaled, sums, strict=True):
            for part, total in zip(row_scaled, row_sums, strict=True):
                total.value = fma(part, self._scale(record)[0], total.value)

    @property
    def _run(self) -> int:
        """The quads that are summed from one seed."""
        return self.panels.format.group // 4

    @property
    def _zero(self) -> int:
        """Of the codes that `_dot` multiplies."""
        return self.panels.zero

    def _reach(self, values: Value) -> Value:
        """The value that becomes the largest code."""
        return largest_magnitude(values)

    def _dots(self, block: Block, quads: Sequence[int], records: list[Pointer]) -> Dots:
        dots, rows = self._seeded(quads[0], records), [self._inputs(record, quads) for record in records]
        for codes in self._codes(block, quads):
            for row, inputs in enumerate(map(next, rows)):
                dots[row] = [self._dot(dot, vector, inputs) for dot, vector in zip(dots[row], codes, strict=True)]
        return dots

    @abstractmethod
    def _dot(self, total: Value, codes: Value, inputs: Value) -> Value:
        """Add the products within each lane."""

    def _codes(self, block: Block, quads: Sequence[int]) -> Iterator[list[Value]]:
        """Like the inputs, each is loaded only when it is asked for."""
        return (self.panels.quad(block, quad) for quad in quads)

    def _inputs(self, record: Pointer, quads: Sequence[int]) -> Iterator[Value]:
        return (record.view(I32)[quad].spread(self.isa.lanes) for quad in quads)

    def _seeded(self, quad: int, records: list[Pointer]) -> Dots:
        seeds = [self._seeds(record)[quad // self._run] if self._zero else constant(0, I32) for record in records]
        return [[seed.spread(self.isa.lanes)] * VECTORS for seed in seeds]

    def _store_codes(self, codes: Value, record: Pointer) -> None:
        record.store(codes.to(I8))

    def _store_seeds(self, codes: Value, seeds: Pointer) -> None:
        seeds.store(codes.sums(4 * self._run) * -self._zero)

    def _scale(self, record: Pointer) -> Pointer:
        return (record + self.code_bytes).view(F32)

    def _seeds(self, record: Pointer) -> Pointer:
        return self._scale(record).view(I32) + 1

    def _input_sums(self, record: Pointer) -> Pointer:
        return self._seeds(record).view(F32) + QUADS // self._run


class VnniTile(IntegerTile):
    """Unsigned codes times signed bytes, summed in 32 bits by one instruction."""

    @property
    def height(self) -> int:
        return 6 if self.panels.format.groups == 1 else 4  # a second group holds a third register for each sum

    def _dot(self, total: Value, codes: Value, inputs: Value) -> Value:
        operands = total.ref, codes.ref, inputs.ref
        return pinned(Value(call("llvm.x86.avx512.vpdpbusd.512", total.ref.type, *operands), I32))


class NeonTile(IntegerTile):
    """The same with both sides signed. Codes of under 8 bits can pass for signed, and the others flip their top bit."""

    @property
    def _zero(self) -> int:
        return 0 if self.panels.format.bits == 8 else self.panels.zero

    def _codes(self, block: Block, quads: Sequence[int]) -> Iterator[list[Value]]:
        for vectors in super()._codes(block, quads):
            yield [(codes.view(I8) ^ self._zero - self.panels.zero).view(I32) for codes in vectors]

    def _inputs(self, record: Pointer, quads: Sequence[int]) -> Iterator[Value]:
        for first in quads[::4]:
            four = pinned((record.view(I32) + first).load(4))  # the instruction picks its own lane
            yield from (four.shuffle([lane] * 4) for lane in range(4))

    def _dot(self, total: Value, codes: Value, inputs: Value) -> Value:
        operands = total.ref, codes.view(I8).ref, inputs.view(I8).ref
        return Value(call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.ref.type, *operands), I32)


class Avx2Tile(IntegerTile):
    """Bytes multiplied in pairs, and summed in the two halves of a lane. They may wrap on the way to a sum that fits.

    Under 8 bits a run of quads is short enough for that. For 8-bit codes the activations' scale is a little coarser
    instead: no pair adds up to more than 128, and the magnitudes in a half's run to no more than 255.
    """

    height = 6
    sums_in_memory = True  # the registers go to the halves

    @property
    def staging(self) -> StagedPanels | None:
        return None if self.panels.format.bits == 8 else StagedPanels(self.isa.lanes, self.panels.format)

    @property
    def _run(self) -> int:
        stored_as, zero = self.panels.format, self.panels.zero
        largest = max(zero, 2**stored_as.bits - 1 - zero)
        return min(super()._run, 8 if largest <= 16 else 4)

    def _reach(self, values: Value) -> Value:
        if self.panels.format.bits < 8:
            return super()._reach(values)
        room = 255 - self._run  # rounding can add a half to each magnitude
        pairs = maximum(abs(values + values.shuffle(i ^ 1 for i in range(BLOCK))), abs(values))
        return maximum(self._halves(abs(values)).fold(maximum) * (self.largest_code / room), largest_magnitude(pairs))

    def _store_seeds(self, codes: Value, seeds: Pointer) -> None:
        seeds.view(I16).store(self._halves(codes) * -self._zero)

    def _halves(self, block: Value) -> Value:
        """For each run, the sums of the values that meet in each half of a lane."""
        return block.sums(4 * self._run, leaving=4).sums(2)

    def _dots(self, block: Block, quads: Sequence[int], records: list[Pointer]) -> Dots:
        dots = [[constant(0, I32, self.isa.lanes)] * VECTORS for _ in records]
        for first in range(0, len(quads), self._run):
            halves = super()._dots(block, quads[first:][: self._run], records)
            dots = [list(map(self._add_halves, *row)) for row in zip(dots, halves, strict=True)]
        return dots

    def _dot(self, total: Value, codes: Value, inputs: Value) -> Value:
        halves = total.view(I16)
        pairs = call("llvm.x86.avx2.pmadd.ub.sw", halves.ref.type, codes.view(I8).ref, inputs.view(I8).ref)
        return pinned(halves + Value(pairs, I16)).view(I32)

    def _add_halves(self, total: Value, halves: Value) -> Value:
        ones = constant(1, I16, 2 * self.isa.lanes)
        return total + _word_pairs(halves.view(I16), ones)


class WordTile(IntegerTile):
    """Activations of 16 bits, in plain IR. A quad's even pair (w0, w2) comes first, and then its odd pair (w1, w3)."""

    code_bytes = 2 * BLOCK
    largest_code = 127 * 256

    def _store_codes(self, codes: Value, record: Pointer) -> None:
        record.view(I16).store(codes.shuffle(4 * quad + i for quad in range(QUADS) for i in (0, 2, 1, 3)))

    def _codes(self, block: Block, quads: Sequence[int]) -> Iterator[list[Value]]:
        for vectors in super()._codes(block, quads):
            yield from ([codes.view(I16) >> shift & 255 for codes in vectors] for shift in (0, 8))

    def _inputs(self, record: Pointer, quads: Sequence[int]) -> Iterator[Value]:
        return (pairs.view(I16) for pairs in super()._inputs(record, range(2 * quads[0], 2 * quads[-1] + 2)))

    def _dot(self, total: Value, codes: Value, inputs: Value) -> Value:
        return add_word_products(total, codes, inputs)


def add_word_products(total: Value, a: Value, b: Value) -> Value:
    """Each lane of the total gains the products of its two 16-bit integers."""
    if target().is_portable:
        return total + (a.to(I32) * b.to(I32)).sums(2)
    if target().has_vnni:
        return Value(
            call("llvm.x86.avx512.vpdpwssd.512", total.ref.type, total.ref, a.view(I32).ref, b.view(I32).ref), I32
        )
    return pinned(total + _word_pairs(a, b))


def _word_pairs(a: Value, b: Value) -> Value:
    return Value(call("llvm.x86.avx2.pmadd.wd", a.view(I32).ref.type, a.ref, b.ref), I32)

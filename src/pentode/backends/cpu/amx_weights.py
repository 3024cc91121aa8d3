"""A block of a panel as the matrix units' operand, at five instructions for 32 weights."""

from collections.abc import Callable, Iterator

from pentode.backends.cpu import amx
from pentode.backends.cpu.ir import F32, I8, I32, Value, call, constant, pinned, select, vector
from pentode.backends.cpu.maths import fma
from pentode.backends.cpu.panels import Block, CodedPanels, StoredPanels
from pentode.backends.cpu.pointer import Pointer

# Dropping a float32's low half is quicker than rounding it. Raised by the mean loss first, it errs only 6% more.
_RAISE = 1 + 0.72 * 2**-8
_SCALE_MASK = -1 << 9  # with 15 bits left, the base's share of a product is exact, so a zero stays zero


def write_operand(layout: StoredPanels, block: Block, operand: Pointer) -> None:
    columns = _raised_values(layout, block) if isinstance(layout, CodedPanels) else layout.values(block)
    paired = _byte_mover({0: 2, 1: 3})
    for (column, evens), (_, odds) in zip(columns, columns, strict=True):
        for half, (even, odd) in enumerate(zip(evens, odds, strict=True)):
            operand.view(F32, amx.HALF).row(half * amx.HALF + column // 2).store(paired(odd, even))


def _raised_values(layout: CodedPanels, block: Block) -> Iterator[tuple[int, list[Value]]]:
    # A code put in that byte of the base's float32 adds to it.
    base, place = (2.0**15, 1) if layout.format.bits == 8 else (2.0**7, 2)
    bases, placers = constant(base, F32, layout.lanes), [_byte_mover({place: byte}) for byte in range(4)]
    for group in range(layout.format.groups):
        scales = [((scale * _RAISE).view(I32) & _SCALE_MASK).view(F32) for scale in layout.scales(block, group)]
        offsets = [scale * -(base + layout.zero) for scale in scales]
        if minima := layout.minima(block, group):
            offsets = [fma(minimum, _RAISE, offset) for minimum, offset in zip(minima, offsets, strict=True)]
        for quad in layout.quads_of(group):
            vectors = layout.quad(block, quad)
            for byte, placed in enumerate(placers):
                codes = (placed(bases, words) for words in vectors)
                yield 4 * quad + byte, list(map(fma, codes, scales, offsets))


def _byte_mover(moves: dict[int, int]) -> Callable[[Value, Value], Value]:
    """In each lane of a vector, some bytes give way to another's. Unpinned, LLVM takes two or three instructions."""
    picks = pinned(vector(byte % 16 // 4 * 4 + moves.get(byte % 4, 0) for byte in range(64)).to(I8))
    is_moved = vector(int(byte % 4 in moves) for byte in range(64)) > 0

    def move(into: Value, source: Value) -> Value:
        moved = Value(call("llvm.x86.avx512.pshuf.b.512", picks.ref.type, source.view(I8).ref, picks.ref), I8)
        return select(is_moved, moved, into.view(I8)).view(into.dtype)

    return move

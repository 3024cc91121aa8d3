"""A tile of a formula's loop: where it lies in each tensor, and its loads and stores."""

from collections.abc import Callable

import torch

from pentode.backends.cpu import ir
from pentode.backends.cpu.ir import BOOL, F64, I8, I32, I64, Value, Variable, minimum, select
from pentode.backends.cpu.jit import Chunk
from pentode.backends.cpu.pointer import Pointer
from pentode.backends.loops import Access, Loop
from pentode.formula import Expr
from pentode.formula.expression import KINDS, WIDE, variable

_PREFETCH_BYTES = 1024


class TileView:
    """Finds a chunk's entry in the table, and its tile in that entry's tensors."""

    def __init__(
        self, chunk: Chunk, table: Pointer, entries: Value, rows: Value, columns: Value, loop: Loop, lanes: int
    ) -> None:
        self.lanes = lanes
        low, high = Variable(0), Variable(entries)
        with ir.repeat_while(lambda: high.value - low.value > 1):
            middle = (low.value + high.value) >> 1
            has_begun = table.row(middle)[0] <= chunk.index
            low.value, high.value = select(has_begun, middle, low.value), select(has_begun, high.value, middle)
        entry = table.row(low.value)
        self._loop, self.words = loop, {name: entry[1 + index] for index, name in enumerate(loop.words)}

        rest, numbers, starts, extents = chunk.index - entry[0], list[Value](), list[Value](), list[Value]()
        for axis in reversed(range(loop.rank)):
            size, span = self.words[f"size{axis}"], {loop.rank - 1: columns, loop.rank - 2: rows}.get(axis, 1)
            count = (size + span - 1) // span
            numbers.insert(0, rest % count if axis else rest)
            starts.insert(0, numbers[0] * span)
            extents.insert(0, minimum(size - starts[0], span))
            rest = rest // count
        self.height, self.width = [ir.as_value(1), *extents][-2:]

        self._corners, places = {}, entry + 1 + len(loop.words)
        for index, access in enumerate(loop.tensors):
            address = chunk.scratch.view(I64)[places[2 * index]] + places[2 * index + 1]
            corner = Pointer.at(address, I8 if access.is_position else access.dtype)
            for axis, is_summed in enumerate(access.summed):
                corner += (numbers if is_summed else starts)[axis] * self._stride(access, axis)
            self._corners[access] = corner

    def load(
        self, wanted: Callable[[Access], bool], row: ir.Index = 0, column: ir.Index = 0, mask: Value | None = None
    ) -> dict[Expr, Value]:
        """The wanted inputs: vectors of those that differ between columns, and scalars of the rest."""
        return {
            variable(access.name, KINDS[access.dtype]): self._value(access, row, column, mask)
            for access in self._loop.inputs
            if wanted(access)
        }

    def store(self, access: Access, value: Value, row: ir.Index, column: ir.Index, mask: Value | None = None) -> None:
        if access.divides:
            real = F64 if value.dtype == I64 else value.dtype
            value = value.to(real) / self.words[f"{access.name}_divisor"].to(real)
        store_narrowed(self.at(access, row, column), value, mask, self._gap(access))

    def prefetch(self, row: Value, column: Value) -> None:
        for access in self._loop.inputs:
            if access.strides[-1] == 1 and (access.by_row or self._loop.rank == 1) and not access.is_position:
                ahead = self.at(access, row, column).view(I8) + _PREFETCH_BYTES
                ahead.prefetch(self.lanes * access.dtype.itemsize)

    def at(self, access: Access, row: ir.Index, column: ir.Index) -> Pointer:
        rank, pointer = self._loop.rank, self._corners[access]
        pointer += row * self._stride(access, rank - 2) if access.by_row else 0
        return pointer + (column * self._stride(access, rank - 1) if access.by_column else 0)

    def _value(self, access: Access, row: ir.Index, column: ir.Index, mask: Value | None) -> Value:
        pointer, lanes = self.at(access, row, column), self.lanes if access.by_column else None
        if access.is_position:
            return pointer.number.to(I32) + (ir.vector(range(lanes)) if lanes else 0)
        return load_widened(pointer, lanes, mask, self._gap(access))

    def _stride(self, access: Access, axis: int) -> ir.Index:
        known = access.strides[axis]
        return self.words[f"{access.name}_stride{axis}"] if known is None else known

    def _gap(self, access: Access) -> ir.Index | None:
        """Between a vector's lanes, if they are not adjacent."""
        return self._stride(access, self._loop.rank - 1) if access.by_column and access.strides[-1] is None else None


def load_widened(pointer: Pointer, lanes: int | None, mask: Value | None = None, gap: ir.Index | None = None) -> Value:
    """Widened to the dtype of its kind."""
    source = pointer.view(I8) if pointer.dtype == BOOL else pointer
    raw = source.load(lanes, mask if lanes else None, gap)
    if pointer.dtype == BOOL:
        return ~raw.equals(0)
    return raw.to(I32) & 255 if pointer.dtype == torch.uint8 else raw.to(WIDE[KINDS[pointer.dtype]])


def store_narrowed(pointer: Pointer, value: Value, mask: Value | None = None, gap: ir.Index | None = None) -> None:
    (pointer.view(I8) if pointer.dtype == BOOL else pointer).store(value, mask, gap)

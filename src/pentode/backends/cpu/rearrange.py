"""From a matrix's canonical form to panels, and back."""

from torch import Tensor

from pentode.backends.cpu.ir import I8, I16, I32, Value, constant, loop, minimum
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.panels import DensePanels, PackedPanels, StoredPanels, shifted
from pentode.backends.cpu.pointer import Pointer
from pentode.formats import BLOCK, BlockFormat
from pentode.formats.fields import Bits, Integers, runs
from pentode.formats.moves import Unit, recipes, relocated
from pentode.ir.plan import Matrix

_INTEGERS = {1: I8, 2: I16, 4: I32}  # by their sizes


def rearrange_task(matrix: Matrix, panels: StoredPanels, canonical: Tensor, into_panels: bool) -> Task:
    return (rearrange_blocks if isinstance(panels, PackedPanels) else rearrange_values).task(
        len(matrix.data),
        data=matrix.data,
        canonical=canonical,
        rows=matrix.rows,
        columns=matrix.columns,
        panels=panels,
        into_panels=into_panels,
    )


@kernel
def rearrange_values(
    chunk: Chunk, data: Pointer, canonical: Pointer, rows: Value, columns: Value, panels: DensePanels, into_panels: bool
) -> None:
    bits, first_row = _INTEGERS[panels.dtype.itemsize], chunk.index * panels.rows
    for first in loop(0, columns, BLOCK):
        for lane in loop(0, minimum(panels.rows, rows - first_row)):
            for column in loop(first, minimum(first + BLOCK, columns)):
                plain = canonical.row(first_row + lane).view(bits) + column
                interleaved = data.row(chunk.index).view(bits, panels.rows).row(column) + lane
                source, target = (plain, interleaved) if into_panels else (interleaved, plain)
                target[0] = source[0]


@kernel
def rearrange_blocks(
    chunk: Chunk,
    data: Pointer,
    canonical: Pointer,
    rows: Value,
    columns: Value,
    panels: PackedPanels,
    into_panels: bool,
) -> None:
    stored_as, first_row = panels.format, chunk.index * panels.rows
    plain_form, interleaved_form = (stored_as, _canonical_units(stored_as)), (_row_format(panels), _row_units(panels))
    forms = (*plain_form, *interleaved_form) if into_panels else (*interleaved_form, *plain_form)
    for index in loop(0, columns // stored_as.values):
        superblock = data.row(chunk.index) + index * (panels.rows * panels.superblock_row_bytes)
        for lane in loop(0, minimum(panels.rows, rows - first_row)):
            start = canonical.row(first_row + lane) + index * stored_as.block_bytes
            plain = {unit: (start + unit.offset).view(_INTEGERS[unit.size]) for unit in plain_form[1]}
            interleaved = {
                unit: (superblock + unit.offset * panels.rows).view(_INTEGERS[unit.size]) + lane
                for unit in interleaved_form[1]
            }
            sources, targets = (plain, interleaved) if into_panels else (interleaved, plain)
            for unit, (flip, masks) in recipes(*forms).items():
                bits = constant(flip, I32)
                for (source, shift), mask in masks.items():
                    bits ^= shifted(sources[source][0].to(I32), shift) & mask
                targets[unit][0] = bits


def _canonical_units(stored_as: BlockFormat) -> list[Unit]:
    """The floats are at one end, and the rest is whole words."""
    floats = [Unit(coefficient.offset, stored_as.scale_dtype.itemsize) for coefficient in stored_as.coefficients]
    first = stored_as.float_bytes if stored_as.scale.offset == 0 else 0
    return floats + [Unit(first + word, 4) for word in range(0, stored_as.block_bytes - stored_as.float_bytes, 4)]


def _row_units(panels: PackedPanels) -> list[Unit]:
    stored_as = panels.format
    sizes = [stored_as.scale_dtype.itemsize] * len(stored_as.coefficients)
    sizes += ([4] * stored_as.bits + [1] * stored_as.factor_count) * stored_as.blocks
    return [Unit(sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def _row_format(panels: PackedPanels) -> BlockFormat:
    """One row's share of a panel, as if the other rows were not there."""
    stored_as, stride = panels.format, panels.block_row_bytes

    def in_each_block(within: Bits) -> Bits:
        def place(index: int) -> tuple[int, int]:
            byte, shift = within.place(index % BLOCK)
            return stored_as.float_bytes + index // BLOCK * stride + byte, shift

        return Bits(within.width, place)

    pieces = (runs(4 * first, piece.width, run=4 * piece.width) for first, piece in stored_as.codes.by_first_bit())
    codes, factors = Integers(tuple(map(in_each_block, pieces))), panels.factor_place(stored_as.scale, 0)
    return relocated(stored_as, codes, 0, stored_as.float_bytes + factors, stride)

"""A backend's layout is a format's own numbers in other places. These are the moves between the two."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from pentode.formats.block import BlockFormat
from pentode.formats.fields import Bits, Coefficient, Integers


class Unit(NamedTuple):
    """Bytes of a superblock that are loaded or stored at once."""

    offset: int
    size: int


class Recipe(NamedTuple):
    """A unit is `flip`, exclusive-or each of some other units, shifted left (or right, if negative) and masked."""

    flip: int
    masks: dict[tuple[Unit, int], int]  # by the source and its shift


def relocated(stored_as: BlockFormat, codes: Integers, floats: int, factors: int, stride: int) -> BlockFormat:
    """With these codes, its floats side by side from `floats`, and each block's factors `stride` after the last's.

    A block's factors become unsigned bytes: those of the scale, then those of the minimum.
    """

    def moved(number: int, coefficient: Coefficient) -> Coefficient:
        def place(index: int) -> tuple[int, int]:
            block, group = divmod(index, stored_as.groups)
            return factors + block * stride + number * stored_as.groups + group, 0

        unsigned = Integers((Bits(coefficient.factors.width, place),)) if coefficient.factors else None
        return Coefficient(floats + number * stored_as.scale_dtype.itemsize, unsigned)

    minimum = moved(1, stored_as.minimum) if stored_as.minimum else None
    return replace(stored_as, codes=codes, scale=moved(0, stored_as.scale), minimum=minimum)


def recipes(
    source: BlockFormat, source_units: Sequence[Unit], target: BlockFormat, target_units: Sequence[Unit]
) -> dict[Unit, Recipe]:
    flips: dict[Unit, int] = defaultdict(int)
    masks: dict[Unit, dict[tuple[Unit, int], int]] = {unit: defaultdict(int) for unit in target_units}
    pairs = zip(_every_bit(source, source_units), _every_bit(target, target_units), strict=True)
    for (old_unit, old_bit, was_flipped), (unit, bit, is_flipped) in pairs:
        masks[unit][old_unit, bit - old_bit] |= 1 << bit
        flips[unit] |= (was_flipped ^ is_flipped) << bit
    return {unit: Recipe(flips[unit], dict(masks[unit])) for unit in target_units}


def _every_bit(block_format: BlockFormat, units: Sequence[Unit]) -> Iterator[tuple[Unit, int, int]]:
    """In an order that no layout affects: its unit, its place there, and whether it is flipped."""
    owners = {unit.offset + byte: unit for unit in units for byte in range(unit.size)}
    addresses = list(_addresses(block_format.codes, block_format.values))
    for coefficient in block_format.coefficients:
        addresses += [(8 * coefficient.offset + bit, 0) for bit in range(8 * block_format.scale_dtype.itemsize)]
        if coefficient.factors:
            addresses += _addresses(coefficient.factors, block_format.values // block_format.group)
    return ((owners[address // 8], address - 8 * owners[address // 8].offset, flip) for address, flip in addresses)


def _addresses(integers: Integers, count: int) -> Iterator[tuple[int, int]]:
    for index, (first, piece) in product(range(count), integers.by_first_bit()):
        byte, shift = piece.place(index)
        yield from ((8 * byte + shift + bit, integers.flip >> first + bit & 1) for bit in range(piece.width))

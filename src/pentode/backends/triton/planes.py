"""The GPU's layout of a matrix. A dense one is row-major, and a packed one is row-major planes in one buffer:

    low       the first piece of each code, in the order of the values, from the lowest bits of a byte up
    high      the rest of each code. Of a block's values 8j + 2p + e, byte p holds field 2j + e, or its share of them.
    factors   each block's, as unsigned bytes: those of the scale, then those of the minimum
    floats    each superblock's scale, then any minimum

So the high bits of a value lie in the same byte of a word as its low four do, and every plane starts on a
16-byte boundary.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, zip_longest

import torch
from torch import Tensor

from pentode.backends.base import columns_of
from pentode.core.sizes import ceil_div
from pentode.formats import BlockFormat, Format
from pentode.formats.fields import Bits, runs
from pentode.formats.moves import Unit, recipes, relocated
from pentode.ir.plan import Matrix

_BYTES_AT_ONCE = 2**24  # bounds the temporaries


@dataclass(frozen=True)
class Planes:
    format: BlockFormat

    @property
    def low_bits(self) -> int:
        return self.format.codes.pieces[0].width

    @property
    def high_bits(self) -> int:
        return self.format.bits - self.low_bits

    @property
    def sizes(self) -> list[int]:
        """A superblock's bytes in each plane."""
        stored_as, eights = self.format, self.format.values // 8
        factors = stored_as.blocks * stored_as.factor_count
        return [eights * self.low_bits, eights * self.high_bits, factors, stored_as.float_bytes]

    def of(self, data: Tensor, rows: int) -> list[Tensor]:
        """Each as uint8 [rows, superblocks, bytes]."""
        count = len(data) // sum(self.sizes)
        flat = data.split([count * size for size in self.sizes])
        return [plane.view(rows, count // rows, size) for plane, size in zip(flat, self.sizes, strict=True)]

    @property
    def joined(self) -> BlockFormat:
        """One superblock's share of the planes, end to end."""
        stored_as, width = self.format, self.high_bits
        high, factors, floats, end = accumulate(self.sizes)

        def place_high(index: int) -> tuple[int, int]:
            word, shift = divmod((index // 8 * 2 + index % 2) * width, 8)
            return high + 4 * word + index % 8 // 2, shift

        pieces = (runs(0, self.low_bits, run=1), *[Bits(width, place_high)] * (width > 0))
        codes = replace(stored_as.codes, pieces=pieces)
        return replace(relocated(stored_as, codes, floats, factors, stored_as.factor_count), block_bytes=end)


def lay_out(canonical: Tensor, stored_as: Format) -> Matrix:
    rows, columns = len(canonical), columns_of(canonical, stored_as)
    if not isinstance(stored_as, BlockFormat):
        return Matrix(rows, columns, stored_as, canonical.contiguous())
    layout, superblocks = Planes(stored_as), canonical.unflatten(1, (-1, stored_as.block_bytes))
    data = canonical.new_empty(rows * superblocks.shape[1] * sum(layout.sizes))
    for slab, *planes in _slabs(superblocks, *layout.of(data, rows)):
        for plane, share in zip(planes, _moved(slab, layout, into_planes=True).split(layout.sizes, 2), strict=True):
            plane.copy_(share)
    is_finite = stored_as.code_dtype is not None and _is_finite(layout.of(data, rows)[0], stored_as.code_dtype)
    return Matrix(rows, columns, stored_as, data, is_finite_float8=is_finite)


def canonical(matrix: Matrix) -> Tensor:
    if not isinstance(stored_as := matrix.format, BlockFormat):
        return matrix.data
    layout = Planes(stored_as)
    superblocks = matrix.data.new_empty(matrix.rows, matrix.columns // stored_as.values, stored_as.block_bytes)
    for slab, *planes in _slabs(superblocks, *layout.of(matrix.data, matrix.rows)):
        slab.copy_(_moved(torch.cat(planes, 2), layout, into_planes=False))
    return superblocks.flatten(1)


def _is_finite(codes: Tensor, dtype: torch.dtype) -> bool:
    largest = torch.tensor(torch.finfo(dtype).max, device="cpu").to(dtype).view(torch.uint8)
    return all(int((slab & 0x7F).max()) <= largest for (slab,) in _slabs(codes))


def _slabs(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    height = ceil_div(_BYTES_AT_ONCE, tensors[0][0].numel())
    return list(zip(*(tensor.split(height) for tensor in tensors), strict=True))


def _moved(source: Tensor, layout: Planes, into_planes: bool) -> Tensor:
    result, rounds = _recipe(layout, into_planes, source.device)
    for places, right, left, mask in rounds:
        result = result ^ (source.index_select(2, places) >> right << left & mask)
    return result


@cache
def _recipe(layout: Planes, into_planes: bool, device: torch.device) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
    """Each byte's flips, and rounds in which each byte takes some bits from one other."""
    source, target = (layout.format, layout.joined) if into_planes else (layout.joined, layout.format)
    source_bytes, target_bytes = ([Unit(i, 1) for i in range(form.block_bytes)] for form in (source, target))
    by_byte = recipes(source, source_bytes, target, target_bytes).values()
    takings = (
        [(unit.offset, max(-shift, 0), max(shift, 0), mask) for (unit, shift), mask in recipe.masks.items()]
        for recipe in by_byte
    )
    rounds = torch.tensor(list(zip_longest(*takings, fillvalue=(0, 0, 0, 0))), device=device).mT.contiguous()
    flips = torch.tensor([recipe.flip for recipe in by_byte], dtype=torch.uint8, device=device)
    return flips, [(one[0], *one[1:].to(torch.uint8)) for one in rounds]

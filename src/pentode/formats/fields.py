"""Where a block format keeps its numbers.

Places are plain arithmetic on an index, so they serve Python's integers, tensors, and a backend's symbols alike.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from operator import add
from typing import Any


@dataclass(frozen=True)
class Bits:
    """Some adjacent bits of each of a superblock's integers."""

    width: int
    place: Callable[[Any], tuple[Any, Any]]  # an integer's index -> the byte, and the shift within it

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1


def runs(offset: int, width: int, run: int) -> Bits:
    """The first `run` integers are in the lowest bits of so many bytes, the next `run` in the bits above, and so on."""
    per_byte = 8 // width
    return Bits(width, lambda i: (i // (run * per_byte) * run + i % run + offset, i // run % per_byte * width))


@dataclass(frozen=True)
class Integers:
    """Each is `(its bits ^ flip) - zero`."""

    pieces: tuple[Bits, ...]  # the lowest bits first
    zero: int = 0
    flip: int = 0

    @property
    def width(self) -> int:
        return sum(piece.width for piece in self.pieces)

    def by_first_bit(self) -> list[tuple[int, Bits]]:
        return list(zip(accumulate((piece.width for piece in self.pieces), initial=0), self.pieces, strict=False))

    def assemble(self, read: Callable[[Bits], Any]) -> Any:
        pieces = (read(piece) * 2**first for first, piece in self.by_first_bit())  # a GPU has one instruction for each
        return (reduce(add, pieces) ^ self.flip) - self.zero


def signed_bytes(offset: int) -> Integers:
    return Integers((runs(offset, width=8, run=16),), zero=128, flip=128)


@dataclass(frozen=True)
class Coefficient:
    """A float that serves a whole superblock, times any factor that each group has."""

    offset: int
    factors: Integers | None = None
    is_negated: bool = False

"""The operands of attention's two matmuls: float32, or pairs of 16-bit integers, which multiply twice as fast."""

import math
from typing import NamedTuple

from pentode.backends.cpu.integer_tiles import add_word_products
from pentode.backends.cpu.ir import F32, I16, I32, Operand, Value, Variable, constant, loop, maximum, pinned, select
from pentode.backends.cpu.maths import fma, round_to_integer, sqrt
from pentode.backends.cpu.pointer import Pointer, local

KEYS = 96  # in a block; a multiple of every tile's height


class BlockScales(NamedTuple):
    scores: Operand
    outputs: Pointer | None  # for each dimension


class Floats:
    """Rows have `size` values, a power of two."""

    dtype = F32
    packing = 1  # values in a lane

    def __init__(self, size: int) -> None:
        self._size = size

    def query(self, values: Value) -> tuple[Value, Operand]:
        """Its lanes, and their scale."""
        return values, 1.0

    def round_block(self, keys: Pointer, values: Pointer, count: Value) -> BlockScales:
        """In place. Afterwards a row of `values` is for `packing` keys."""
        return BlockScales(1.0, None)

    def weights(self, of_keys: list[Value]) -> Value:
        """Those of `packing` keys, as one vector."""
        return of_keys[0]

    def add_products(self, total: Value, a: Value, b: Value) -> Value:
        return pinned(fma(a, b, total))


class Words(Floats):
    """Each operand is scaled by its Euclidean length, so by Cauchy and Schwarz no sum can overflow.

    A query has its own scale, a block's keys share one, and its values have one for each dimension. A weight is at
    most 1. So an outlier takes bits from its neighbours, and `were_too_coarse` tells when it took too many.
    """

    dtype = I32
    packing = 2
    _LENGTH = 32700  # of a query or a key, with room for rounding
    _ONE = 2**14  # as a weight
    _COLUMN_LENGTH = 0.99 * 2**31 / (_ONE * math.sqrt(KEYS))
    _MOST_PRODUCT = 512.0  # of a query's length and a key's, at which a score errs by about 0.005
    _MOST_SPREAD = 16  # of a block's longest value over their geometric mean

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._longest_query, self._coarse_blocks = Variable(constant(0, I32)), Variable(constant(0, I32))

    @property
    def were_too_coarse(self) -> Value:
        return self._coarse_blocks.value > 0

    def query(self, values: Value) -> tuple[Value, Operand]:
        self._longest_query.value = maximum(squares := _squares(values), self._longest_query.value)
        factor, scale = _scaling(squares.view(F32), self._LENGTH)
        return round_to_integer(values * factor).to(I16).view(I32), scale

    def round_block(self, keys: Pointer, values: Pointer, count: Value) -> BlockScales:
        size, columns = self._size, Variable(constant(0, F32, self._size))
        longest_key, longest_value, logarithms = (Variable(constant(0, I32)) for _ in range(3))
        for index in loop(0, count):
            key, value = keys.row(index).load(size), values.row(index).load(size)
            longest_key.value = maximum(_squares(key), longest_key.value)
            longest_value.value = maximum(squares := _squares(value), longest_value.value)
            logarithms.value += squares >> 23
            columns.value = fma(value, value, columns.value)
        is_fine = (
            (longest_key.value.view(F32) * self._longest_query.value.view(F32) <= self._MOST_PRODUCT**2)
            & (longest_value.value.view(F32) < 1e36)
            & ((longest_value.value >> 23) - logarithms.value // count.to(I32) <= 2 * int(math.log2(self._MOST_SPREAD)))
        )
        self._coarse_blocks.value += select(is_fine, constant(0, I32), 1)
        key_factor, key_scale = _scaling(longest_key.value.view(F32), self._LENGTH)
        factors, scales = _scaling(columns.value, self._COLUMN_LENGTH)
        for index in loop(0, count):
            keys.row(index).view(I16).store(round_to_integer(keys.row(index).load(size) * key_factor))
        for index in loop(0, count, 2):  # a spare key's weight is 0, which cancels any integer
            values.row(index // 2).view(I32).store(
                _paired([values.row(index + i).load(size) * factors for i in (0, 1)])
            )
        outputs = local(F32, size)
        outputs.store(scales * (1 / self._ONE))
        return BlockScales(key_scale, outputs)

    def weights(self, of_keys: list[Value]) -> Value:
        return _paired([weights * float(self._ONE) for weights in of_keys])

    def add_products(self, total: Value, a: Value, b: Value) -> Value:
        return pinned(add_word_products(total, a.view(I16), b.view(I16)))


def _squares(row: Value) -> Value:
    """The bits of their sum. They order as it does, but with NaN on top."""
    return abs((row * row).sum()).view(I32)


def _scaling(squares: Value, wanted: float) -> tuple[Value, Value]:
    """The factor that gives a vector that length, and the scale that undoes it."""
    scale = sqrt(squares) * (1 / wanted)
    return select(squares > 1e-30, 1.0 / scale, 0.0), scale


def _paired(halves: list[Value]) -> Value:
    low, high = map(round_to_integer, halves)
    return low & 0xFFFF | high << 16

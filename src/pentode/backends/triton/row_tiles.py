"""How the rows of a formula that reduces along them are shared out among programs and threads."""

from typing import NamedTuple

from pentode.backends.loops import Loop, Tile
from pentode.backends.triton.tile_source import vector_length
from pentode.core.sizes import next_power_of_two
from pentode.formula.shapes import LONGEST_AXIS

_RESIDENT_COLUMNS = 2**14


class Blocking(NamedTuple):
    """The part of a tile that is in registers at one time."""

    rows: int
    columns: int
    warps: int
    stages: int = 1  # blocks that are on their way from memory, where a tile has several


def row_tiling(loop: Loop, sizes: tuple[int, ...]) -> Tile:
    """A sum down the columns leaves a row of partials for each tile, so its tiles are taller."""
    if sizes[-1] > _RESIDENT_COLUMNS:
        return Tile(8 if _sums_columns(loop) else 1, LONGEST_AXIS)
    columns = max(next_power_of_two(sizes[-1]), 8)
    rows = max(2**10 // columns, 1)
    if _sums_columns(loop):
        rows *= 32 if sizes[-2] >= 2**13 * rows else 8
    return Tile(rows, columns)


def blocking_of(loop: Loop, tile: Tile, is_aligned: bool) -> Blocking:
    if tile.columns > _RESIDENT_COLUMNS:
        return Blocking(tile.rows, 32 * 8 * (vector_length(loop) if is_aligned else 2) * max(4 // tile.rows, 1), 8)
    rows = max(2**10 // tile.columns, 1)
    return Blocking(rows, tile.columns, min(rows * tile.columns // 512, 16))


def _sums_columns(loop: Loop) -> bool:
    return any(access.by_column and access.summed[-2] for access in loop.outputs)

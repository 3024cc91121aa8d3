"""How the rows of a formula that reduces along them are shared out among programs and threads.

The sizes are the best of sweeps on an H100 and an H200.
"""

from functools import cache
from typing import NamedTuple

from pentode.backends.loops import Loop, Tile
from pentode.backends.triton.tile_source import vector_length
from pentode.core.sizes import ceil_div, next_power_of_two
from pentode.formula.expression import walk
from pentode.formula.rows import COSTLY, Rows
from pentode.formula.shapes import LONGEST_AXIS

_CACHED_COLUMNS = 2**15  # of a row on each SM, that the caches keep from one sweep to the next
_LONG_PRIMITIVES = COSTLY - {"rough_exp"} | {"divide", "sqrt"}
_STAGED_BYTES = 2**14
_FEW_TILES = 128  # which would leave SMs idle


class Blocking(NamedTuple):
    """The part of a tile that is in registers at one time."""

    rows: int
    columns: int
    warps: int
    is_resident: bool = False  # it has whole rows
    stages: int = 1  # blocks that are on their way through shared memory


def row_tiling(loop: Loop, sizes: tuple[int, ...]) -> Tile:
    """A tile is taller than a block where its rows share something: a row of partial sums, or 16-bit weights."""
    rows, columns = sizes[-2], max(next_power_of_two(sizes[-1]), 8)
    if columns > _most_resident(loop):
        return Tile(8 if _sums_columns(loop) else 1, LONGEST_AXIS if columns > _CACHED_COLUMNS else max(columns, 2**14))
    blocks = rows // (height := _resident_rows(loop, columns))
    if _sums_columns(loop):
        return Tile(height * (64 if blocks >= 2**15 else 16 if blocks >= 2**13 else 8), columns)
    shares_weights = _has_weights(loop) and _writes_columns(loop) and vector_length(loop) > 4
    return Tile(height * (16 if shares_weights and blocks >= 2**15 else 1), columns)


def blocking_of(loop: Loop, tile: Tile, is_aligned: bool, cluster: int) -> Blocking:
    vector = vector_length(loop) if is_aligned else 2
    column_bytes = sum(x.itemsize for x in loop.inputs if x.by_row and x.by_column)
    if tile.columns <= _most_resident(loop):
        elements = (rows := _resident_rows(loop, tile.columns)) * tile.columns
        warps = max(tile.columns // (32 * _per_thread(loop)), 1)
        is_staged = is_aligned and rows < tile.rows and elements * column_bytes <= _STAGED_BYTES
        return Blocking(rows, tile.columns, warps, True, 3 if is_staged else 1)
    if tile.rows > 1:  # each thread has all the rows of its columns
        return Blocking(tile.rows, 32 * 8 * vector, 8)
    is_narrow, most = vector > 4, _per_thread(loop)
    if not _writes_columns(loop):  # nothing is read again, so programs may be small and many
        warps, most = 2 if tile.columns <= _CACHED_COLUMNS else 8, min(most, 16)
    elif cluster > 1:  # several on each SM, so that one works while another waits for its cluster
        warps = 8 if is_narrow else 16
    elif tile.columns < _CACHED_COLUMNS:
        warps, most = 8 if is_narrow else 16, min(most, 16)
    else:  # large, so that few rows are in the caches at a time
        warps = 16 if is_narrow and column_bytes <= 2 else 32
    return Blocking(1, 32 * warps * max(min(4 * vector, most), vector), warps)


def cluster_size(loop: Loop, tiles: int, columns: int, is_aligned: bool, most: int) -> int:
    """How many programs share each row: so that it stays in the caches, or so that a few rows fill the card."""
    gains = tiles < _FEW_TILES or (is_aligned and _writes_columns(loop) and not _sums_columns(loop))
    if not gains or any(x in loop.inputs and not x.by_column for x in loop.outputs):  # which another might yet read
        return 1
    return min(next_power_of_two(ceil_div(columns, _CACHED_COLUMNS)), most)


def _most_resident(loop: Loop) -> int:
    """A row that is only reduced gains nothing by staying in registers."""
    return 2**13 if _writes_columns(loop) else 2**10


def _resident_rows(loop: Loop, columns: int) -> int:
    return max(32 * _per_thread(loop) * (1 if _writes_columns(loop) else 2) // columns, 1)


@cache
def _per_thread(loop: Loop) -> int:
    """Many elements, to outweigh the work for each row. A long formula would then spill, and be slow to compile."""
    varying = Rows(frozenset(x.name for x in loop.inputs if x.by_column), frozenset()).varying(loop.formula.values)
    work = sum(16 if x.primitive in _LONG_PRIMITIVES else 1 for x in varying.intersection(walk(loop.formula.values)))
    return 32 if work <= 48 else 16 if work <= 96 else 8


def _has_weights(loop: Loop) -> bool:
    return any(x.by_column and not (x.by_row or x.is_position) for x in loop.inputs)


def _writes_columns(loop: Loop) -> bool:
    return any(access.by_column for access in loop.outputs)


def _sums_columns(loop: Loop) -> bool:
    return any(access.by_column and access.summed[-2] for access in loop.outputs)

"""Grouped int8 to floats. A tile is no taller than a group, so each of its columns has two scales at most."""

import triton
import triton.language as tl
from torch import Tensor

from pentode.backends.triton.common import store_rounded
from pentode.backends.triton.launch import Launch, rows_of
from pentode.core.sizes import ceil_div, next_power_of_two

# Of a tile. Where groups are short, 8 rows spend so long on their scales that an H200 reaches 68% of a copy, not 94%.
_ROWS, _ELEMENTS = 32, 8192


def dequantize_launches(codes: Tensor, scales: Tensor, out: Tensor) -> list[Launch]:
    (groups, matrices), columns = scales.shape, codes.shape[1]
    rows = len(codes) // matrices
    run = rows * columns // groups
    height = min(_ROWS, next_power_of_two(min(run, rows) + 1) // 2)
    width = min(_ELEMENTS // height, 1024)
    sizes = {"matrices": matrices, "rows": rows, "columns": columns, "run": run}
    tile = {"ROWS": height, "COLUMNS": width, "STRADDLES": bool(rows % height or run % height)}
    arguments = dict(
        rows_of(codes=codes) | sizes | tile,
        scales=scales,
        out=out,
        IS_WIDE=(rows + height) * (columns + width) >= 2**31,
    )
    programs = matrices * ceil_div(rows, height) * ceil_div(columns, width)
    return [Launch(dequantize, (programs,), arguments, is_exact=True)]


@triton.jit(do_not_specialize=["matrices", "rows", "run"])
def dequantize(
    codes: tl.tensor,
    codes_stride: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    run: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRADDLES: tl.constexpr,
    IS_WIDE: tl.constexpr,
) -> None:
    across, down = tl.cdiv(columns, COLUMNS), tl.cdiv(rows, ROWS)
    strip, column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    matrix, top, row = (strip // down).to(tl.int64), strip % down * ROWS, tl.arange(0, ROWS)[:, None]
    first_row, inside = matrix * rows + top, (row < rows - top) & (column < columns)[None, :]
    tile = tl.load(codes + (first_row + row) * codes_stride + column[None, :], mask=inside)

    place = column.to(tl.int64 if IS_WIDE else tl.int32) * rows + top  # of each column's top, in column-major order
    group = place // run
    own = scales + group.to(tl.int64) * matrices + matrix
    scale = tl.load(own, mask=column < columns)[None, :]
    if STRADDLES:
        left = run - place % run
        following = tl.load(own + matrices, mask=(column < columns) & (left < tl.minimum(rows - top, ROWS)))
        scale = tl.where(row < left[None, :], scale, following[None, :])
    store_rounded(out + (first_row + row) * columns + column[None, :], tile.to(tl.float32) * scale, inside)

"""A linear step of many rows on the matrix units: round the rows to bands of 32, then sweep those over the panels.

The first band to meet a panel decodes it to bfloat16, a few blocks ahead of its own matmuls, which run meanwhile.
"""

from math import sqrt

from torch import Tensor

from pentode.backends.cpu import amx
from pentode.backends.cpu.amx_weights import write_operand
from pentode.backends.cpu.ir import BF16, F32, I8, Value, loop, minimum, select, share, when
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.linear import finish, input_arguments, matmul_arguments, output_width
from pentode.backends.cpu.norm import copied, row_blocks, rows_per_chunk
from pentode.backends.cpu.panels import StoredPanels
from pentode.backends.cpu.pointer import Pointer, local
from pentode.backends.fields import uses_only
from pentode.core.sizes import ceil_div
from pentode.formats import BLOCK
from pentode.formula import Formula
from pentode.ir.plan import Linear

FEWEST_ROWS = 12  # for fewer, decoding costs more than the integer tile's matmuls
_BANDS_IN_L2 = 2**20  # bytes that a chunk reuses for each of its panels
_PANELS_PER_BAND = 3  # in a thread's share, all of which it must fetch. From 1.5 to 8 measure alike.
_CHUNKS_PER_THREAD = 8
_LEAD = 2  # blocks. The matrix units cannot load what is still on its way to the cache.
_RING = 4  # blocks that a lone band decodes into, so that they stay in L1
_FETCH_BYTES, _FETCH_RUN = 4096, 256


def accepts(step: Linear) -> bool:
    """With enough rows."""
    known = "x weight out norm epilogue precision fine_input bias normed"
    if not uses_only(step, known) or not uses_only(step.norm, "weight epsilon bias"):
        return False
    return step.weight.has_integer_codes or step.weight.format == step.precision == BF16


def bands_shape(rows: int, columns: int) -> tuple[int, int]:
    return ceil_div(rows, amx.SIDE), ceil_div(columns, BLOCK) * amx.OPERAND_BYTES


def amx_tasks(step: Linear, layout: StoredPanels, bands: Tensor, threads: int) -> list[Task]:
    (rows, columns), (count, band_bytes), panels = step.x.shape, bands.shape, len(step.weight.data)
    balanced = round(sqrt(count * panels / threads / _PANELS_PER_BAND))
    groups = ceil_div(count, min(max(_BANDS_IN_L2 // max(band_bytes, 1), 4), max(balanced, 2)))
    chunk_bands, chunk_panels = ceil_div(count, groups), ceil_div(panels * groups, _CHUNKS_PER_THREAD * threads)
    written_rows = min(rows_per_chunk(columns), ceil_div(rows, threads))
    return [
        write_bands.task(ceil_div(rows, written_rows), **input_arguments(step), bands=bands, chunk_rows=written_rows),
        multiply_bands.task(
            ceil_div(count, chunk_bands) * ceil_div(panels, chunk_panels),
            scratch_bytes=band_bytes,
            **matmul_arguments(step),
            bands=bands,
            chunk_rows=chunk_bands * amx.SIDE,
            chunk_panels=chunk_panels,
            layout=layout,
        ),
    ]


@kernel
def write_bands(
    chunk: Chunk,
    x: Pointer,
    norm_weight: Pointer | None,
    norm_bias: Pointer | None,
    epsilon: Value,
    normed: Pointer | None,
    bands: Pointer,
    rows: Value,
    columns: Value,
    chunk_rows: Value,
) -> None:
    for row in share(chunk.index, chunk_rows, rows):
        first = bands.row(row // amx.SIDE).view(BF16) + row % amx.SIDE * BLOCK
        blocks = row_blocks(x.row(row), columns, norm_weight, norm_bias, epsilon)
        for offset, values, _ in copied(blocks, normed and normed.row(row)):
            (first + offset * amx.SIDE).store(values)


@kernel
def multiply_bands(
    chunk: Chunk,
    bands: Pointer,
    weights: Pointer,
    bias: Pointer | None,
    out: Pointer,
    rows: Value,
    blocks: Value,
    panels: Value,
    out_columns: Value,
    chunk_rows: Value,
    chunk_panels: Value,
    layout: StoredPanels,
    epilogue: Formula,
) -> None:
    chunks_across = (panels + chunk_panels - 1) // chunk_panels
    first_row = chunk.index // chunks_across * chunk_rows
    end_row, width = minimum(first_row + chunk_rows, rows), output_width(layout, epilogue)
    decoded, products = chunk.scratch.view(I8, amx.OPERAND_BYTES), local(F32, amx.SIDE, amx.SIDE)
    wrap = select(end_row - first_row > amx.SIDE, -1, _RING - 1)
    # Other cores have just written a lone band, and the matrix units' own loads would wait for a few lines at a time.
    with when((rows <= amx.SIDE) & chunk.turn.equals(0)):
        for offset in loop(0, bands.stride, _FETCH_RUN):
            (bands + offset).prefetch(_FETCH_RUN, level=2)
    with amx.configured():
        for panel in share(chunk.index % chunks_across, chunk_panels, panels):
            for row in loop(first_row, end_row, amx.SIDE):
                band, height = bands.row(row // amx.SIDE).view(I8, amx.OPERAND_BYTES), minimum(end_row - row, amx.SIDE)
                results = out.row(row) + panel * width
                amx.clear()
                with when(row.equals(first_row)):
                    for index in loop(0, blocks + _LEAD):
                        with when(index >= _LEAD):
                            amx.accumulate(band.row(index - _LEAD), decoded.row(index - _LEAD & wrap))
                        _fetch_row(results, index, width)
                        with when(index < blocks):
                            block = layout.block(weights.row(panel), index)
                            (block.start + _FETCH_BYTES).prefetch(layout.block_bytes, level=2)
                            write_operand(layout, block, decoded.row(index & wrap))
                with when(row > first_row):
                    for index in loop(0, blocks):
                        amx.accumulate(band.row(index), decoded.row(index))
                        _fetch_row(results, index, width)
                amx.store(products)
                finish(products, height, layout, panel, epilogue, out.row(row), out_columns, bias)


def _fetch_row(results: Pointer, block: Value, width: int) -> None:
    """One with each block: all at once, they would hold up the matrix units' own loads."""
    results.row(minimum(block, amx.SIDE - 1)).prefetch(width * results.dtype.itemsize, level=2)

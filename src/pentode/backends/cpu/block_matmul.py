"""`ggml_gemm`: the tiles of a linear step, over panels that are gathered from the raw blocks into the cache."""

import torch

from pentode.backends.cpu.integer_tiles import IntegerTile
from pentode.backends.cpu.ir import F16, I16, I32, I64, Value, loop, minimum, share
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.linear import Sweep, finish, records_shape, share_out
from pentode.backends.cpu.norm import rows_per_chunk
from pentode.backends.cpu.panels import VECTORS, Panels
from pentode.backends.cpu.pointer import CACHE_LINE, Pointer, local
from pentode.backends.work import BlockMatmul
from pentode.core.sizes import ceil_div, round_up
from pentode.formats import BLOCK, Q4_0, Q8_1
from pentode.formula import epilogues


def block_matmul_tasks(work: BlockMatmul, tile: IntegerTile, threads: int) -> list[Task]:
    (batch, rows, n), columns = work.out.shape, Q4_0.values_in(work.b.shape[2])
    records = work.a.new_empty(records_shape(batch * rows, columns, tile), dtype=torch.int8)
    panels, blocks = ceil_div(n, tile.panels.rows), columns // BLOCK
    chunk_rows, chunk_panels = share_out(rows, records.shape[1], panels, tile, ceil_div(threads, batch))
    return [
        copy_records.task(
            ceil_div(batch * rows, rows_per_chunk(columns)),
            a=work.a,
            a_stride=work.a.stride(1),
            records=records,
            rows=rows,
            all_rows=batch * rows,
            blocks=blocks,
            chunk_rows=rows_per_chunk(columns),
            tile=tile,
        ),
        multiply_blocks.task(
            batch * ceil_div(rows, chunk_rows) * ceil_div(panels, chunk_panels),
            scratch_bytes=sum(form.panel_bytes(columns) for form in (tile.staging, tile.panels) if form),
            records=records,
            b=work.b,
            b_stride=work.b.stride(1),
            sharers=batch // len(work.b),
            out=work.out.view(-1, n),
            rows=rows,
            blocks=blocks,
            n=n,
            chunk_rows=chunk_rows,
            chunk_panels=chunk_panels,
            tile=tile,
        ),
    ]


@kernel
def copy_records(
    chunk: Chunk,
    a: Pointer,
    a_stride: Value,
    records: Pointer,
    rows: Value,
    all_rows: Value,
    blocks: Value,
    chunk_rows: Value,
    tile: IntegerTile,
) -> None:
    for row in share(chunk.index, chunk_rows, all_rows):
        start = a.row(row // rows) + row % rows * a_stride
        for index in loop(0, blocks):
            block = start + index * Q8_1.block_bytes
            codes = (block + Q8_1.header_bytes).load(BLOCK).to(I32)
            tile.write_codes(codes, block.view(F16)[0], records.row(row) + index * tile.record_bytes)


@kernel
def multiply_blocks(
    chunk: Chunk,
    records: Pointer,
    b: Pointer,
    b_stride: Value,
    sharers: Value,
    out: Pointer,
    rows: Value,
    blocks: Value,
    n: Value,
    chunk_rows: Value,
    chunk_panels: Value,
    tile: IntegerTile,
) -> None:
    width = tile.panels.rows
    panels = (n + width - 1) // width
    across, down = (panels + chunk_panels - 1) // chunk_panels, (rows + chunk_rows - 1) // chunk_rows
    matrix, top = chunk.index // across // down, chunk.index // across % down * chunk_rows
    first_row, height = matrix * rows + top, minimum(chunk_rows, rows - top)
    weights, sweep = (
        b.row(matrix // sharers).view(b.dtype, b_stride),
        Sweep(tile, records.row(first_row), height, blocks),
    )
    gathered = chunk.scratch + blocks * (tile.staging.block_bytes if tile.staging else 0)
    for panel in share(chunk.index % across, chunk_panels, panels):
        first, following = panel * width, weights.row((panel + 1) * width)
        _gather(weights.row(first), n - first, following, blocks, tile.panels, gathered)
        products = sweep.many_rows(gathered, following, out.row(first_row) + first, chunk.scratch)
        finish(products, height, tile.panels, panel, epilogues.plain, out.row(first_row), n)


def _gather(raw: Pointer, count: Value, following: Pointer, blocks: Value, panels: Panels, into: Pointer) -> None:
    """Make a panel of the first rows, repeating the last of `count`. Meanwhile fetch what the sweep will not."""
    offsets, lanes = local(I64, panels.rows), panels.lanes
    for row in loop(0, panels.rows):
        offsets[row] = minimum(row, count - 1) * raw.stride
    swept = Sweep.prefetched_by_tile(panels)
    portion = round_up(max(panels.block_bytes - swept, 0), CACHE_LINE)
    for index in loop(0, blocks):
        (following + blocks * swept + index * portion).prefetch(portion)
        block = panels.block(into, index)
        for first in range(0, VECTORS * lanes, lanes):
            sources = [raw + index * Q4_0.block_bytes + offsets[first + lane] for lane in range(lanes)]
            words = _transposed([(source + Q4_0.header_bytes).view(I32).load(4) for source in sources])
            for word, vector in enumerate(words):
                (block.start.view(I32, panels.rows).row(word) + first).store(vector)
            for lane, source in enumerate(sources):
                block.floats.view(I16)[first + lane] = source.view(I16)[0]


def _transposed(rows: list[Value]) -> list[Value]:
    """Rows of four words, as four vectors. No shuffle takes a word out of its 128 bits."""

    def zipped(a: Value, b: Value, picks: tuple[int, ...]) -> Value:
        count = len(rows)
        return a.shuffle((start + pick % 4 + pick // 4 * count for start in range(0, count, 4) for pick in picks), b)

    a, b, c, d = (Value.joined(rows[first::4]) for first in range(4))
    pairs = [(zipped(a, b, picks), zipped(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [zipped(*pair, picks) for pair in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]

"""A linear step as two tasks: write the activations' records, then sweep tiles over the panels."""

from collections.abc import Callable

from torch import Tensor

from pentode.backends.cpu.ir import F32, Value, Variable, loop, minimum, repeat_while, share, vector, when
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.maths import RULES
from pentode.backends.cpu.norm import row_blocks, rows_per_chunk
from pentode.backends.cpu.panels import Panels
from pentode.backends.cpu.pointer import CACHE_LINE, Pointer, local
from pentode.backends.cpu.tiles import Sums, Tile, zero_sums
from pentode.backends.plan import Linear
from pentode.core.sizes import ceil_div, round_up
from pentode.formats import BLOCK
from pentode.formula import Formula, epilogues

_MOST_ROWS = 192  # in a chunk
_RECORDS_IN_L2 = 2**18  # bytes of activations that a chunk reuses for each of its panels
_MANY_ROWS = 8  # from here on, arithmetic outweighs the wait for the weights
_STREAM_AHEAD = 2048  # bytes
_TILES_TO_PREFETCH = 4  # with many rows, this many tiles share the fetching of the next panel


def records_shape(step: Linear, tile: Tile) -> tuple[int, int]:
    # An odd number of lines, so that a tile's rows fall in different sets of the cache.
    lines = ceil_div(ceil_div(step.weight.columns, BLOCK) * tile.record_bytes, CACHE_LINE) | 1
    return len(step.x), lines * CACHE_LINE


def linear_tasks(step: Linear, tile: Tile, records: Tensor, threads: int) -> list[Task]:
    rows, columns = step.x.shape
    blocks, panels = ceil_div(columns, BLOCK), len(step.weight.data)
    fitting = min(_MOST_ROWS, max(_RECORDS_IN_L2 // records.shape[1], 48)) // tile.height * tile.height
    row_groups = ceil_div(rows, fitting)
    chunk_rows = round_up(ceil_div(rows, row_groups), tile.height)
    # Few rows stream the weights, best in one long run a thread. Many rows need small chunks to share out evenly.
    chunk_panels = ceil_div(panels, threads if rows < _MANY_ROWS else ceil_div(8 * threads, row_groups))
    return [
        write_records.task(
            ceil_div(rows, rows_per_chunk(columns)),
            x=step.x,
            norm_weight=step.norm.weight if step.norm else None,
            epsilon=step.norm.epsilon if step.norm else 0.0,
            records=records,
            rows=rows,
            columns=columns,
            chunk_rows=rows_per_chunk(columns),
            tile=tile,
        ),
        multiply.task(
            ceil_div(rows, chunk_rows) * ceil_div(panels, chunk_panels),
            scratch_bytes=blocks * tile.staged_bytes,
            multiply_adds=rows * columns * step.weight.rows,
            records=records,
            weights=step.weight.data,
            out=step.out,
            rows=rows,
            blocks=blocks,
            panels=panels,
            out_columns=step.out.shape[1],
            chunk_rows=chunk_rows,
            chunk_panels=chunk_panels,
            tile=tile,
            epilogue=step.epilogue,
        ),
    ]


@kernel
def write_records(
    chunk: Chunk,
    x: Pointer,
    norm_weight: Pointer | None,
    epsilon: Value,
    records: Pointer,
    rows: Value,
    columns: Value,
    chunk_rows: Value,
    tile: Tile,
) -> None:
    for row in share(chunk.index, chunk_rows, rows):
        for offset, values, _ in row_blocks(x.row(row), columns, norm_weight, epsilon):
            tile.write_record(values, records.row(row) + offset // BLOCK * tile.record_bytes)


@kernel
def multiply(
    chunk: Chunk,
    records: Pointer,
    weights: Pointer,
    out: Pointer,
    rows: Value,
    blocks: Value,
    panels: Value,
    out_columns: Value,
    chunk_rows: Value,
    chunk_panels: Value,
    tile: Tile,
    epilogue: Formula,
) -> None:
    chunks_across = (panels + chunk_panels - 1) // chunk_panels
    first_row = chunk.index // chunks_across * chunk_rows
    height = minimum(chunk_rows, rows - first_row)
    products = local(F32, _MOST_ROWS, tile.panels.rows)
    sweep = _Sweep(tile, records.row(first_row), height, blocks, products)
    for index in share(chunk.index % chunks_across, chunk_panels, panels):
        with when(height < _MANY_ROWS):
            sweep.few_rows(weights.row(index))
        with when(height >= _MANY_ROWS):
            sweep.many_rows(weights.row(index), weights.row(index + 1), chunk.scratch)
        _finish(products, height, tile.panels, index, epilogue, out.row(first_row), out_columns)


class _Sweep:
    """Multiply some rows by one panel, into `products`."""

    def __init__(self, tile: Tile, records: Pointer, height: Value, blocks: Value, products: Pointer) -> None:
        self._tile, self._records, self._height, self._blocks, self._products = tile, records, height, blocks, products

    def few_rows(self, panel: Pointer) -> None:
        block_bytes = self._tile.panels.block_bytes

        def accumulate(row: Value, index: Value, records: list[Pointer], sums: Sums) -> None:
            block = panel + index * block_bytes
            (block + _STREAM_AHEAD).prefetch(block_bytes)
            self._tile.accumulate(block, records, sums)

        self._cover([4, 2, 1], accumulate)

    def many_rows(self, panel: Pointer, next_panel: Pointer, scratch: Pointer) -> None:
        tile, block_bytes = self._tile, self._tile.panels.block_bytes
        if tile.staged_bytes:
            for index in loop(0, self._blocks):
                tile.stage(panel + index * block_bytes, scratch + index * tile.staged_bytes)
        portion = round_up(ceil_div(block_bytes, _TILES_TO_PREFETCH), CACHE_LINE)

        def accumulate(row: Value, index: Value, records: list[Pointer], sums: Sums) -> None:
            turn = minimum(row // tile.height, _TILES_TO_PREFETCH - 1)
            (next_panel + (turn * self._blocks + index) * portion).prefetch(portion)
            if tile.staged_bytes:
                tile.accumulate_staged(scratch + index * tile.staged_bytes, records, sums)
            else:
                tile.accumulate(panel + index * block_bytes, records, sums)

        self._cover([tile.height, 2, 1], accumulate)

    def _cover(self, heights: list[int], accumulate: Callable[[Value, Value, list[Pointer], Sums], None]) -> None:
        """Cover the rows with tiles, the tallest first."""
        tile, done = self._tile, Variable(0)
        for height in heights:
            with repeat_while(lambda height=height: done.value + height <= self._height):  # type: ignore[misc]
                row, sums = done.value, zero_sums(height, tile.isa.lanes)
                starts = [self._records.row(row + i) for i in range(height)]
                for index in loop(0, self._blocks):
                    accumulate(row, index, [start + index * tile.record_bytes for start in starts], sums)
                for i, row_sums in enumerate(sums):
                    tile.panels.store_across(self._products.row(row + i), [total.value for total in row_sums])
                done.value = row + height


def _finish(
    products: Pointer, height: Value, panels: Panels, index: Value, epilogue: Formula, out: Pointer, columns: Value
) -> None:
    """Apply the epilogue to one panel's products."""
    width = panels.rows // 2 if epilogues.is_gated(epilogue) else panels.rows
    first = index * width

    def store_rows(mask: Value | None) -> None:
        for row in loop(0, height):
            product, destination = products.row(row).load(panels.rows), out.row(row) + first
            inputs = {
                "product": product,
                "gate": product.shuffle(range(0, panels.rows, 2)),
                "up": product.shuffle(range(1, panels.rows, 2)),
                "residual": destination.load(width, mask),
            }
            destination.store(epilogue.evaluate(RULES, *(inputs[name] for name in epilogue.inputs)), mask)

    with when(first + width <= columns):
        store_rows(None)
    with when(first + width > columns):
        store_rows(vector(range(width)) < columns - first)

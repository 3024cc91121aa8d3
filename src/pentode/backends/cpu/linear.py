"""A linear step as two tasks: write the activations' records, then sweep tiles over the panels."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from torch import Tensor

from pentode.backends.cpu.fetching import fetching
from pentode.backends.cpu.ir import F32, Value, Variable, as_value, constant, loop, minimum, share, target, vector, when
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.maths import EPILOGUE_RULES
from pentode.backends.cpu.norm import copied, norm_arguments, row_blocks, rows_per_chunk
from pentode.backends.cpu.panels import Panels
from pentode.backends.cpu.pointer import CACHE_LINE, Pointer, local
from pentode.backends.cpu.tiles import Sums, Tile, zero_sums
from pentode.core.sizes import ceil_div, round_up
from pentode.formats import BLOCK
from pentode.formula import Formula, epilogues
from pentode.ir.plan import Linear

_MOST_ROWS = 192  # in a chunk
_RECORDS_IN_L2 = 2**18  # bytes of activations that a chunk reuses for each of its panels
_MANY_ROWS = 8  # from here on, arithmetic outweighs the wait for the weights


def records_shape(rows: int, columns: int, tile: Tile) -> tuple[int, int]:
    # An odd number of lines, so that a tile's rows fall in different sets of the cache.
    lines = ceil_div(ceil_div(columns, BLOCK) * tile.record_bytes, CACHE_LINE) | 1
    return rows, lines * CACHE_LINE


def record_copies(rows: int, threads: int) -> int:
    """With a row or two, each thread writes its own records: that is quicker than waiting for another's."""
    return threads if rows <= 2 else 1


def share_out(rows: int, row_bytes: int, panels: int, tile: Tile, threads: int) -> tuple[int, int]:
    """The rows of records, and the panels, in a chunk."""
    fitting = min(_MOST_ROWS, max(_RECORDS_IN_L2 // row_bytes, 48)) // tile.height * tile.height
    row_groups = ceil_div(rows, fitting)
    # Few rows stream the weights, best in one long run a thread. Many rows need small chunks to share out evenly.
    across = threads if rows < _MANY_ROWS else ceil_div(8 * threads, row_groups)
    return round_up(ceil_div(rows, row_groups), tile.height), ceil_div(panels, across)


def input_arguments(step: Linear) -> dict[str, Any]:
    """For a kernel that rewrites the activations."""
    rows, columns = step.x.shape
    return {"x": step.x, **norm_arguments(step.norm), "normed": step.normed, "rows": rows, "columns": columns}


def matmul_arguments(step: Linear) -> dict[str, Any]:
    """For a kernel that then sweeps them over the panels."""
    rows, columns = step.x.shape
    return {
        "multiply_adds": rows * columns * step.weight.rows,
        "weights": step.weight.data,
        "bias": step.bias,
        "out": step.out,
        "rows": rows,
        "blocks": ceil_div(columns, BLOCK),
        "panels": len(step.weight.data),
        "out_columns": step.out.shape[1],
        "epilogue": step.epilogue,
    }


def linear_tasks(step: Linear, tile: Tile, records: Tensor, threads: int) -> list[Task]:
    """`records` has room for `record_copies` of the rows."""
    (rows, columns), panels = step.x.shape, len(step.weight.data)
    chunk_rows, chunk_panels = share_out(rows, records.shape[1], panels, tile, threads)
    chunks, is_private = ceil_div(rows, chunk_rows) * ceil_div(panels, chunk_panels), len(records) > rows
    written_rows = rows if is_private else min(rows_per_chunk(columns), ceil_div(rows, threads))
    writing = write_records.task(
        chunks if is_private else ceil_div(rows, written_rows),
        scratch_bytes=4 * columns,
        **input_arguments(step),
        records=records,
        all_rows=len(records),
        chunk_rows=written_rows,
        tile=tile,
    )
    return [
        replace(writing, feeds_next=is_private),
        multiply.task(
            chunks,
            scratch_bytes=tile.staging.panel_bytes(columns) if tile.staging else 0,
            **matmul_arguments(step),
            records=records,
            records_apart=rows if is_private else 0,
            chunk_rows=chunk_rows,
            chunk_panels=chunk_panels,
            tile=tile,
        ),
    ]


@kernel
def write_records(
    chunk: Chunk,
    x: Pointer,
    norm_weight: Pointer | None,
    norm_bias: Pointer | None,
    epsilon: Value,
    normed: Pointer | None,
    records: Pointer,
    rows: Value,
    all_rows: Value,
    columns: Value,
    chunk_rows: Value,
    tile: Tile,
) -> None:
    for row in share(chunk.index, chunk_rows, all_rows):
        blocks = row_blocks(x.row(row % rows), columns, norm_weight, norm_bias, epsilon)
        # Of the threads that write records of their own, all but the first leave `normed` alone.
        for offset, values, _ in copied(blocks, normed and normed.row(row).unless(row >= rows, chunk.scratch)):
            tile.write_record(values, records.row(row) + offset // BLOCK * tile.record_bytes)


@kernel
def multiply(
    chunk: Chunk,
    records: Pointer,
    records_apart: Value,
    weights: Pointer,
    bias: Pointer | None,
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
    first_row, first_panel = chunk.index // chunks_across * chunk_rows, chunk.index % chunks_across * chunk_panels
    height, end_panel = minimum(chunk_rows, rows - first_row), minimum(first_panel + chunk_panels, panels)
    sweep = Sweep(tile, records.row(first_row + chunk.index * records_apart), height, blocks)

    def finish_panel(panel: Value, products: Pointer) -> None:
        finish(products, height, tile.panels, panel, epilogue, out.row(first_row), out_columns, bias)

    with when(height < _MANY_ROWS):
        most_streams = fetching(tile.isa).streams
        spacing = (end_panel - first_panel + most_streams - 1) // most_streams
        for panel in loop(first_panel, first_panel + spacing):
            streams = (end_panel - panel + spacing - 1) // spacing
            products = sweep.few_rows(weights.row(panel).view(weights.dtype, spacing * weights.stride), streams)
            for stream in loop(0, streams):
                finish_panel(panel + stream * spacing, products.row(stream * height))
    with when(height >= _MANY_ROWS):
        for panel in loop(first_panel, end_panel):
            destination = out.row(first_row) + panel * output_width(tile.panels, epilogue)
            finish_panel(panel, sweep.many_rows(weights.row(panel), weights.row(panel + 1), destination, chunk.scratch))


class Sweep:
    """Multiply a chunk's rows by whole panels."""

    def __init__(self, tile: Tile, records: Pointer, height: Value, blocks: Value) -> None:
        self._tile, self._records, self._height, self._blocks = tile, records, height, blocks
        self._products = local(F32, _MOST_ROWS, tile.panels.rows)

    def few_rows(self, panels: Pointer, count: Value) -> Pointer:
        """Several panels side by side, a block of each in turn. Returns [panel][row][panel's rows]."""
        tile, block_bytes = self._tile, self._tile.panels.block_bytes
        for row in loop(0, count * self._height):
            self._products.row(row).store(constant(0, F32, tile.panels.rows))
        most_streams, lead, *_ = fetching(tile.isa)
        ahead = [panels.row(minimum(stream, count - 1)) + lead for stream in range(most_streams)]
        portion = block_bytes // most_streams
        for index in loop(0, self._blocks):
            for stream in loop(0, count):
                block = tile.panels.block(panels.row(stream), index)
                products = self._products.row(stream * self._height)
                # Each iteration fetches a little of every stream, so that all of them are always in flight.
                for line, start in product(range(0, portion, CACHE_LINE), ahead):
                    (start + index * block_bytes + stream * portion + line).prefetch(CACHE_LINE)
                for row, height in self._tiles(4):
                    sums = [list(map(Variable, tile.panels.across(products.row(row + i)))) for i in range(height)]
                    tile.accumulate(block, self._records_at(row, height, index), sums)
                    self._store(sums, products.row(row))
        return self._products

    def many_rows(self, panel: Pointer, next_panel: Pointer, destination: Pointer, scratch: Pointer) -> Pointer:
        """One panel, staged if the tile gains by it, while the next one and the output's lines are fetched."""
        tile, portion = self._tile, self.prefetched_by_tile(self._tile.panels)
        if staging := tile.staging:
            for index in loop(0, self._blocks):
                staging.fill(staging.block(scratch, index), tile.panels, tile.panels.block(panel, index))
            tile, panel = replace(tile, panels=staging), scratch
        for row, height in self._tiles(tile.height):
            sums = zero_sums(height, tile.isa.lanes, tile.sums_in_memory)
            part = minimum(row // tile.height, fetching(tile.isa).tiles - 1)
            for i in range(height):
                destination.row(row + i).prefetch(tile.panels.rows * destination.dtype.itemsize)
            for index in loop(0, self._blocks):
                (next_panel + (part * self._blocks + index) * portion).prefetch(portion, fetching(tile.isa).level)
                tile.accumulate(tile.panels.block(panel, index), self._records_at(row, height, index), sums)
            self._store(sums, self._products.row(row))
        return self._products

    @staticmethod
    def prefetched_by_tile(panels: Panels) -> int:
        """The bytes of the next panel that `many_rows` fetches with each block of each tile."""
        return round_up(ceil_div(panels.block_bytes, fetching(target()).tiles), CACHE_LINE)

    def _tiles(self, tallest: int) -> Iterator[tuple[Value, int]]:
        """Cover the rows with tiles, the tallest first: each one's first row and its height."""
        start = as_value(0)
        for height in (tallest, 2, 1):
            end = self._height - (self._height - start) % height
            for row in loop(start, end, height):
                yield row, height
            start = end

    def _records_at(self, row: Value, height: int, index: Value) -> list[Pointer]:
        return [self._records.row(row + i) + index * self._tile.record_bytes for i in range(height)]

    def _store(self, sums: Sums, products: Pointer) -> None:
        for row, row_sums in enumerate(sums):
            self._tile.panels.store_across(products.row(row), [total.value for total in row_sums])


def output_width(panels: Panels, epilogue: Formula) -> int:
    return panels.rows // 2 if epilogues.is_gated(epilogue) else panels.rows


def finish(
    products: Pointer,
    height: Value,
    panels: Panels,
    index: Value,
    epilogue: Formula,
    out: Pointer,
    columns: Value,
    bias: Pointer | None = None,
) -> None:
    """Apply the bias and the epilogue to one panel's products."""
    width = output_width(panels, epilogue)
    first, for_each_output = index * width, panels.rows // width

    def store_rows(mask: Value | None) -> None:
        is_row = None if mask is None else mask.shuffle(lane // for_each_output for lane in range(panels.rows))
        biases = None if bias is None else (bias + index * panels.rows).load(panels.rows, is_row)
        for row in loop(0, height):
            sums, destination = products.row(row).load(panels.rows), out.row(row) + first
            sums = sums if biases is None else sums + biases
            inputs = {
                "product": sums,
                "gate": sums.shuffle(range(0, panels.rows, 2)),
                "up": sums.shuffle(range(1, panels.rows, 2)),
                "residual": destination.load(width, mask),
            }
            (result,) = epilogue.evaluate(EPILOGUE_RULES, *(inputs[name] for name in epilogue.inputs))
            destination.store(result, mask)

    with when(first + width <= columns):
        store_rows(None)
    with when(first + width > columns):
        store_rows(vector(range(width)) < columns - first)

"""Rows of a matrix as floats: the embedding, and the expansion of packed weights."""

from pentode.backends.cpu.ir import F32, Value, minimum, select, share
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.norm import Blocks, norm_arguments, row_blocks
from pentode.backends.cpu.panels import StoredPanels
from pentode.backends.cpu.pointer import Pointer, sweep
from pentode.backends.work import Expansion
from pentode.core.sizes import ceil_div
from pentode.formats import BLOCK
from pentode.ir.plan import Embed


def embed_task(step: Embed, panels: StoredPanels) -> Task:
    positions = step.positions
    return embed.task(
        len(step.ids),
        scratch_bytes=4 * step.table.columns,
        table=step.table.data,
        ids=step.ids,
        scale=float(step.scale),
        position_table=positions and positions.table,
        positions=positions and positions.indices,
        last_position=len(positions.table) - 1 if positions else 0,
        skipped_token=positions.skipped_token if positions else -1,
        **norm_arguments(step.norm),
        out=step.out,
        columns=step.table.columns,
        panels=panels,
    )


@kernel
def embed(
    chunk: Chunk,
    table: Pointer,
    ids: Pointer,
    scale: Value,
    position_table: Pointer | None,
    positions: Pointer | None,
    last_position: Value,
    skipped_token: Value,
    norm_weight: Pointer | None,
    norm_bias: Pointer | None,
    epsilon: Value,
    out: Pointer,
    columns: Value,
    panels: StoredPanels,
) -> None:
    row, sums, position = chunk.index, chunk.scratch.view(F32), None
    token = ids.row(row)[0]
    if positions and position_table:
        index = minimum(positions.row(row)[0], last_position)
        position = position_table.row(select(token.equals(skipped_token), last_position, index))
    for offset, values, mask in _stored_row(table, token, columns, panels):
        scaled = values * scale
        (sums + offset).store(scaled if position is None else scaled + (position + offset).load(BLOCK, mask), mask)
    for offset, values, mask in row_blocks(sums, columns, norm_weight, norm_bias, epsilon):
        (out.row(row) + offset).store(values, mask)


def expand_task(work: Expansion, panels: StoredPanels) -> Task:
    rows, columns = work.out.shape
    sizes = {"first": work.first, "rows": rows, "columns": columns}
    return expand.task(ceil_div(rows, panels.rows), table=work.weights, out=work.out, **sizes, panels=panels)


@kernel
def expand(
    chunk: Chunk, table: Pointer, out: Pointer, first: Value, rows: Value, columns: Value, panels: StoredPanels
) -> None:
    for row in share(chunk.index, panels.rows, rows):
        for offset, values, mask in _stored_row(table, first + row, columns, panels):
            (out.row(row) + offset).store(values, mask)


def _stored_row(table: Pointer, row: Value, columns: Value, panels: StoredPanels) -> Blocks:
    for first, mask in sweep(columns, BLOCK):
        block = panels.block(table.row(row // panels.rows), first // BLOCK)
        yield first, panels.row_values(block, row % panels.rows), mask

"""Rows of a matrix as floats: the embedding, and the expansion of packed weights."""

from pentode.backends.cpu.ir import Value, share
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.panels import StoredPanels
from pentode.backends.cpu.pointer import Pointer, sweep
from pentode.backends.work import Expansion
from pentode.core.sizes import ceil_div
from pentode.formats import BLOCK
from pentode.ir.plan import Embed


def embed_task(step: Embed, panels: StoredPanels) -> Task:
    table = step.table
    return embed.task(len(step.ids), table=table.data, ids=step.ids, out=step.out, columns=table.columns, panels=panels)


@kernel
def embed(chunk: Chunk, table: Pointer, ids: Pointer, out: Pointer, columns: Value, panels: StoredPanels) -> None:
    _copy_row(table, ids.row(chunk.index)[0], out.row(chunk.index), columns, panels)


def expand_task(work: Expansion, panels: StoredPanels) -> Task:
    rows, columns = work.out.shape
    sizes = {"first": work.first, "rows": rows, "columns": columns}
    return expand.task(ceil_div(rows, panels.rows), table=work.weights, out=work.out, **sizes, panels=panels)


@kernel
def expand(
    chunk: Chunk, table: Pointer, out: Pointer, first: Value, rows: Value, columns: Value, panels: StoredPanels
) -> None:
    for row in share(chunk.index, panels.rows, rows):
        _copy_row(table, first + row, out.row(row), columns, panels)


def _copy_row(table: Pointer, row: Value, out: Pointer, columns: Value, panels: StoredPanels) -> None:
    for first, mask in sweep(columns, BLOCK):
        block = panels.block(table.row(row // panels.rows), first // BLOCK)
        (out + first).store(panels.row_values(block, row % panels.rows), mask)

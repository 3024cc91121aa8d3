"""RMS normalization, alone or on the way into a matmul."""

from collections.abc import Iterator

from pentode.backends.cpu.ir import F32, Value, Variable, constant, share
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.maths import fma, sqrt
from pentode.backends.cpu.pointer import Pointer, sweep
from pentode.core.sizes import ceil_div
from pentode.formats import BLOCK
from pentode.ir.plan import Normalize

_VALUES_PER_CHUNK = 8192  # a few microseconds, to dwarf the cost of a ticket


def rows_per_chunk(columns: int) -> int:
    return ceil_div(_VALUES_PER_CHUNK, max(columns, 1))


def row_blocks(
    row: Pointer, columns: Value, weight: Pointer | None, epsilon: Value
) -> Iterator[tuple[Value, Value, Value | None]]:
    """A row in blocks of 32, normalized if there is a weight: each block's offset, values and mask."""
    if weight is not None:
        squares = Variable(constant(0, F32, BLOCK))
        for offset, mask in sweep(columns, BLOCK):
            values = (row + offset).load(BLOCK, mask)
            squares.value = fma(values, values, squares.value)
        factor = 1.0 / sqrt(squares.value.sum() / columns + epsilon)
    for offset, mask in sweep(columns, BLOCK):
        values = (row + offset).load(BLOCK, mask)
        yield offset, values if weight is None else values * factor * (weight + offset).load(BLOCK, mask), mask


def normalize_task(step: Normalize) -> Task:
    rows, columns = step.x.shape
    return normalize.task(
        ceil_div(rows, rows_per_chunk(columns)),
        x=step.x,
        weight=step.norm.weight,
        epsilon=step.norm.epsilon,
        out=step.out,
        rows=rows,
        columns=columns,
        chunk_rows=rows_per_chunk(columns),
    )


@kernel
def normalize(
    chunk: Chunk,
    x: Pointer,
    weight: Pointer,
    epsilon: Value,
    out: Pointer,
    rows: Value,
    columns: Value,
    chunk_rows: Value,
) -> None:
    for row in share(chunk.index, chunk_rows, rows):
        for offset, values, mask in row_blocks(x.row(row), columns, weight, epsilon):
            (out.row(row) + offset).store(values, mask)

"""RMSNorm and LayerNorm, alone or on the way into a matmul."""

from collections.abc import Iterator
from typing import Any

from pentode.backends.cpu.ir import F32, Value, Variable, constant, select, share
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.maths import fma, sqrt
from pentode.backends.cpu.pointer import Pointer, sweep
from pentode.core.sizes import ceil_div
from pentode.formats import BLOCK
from pentode.ir.plan import Norm, Normalize

Blocks = Iterator[tuple[Value, Value, Value | None]]  # of 32 values: each one's offset, values and mask

_VALUES_PER_CHUNK = 8192  # a few microseconds, to dwarf the cost of a ticket


def rows_per_chunk(columns: int) -> int:
    return ceil_div(_VALUES_PER_CHUNK, max(columns, 1))


def norm_arguments(norm: Norm | None) -> dict[str, Any]:
    return {
        "norm_weight": norm and norm.weight,
        "norm_bias": norm and norm.bias,
        "epsilon": norm.epsilon if norm else 0.0,
    }


def row_blocks(row: Pointer, columns: Value, weight: Pointer | None, bias: Pointer | None, epsilon: Value) -> Blocks:
    """A row, normalized if there is a weight. Lanes past its end are zero."""
    # The mean has a sweep of its own: mean(x^2) - mean(x)^2 would cancel where it is large beside the deviation.
    mean = None if bias is None else _mean(row, columns)
    if weight is not None:
        squares = Variable(constant(0, F32, BLOCK))
        for _, values, _ in _centered(row, columns, mean):
            squares.value = fma(values, values, squares.value)
        factor = 1.0 / sqrt(squares.value.sum() / columns + epsilon)
    for offset, values, mask in _centered(row, columns, mean):
        scaled = values if weight is None else values * factor * (weight + offset).load(BLOCK, mask)
        yield offset, scaled if bias is None else scaled + (bias + offset).load(BLOCK, mask), mask


def copied(blocks: Blocks, out: Pointer | None) -> Blocks:
    """Each is stored on its way, if there is a row to take it."""
    for offset, values, mask in blocks:
        if out is not None:
            (out + offset).store(values, mask)
        yield offset, values, mask


def _mean(row: Pointer, columns: Value) -> Value:
    total = Variable(constant(0, F32, BLOCK))
    for offset, mask in sweep(columns, BLOCK):
        total.value += (row + offset).load(BLOCK, mask)
    return total.value.sum() / columns


def _centered(row: Pointer, columns: Value, mean: Value | None) -> Blocks:
    for offset, mask in sweep(columns, BLOCK):
        values = (row + offset).load(BLOCK, mask)
        if mean is not None:
            values -= mean if mask is None else select(mask, mean, 0.0)
        yield offset, values, mask


def normalize_task(step: Normalize) -> Task:
    rows, columns = step.x.shape
    return normalize.task(
        ceil_div(rows, rows_per_chunk(columns)),
        x=step.x,
        **norm_arguments(step.norm),
        out=step.out,
        rows=rows,
        columns=columns,
        chunk_rows=rows_per_chunk(columns),
    )


@kernel
def normalize(
    chunk: Chunk,
    x: Pointer,
    norm_weight: Pointer,
    norm_bias: Pointer | None,
    epsilon: Value,
    out: Pointer,
    rows: Value,
    columns: Value,
    chunk_rows: Value,
) -> None:
    for row in share(chunk.index, chunk_rows, rows):
        for offset, values, mask in row_blocks(x.row(row), columns, norm_weight, norm_bias, epsilon):
            (out.row(row) + offset).store(values, mask)

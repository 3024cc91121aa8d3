"""The largest magnitude in each of a matrix's groups, which run down its columns, in one pass along its rows."""

from operator import or_

from torch import Tensor

from pentode.backends.cpu.atomics import raise_to
from pentode.backends.cpu.ir import (
    I32,
    I64,
    Value,
    Variable,
    loop,
    maximum,
    minimum,
    repeat_while,
    select,
    target,
    when,
)
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.pointer import Pointer, local, sweep
from pentode.core.sizes import ceil_div, round_up

_STRIP = 6144  # the most columns in a chunk, so that their maxima stay in L1
_ROWS_TOGETHER = 4
_PREFETCH_BYTES = 1024


def group_maxima_task(x: Tensor, out: Tensor, threads: int) -> Task:
    """`out` starts as zeros. Magnitudes are compared as integers, so that a NaN wins."""
    matrices, rows, columns = x.shape
    strips = round_up(ceil_div(columns, _STRIP), ceil_div(threads, matrices))
    width = ceil_div(columns, strips)
    sizes = {"rows": rows, "columns": columns, "row_stride": x.stride(1), "run": rows * columns // out.shape[1]}
    return group_maxima.task(matrices * ceil_div(columns, width), x=x, out=out.view(I32), width=width, **sizes)


@kernel
def group_maxima(
    chunk: Chunk, x: Pointer, out: Pointer, width: Value, rows: Value, columns: Value, row_stride: Value, run: Value
) -> None:
    strips, lanes = (columns + width - 1) // width, target().lanes
    matrix, first = chunk.index // strips, chunk.index % strips * width
    strip, count = (x.row(matrix) + first).view(x.dtype, row_stride), minimum(width, columns - first)
    # For each column: the maximum so far, the group that it is in, and the row at which it leaves that.
    maxima, groups, ends = local(I32, _STRIP), local(I64, _STRIP), local(I64, _STRIP)
    first_group, last_group = first * rows // run, ((first + count) * rows - 1) // run
    for column in loop(0, count):
        top = (first + column) * rows
        maxima[column], groups[column], ends[column] = 0, top // run, minimum(run - top % run, rows)

    def take_rows(row: Value, height: int) -> None:
        for column, mask in sweep(count, lanes):
            largest = (maxima + column).load(lanes, mask)
            for step in range(height):
                values = strip.row(row + step) + column
                (values + _PREFETCH_BYTES // x.dtype.itemsize).prefetch(1)
                largest = maximum(abs(values.load(lanes, mask)).view(I32), largest)
            (maxima + column).store(largest, mask)

    def end_group(column: Value) -> None:
        place = out.row(matrix) + (group := groups[column])
        is_shared = group.equals(first_group) | group.equals(last_group)  # with another chunk
        with when(is_shared):
            raise_to(place, maxima[column])
        with when(~is_shared):
            place[0] = maximum(maxima[column], place[0])
        maxima[column], groups[column], ends[column] = 0, group + 1, minimum(ends[column] + run, rows)

    start = Variable(0)
    with repeat_while(lambda: start.value < rows):
        soonest = Variable(rows.spread(lanes))
        for column, mask in sweep(count, lanes):
            some = (ends + column).load(lanes, mask)
            soonest.value = minimum(some if mask is None else select(mask, some, rows), soonest.value)
        stop = soonest.value.fold(minimum)
        whole = stop - (stop - start.value) % _ROWS_TOGETHER
        for row in loop(start.value, whole, _ROWS_TOGETHER):
            take_rows(row, _ROWS_TOGETHER)
        for row in loop(whole, stop):
            take_rows(row, 1)
        for offset, mask in sweep(count, lanes):
            with when((ends + offset).load(lanes, mask).equals(stop).fold(or_)):
                for column in loop(offset, minimum(offset + lanes, count)):
                    with when(ends[column].equals(stop)):
                        end_group(column)
        start.value = stop

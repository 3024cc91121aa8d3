"""A formula's loop as a vector kernel. A chunk is one tile, and its scratch holds the call's numbers and addresses."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from pentode.backends.cpu import ir, memory
from pentode.backends.cpu.ir import F32, F64, I64, Value, Variable, constant, select
from pentode.backends.cpu.isa import Isa
from pentode.backends.cpu.jit import Chunk, Task, assembly, kernel
from pentode.backends.cpu.maths import RULES, operations
from pentode.backends.cpu.pointer import CACHE_LINE, Pointer, local, sweep
from pentode.backends.cpu.row_formulas import Keeping, keeping_for, row_tiling, sweep_rows
from pentode.backends.cpu.threads import Standalone
from pentode.backends.cpu.tile_view import TileView, load_widened, store_narrowed
from pentode.backends.layout import jobs_of
from pentode.backends.loops import Access, Job, Loop, Pass, Runner, Tile, plan_passes
from pentode.core.sizes import round_up
from pentode.formula import Expr
from pentode.formula.branches import varying
from pentode.formula.expression import FLOAT, KINDS, WIDE, Kind, evaluate, variable, walk
from pentode.ir.plan import Apply

_TILE_ELEMENTS = 2**15
_BUFFERED_COLUMNS = 2**12  # the most in a tile that keeps something for each
_ROWS_TOGETHER = 4
_LONG_OPERATIONS = 22


@kernel
def formula(
    chunk: Chunk,
    table: Pointer,
    entries: Value,
    tile_rows: Value,
    tile_columns: Value,
    loop: Loop,
    keeping: Keeping,
    arguments_bytes: Value,
    addresses: Pointer | None,
) -> None:
    spare = chunk.scratch + arguments_bytes
    if addresses is not None:  # in a plan, whose scratch is each thread's own
        chunk = replace(chunk, scratch=addresses)
    lanes = ir.target().lanes * (1 + (loop.has_rows or _is_long(loop)))  # two chains of operations hide each other
    tile = TileView(chunk, table, entries, tile_rows, tile_columns, loop, lanes)
    known = {
        variable(name, KINDS[loop.formula.inputs[name]]): chunk.scratch.view(F64)[place].to(loop.formula.inputs[name])
        for name, place in loop.numbers
    }
    known |= tile.load(lambda access: not (access.by_row or access.by_column))
    if loop.has_rows:
        sweep_rows(tile, loop, known, keeping, spare)
        return
    if loop.branches is None:
        _sweep_tile(tile, loop, known)
        return
    condition, *sides = loop.branches
    (holds,) = evaluate(condition.values, RULES, known)
    for is_taken, side in zip((holds, ~holds), sides, strict=True):
        with ir.when(is_taken):
            _sweep_tile(tile, replace(loop, formula=side), known)


def _sweep_tile(tile: TileView, loop: Loop, known: dict[Expr, Value]) -> None:
    lanes, roots = tile.lanes, loop.formula.expanded.values
    # LLVM hoists what is the same along a row. What is the same down a column, we compute once and keep.
    kept = {x: local(WIDE[x.kind], _BUFFERED_COLUMNS) for x in _column_invariants(loop)}
    if kept:
        for column, mask in sweep(tile.width, lanes):
            inputs = known | tile.load(lambda access: access.by_column and not access.by_row, 0, column, mask)
            for buffer, value in zip(kept.values(), evaluate(kept, RULES, inputs), strict=True):
                store_narrowed(buffer + column, value.spread(lanes))

    outputs = [
        _Sum(tile, access, root.kind) if any(access.summed) else _Output(tile, access)
        for access, root in zip(loop.outputs, roots, strict=True)
    ]
    # Rows go several at a time where that saves fetching what is the same down their columns.
    shares_columns = bool(kept) or _rereads_columns(loop)
    together = _ROWS_TOGETHER if shares_columns and not any(any(a.summed) and a.by_row for a in loop.outputs) else 1
    for rows in _row_groups(tile.height, together):
        along_rows = [known | tile.load(lambda access: access.by_row and not access.by_column, row) for row in rows]
        for column, mask in sweep(tile.width, lanes):
            down_column = {x: load_widened(buffer + column, lanes) for x, buffer in kept.items()}
            down_column |= tile.load(lambda access: access.by_column and not access.by_row, 0, column, mask)
            for row, along_row in zip(rows, along_rows, strict=True):
                if mask is None and (shares_columns or _is_long(loop)):
                    tile.prefetch(row, column)
                inputs = (
                    along_row
                    | down_column
                    | tile.load(lambda access: access.by_column and access.by_row, row, column, mask)
                )
                for output, value in zip(outputs, evaluate(roots, RULES, inputs), strict=True):
                    output.take(value.spread(lanes), row, column, mask)
        for output in outputs:
            output.end_row(rows[0])
    for output in outputs:
        output.end_tile()


def _row_groups(height: Value, together: int) -> Iterator[list[Value]]:
    whole = height // together * together
    for first in ir.loop(0, whole, together):
        yield [first + step for step in range(together)]
    if together > 1:
        yield from ([row] for row in ir.loop(whole, height))


class _Output:
    def __init__(self, tile: TileView, access: Access) -> None:
        self._tile, self._access = tile, access

    def take(self, value: Value, row: Value, column: Value, mask: Value | None) -> None:
        self._tile.store(self._access, value, row, column, mask)

    def end_row(self, row: Value) -> None:
        pass

    def end_tile(self) -> None:
        pass


class _Sum(_Output):
    """Along a row, floats add up in float64, so that a long run of equal terms does not drift. Columns are short."""

    def __init__(self, tile: TileView, access: Access, kind: Kind) -> None:
        super().__init__(tile, access)
        real = F32 if access.by_column else F64
        self._zeros = constant(0, real if kind is FLOAT else I64, tile.lanes)
        self._lanes = Variable(self._zeros)
        if access.by_column:
            self._columns = local(self._zeros.dtype, _BUFFERED_COLUMNS)
            for column in ir.loop(0, tile.width, tile.lanes):
                self._columns[column] = self._zeros

    def take(self, value: Value, row: Value, column: Value, mask: Value | None) -> None:
        terms = (value if mask is None else select(mask, value, 0)).to(self._zeros.dtype)
        if self._access.by_column:
            self._columns[column] = (self._columns + column).load(terms.lanes) + terms
        else:
            self._lanes.value += terms

    def end_row(self, row: Value) -> None:
        if self._access.by_row:
            self._tile.store(self._access, self._lanes.value.sum(), row, 0)
            self._lanes.value = self._zeros

    def end_tile(self) -> None:
        if self._access.by_column:
            for column, mask in sweep(self._tile.width, lanes := self._tile.lanes):
                self._tile.store(self._access, (self._columns + column).load(lanes), 0, column, mask)
        elif not self._access.by_row:
            self._tile.store(self._access, self._lanes.value.sum(), 0, 0)


@cache
def _is_long(loop: Loop) -> bool:
    """Whether too few iterations fit in the processor's window for it to keep memory busy. Prefetches slow the rest."""
    streamed = [access.name for access in loop.inputs if access.by_column and (access.by_row or loop.rank == 1)]
    rounding = 4 * sum(access.dtype == torch.bfloat16 for access in loop.outputs)
    return operations(varying(loop.formula.expanded, streamed)) + rounding > _LONG_OPERATIONS


def _rereads_columns(loop: Loop) -> bool:
    """Whether most of the bytes that a row reads are the same in every row, as the scales of int8 codes are."""
    by_column = (access for access in loop.inputs if access.by_column)
    return loop.rank > 1 and sum(x.dtype.itemsize * (-1 if x.by_row else 1) for x in by_column) > 0


@cache
def _column_invariants(loop: Loop) -> list[Expr]:
    """The last values to be computed that differ between columns but not between rows."""
    by_row = varying(loop.formula.expanded, [access.name for access in loop.inputs if access.by_row])
    by_column = varying(loop.formula.expanded, [access.name for access in loop.inputs if access.by_column])
    feeding = (y for x in walk(loop.formula.expanded.values) if x in by_row for y in x.operands)
    return list(dict.fromkeys(y for y in feeding if y.operands and y in by_column and y not in by_row))


def _tiling(loop: Loop, sizes: tuple[int, ...]) -> Tile:
    if loop.has_rows:
        return row_tiling(loop, sizes)
    if any(access.is_transposed for access in loop.tensors):
        return Tile(256, 64)  # the lines that one row touches stay in L1 for the next
    sides = [replace(loop, formula=side) for side in loop.branches[1:]] if loop.branches else [loop]
    if any(access.by_column and any(access.summed) for access in loop.outputs) or any(map(_column_invariants, sides)):
        return Tile(64, min(sizes[-1], _BUFFERED_COLUMNS))
    columns = min(sizes[-1], _TILE_ELEMENTS) if loop.rank > 1 else _TILE_ELEMENTS
    rows = max(2, _TILE_ELEMENTS // columns)
    return Tile(round_up(rows, _ROWS_TOGETHER) if _rereads_columns(loop) else rows, columns)


def _task(one: Pass, numbers: int, tensors: int, isa: Isa, addresses: Tensor | None = None) -> Task:
    def place(slot: int) -> int:
        return numbers + slot % (tensors + 2)

    rows = [
        [end - entry.tiles, *entry.words, *(word for view in entry.views for word in (place(view.slot), view.offset))]
        for end, entry in zip(one.ends, one.entries, strict=True)
    ]
    table = torch.tensor(rows, dtype=I64, device="cpu")
    keeping, kept_bytes = keeping_for(one.loop, one.tile.columns, isa)
    arguments_bytes = round_up(8 * (numbers + tensors + 2), CACHE_LINE)
    return formula.task(
        one.ends[-1],
        scratch_bytes=arguments_bytes + kept_bytes if kept_bytes else 0,
        table=table,
        entries=len(rows),
        tile_rows=one.tile.rows,
        tile_columns=one.tile.columns,
        loop=one.loop,
        keeping=keeping,
        arguments_bytes=arguments_bytes,
        addresses=addresses,
    )


def compile_jobs(jobs: Sequence[Job], numbers: int, tensors: int, isa: Isa) -> Runner:
    passes, scratch_bytes = plan_passes(jobs, _tiling)
    launches = [Standalone(_task(one, numbers, tensors, isa), isa).run for one in passes]
    pack = struct.Struct(f"{numbers}d{tensors + 2}q").pack

    def run(_: Sequence[Tensor], addresses: Sequence[int], values: Sequence[float]) -> None:
        scratch = memory.result([scratch_bytes], torch.int8) if scratch_bytes else None
        arguments = pack(*values, *addresses, 0, 0 if scratch is None else scratch.data_ptr())
        for launch in launches:
            launch(arguments)

    return run


def apply_tasks(step: Apply, isa: Isa) -> list[Task]:
    passes, scratch_bytes = plan_passes(jobs_of(step), _tiling)
    given = [*(x.data_ptr() for x in step.tensors), 0]
    words = torch.empty(len(given) + 1 + scratch_bytes // 8, dtype=I64, device="cpu")  # the partials follow
    words[: len(given) + 1] = torch.tensor([*given, words.data_ptr() + 8 * (len(given) + 1)], device="cpu")
    return [_task(one, 0, len(step.tensors), isa, words) for one in passes]


def source_of(jobs: Sequence[Job], isa: Isa) -> str:
    return "\n".join(assembly(_task(one, 0, 0, isa).variant, isa) for one in plan_passes(jobs, _tiling)[0])

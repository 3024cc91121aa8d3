"""A formula that reduces along its rows, one row at a time. Every sweep after a row's first finds it in the cache."""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import partial

import torch

from pentode.backends.cpu import ir
from pentode.backends.cpu.ir import F64, Value, Variable, constant, select
from pentode.backends.cpu.isa import Isa
from pentode.backends.cpu.maths import RULES, operations
from pentode.backends.cpu.pointer import Pointer, local, sweep
from pentode.backends.cpu.tile_view import TileView
from pentode.backends.loops import Access, Loop, Tile
from pentode.core.sizes import ceil_div, round_up
from pentode.formula import Expr, Formula
from pentode.formula.expression import FLOAT, KINDS, WIDE, Kind, evaluate, variable, walk
from pentode.formula.rows import Sweep, neutral, sweeps

_STACKED_COLUMNS, _KEPT_COLUMNS = 2**15, 2**18  # the most whose costly values fit on the stack, and in the caches
_PADDING = 32  # a kept row is whole vectors, of any instruction set
_TILE_ELEMENTS = 2**15
_FEWEST_SUMMED_ROWS, _FEWEST_TILES = 64, 16  # for a sum down the columns, which leaves a row of partials for each tile
_RUN = 2**11  # columns whose floats are added in float32

Known = dict[Expr, Value]


class Keeping(Enum):
    """Where a sweep keeps the costly values that a later one needs."""

    NOWHERE = auto()
    ON_STACK = auto()
    IN_SCRATCH = auto()  # the thread's, which a call must allocate


def keeping_for(loop: Loop, columns: int, isa: Isa) -> tuple[Keeping, int]:
    """With the bytes of scratch that it takes. A long row spills to L3, which pays only if arithmetic is the limit."""
    is_bound_by_arithmetic = isa.lanes < 16 and all(x.itemsize <= 2 for x in loop.inputs if x.by_row and x.by_column)
    if not loop.has_rows or columns > (_KEPT_COLUMNS if is_bound_by_arithmetic else _STACKED_COLUMNS):
        return Keeping.NOWHERE, 0
    passes, last = _sweeps(loop, keeps=True)
    column_bytes = sum(last.inputs[name].itemsize for one in passes for name in one.kept)
    if columns <= _STACKED_COLUMNS or not column_bytes:
        return Keeping.ON_STACK, 0
    return Keeping.IN_SCRATCH, column_bytes * round_up(columns, _PADDING)


def row_tiling(loop: Loop, sizes: tuple[int, ...]) -> Tile:
    rows = ceil_div(_TILE_ELEMENTS, sizes[-1])
    if any(access.by_column and access.summed[-2] for access in loop.outputs):
        rows = max(rows, min(_FEWEST_SUMMED_ROWS, ceil_div(sizes[-2], _FEWEST_TILES)))
    return Tile(rows, sizes[-1])


def sweep_rows(tile: TileView, loop: Loop, known: Known, keeping: Keeping, scratch: Pointer) -> None:
    passes, last = _sweeps(loop, keeping is not Keeping.NOWHERE)
    kept = {}
    for name in (name for one in passes for name in one.kept):
        dtype = last.inputs[name]
        kept[name] = local(dtype, _STACKED_COLUMNS) if keeping is Keeping.ON_STACK else scratch.view(dtype)
        scratch += (tile.width + _PADDING - 1) // _PADDING * _PADDING * dtype.itemsize
    outputs = list(zip(loop.outputs, last.expanded.values, strict=True))
    by_column, by_row = ([(x, root) for x, root in outputs if x.by_column == wanted] for wanted in (True, False))
    totals = {x: Variable(constant(0, _accumulator(root.kind))) for x, root in by_row if x.summed[-2]}
    formulas = [one.formula for one in passes] + [last] * bool(by_column)
    longest = max(formulas, key=lambda formula: operations(walk(formula.expanded.values)))
    for access in (x for x, _ in by_column if x.summed[-2]):
        for column, mask in sweep(tile.width, tile.lanes):
            tile.at(access, 0, column).store(constant(0, access.dtype, tile.lanes), mask)

    def read(row: Value, own: Known, formula: Formula, column: Value, mask: Value | None) -> Known:
        if formula is longest:  # memory would be idle while it computes
            _prefetch(tile, loop.inputs, row + 1, column)
            _prefetch(tile, () if formula is last else loop.outputs, row, column)
        loaded = tile.load(lambda access: access.by_column and access.name in formula.reads, row, column, mask)
        for name in formula.reads & kept.keys():
            loaded[variable(name, KINDS[kept[name].dtype])] = (kept[name] + column).load(tile.lanes)
        return own | loaded

    for row in ir.loop(0, tile.height):
        own = known | tile.load(lambda access: access.by_row and not access.by_column, row)
        inputs = partial(read, row, own)
        for one in passes:
            own |= _reduce(tile, one, inputs, kept)
        for column, mask in sweep(tile.width, tile.lanes) if by_column else ():
            values = evaluate((root for _, root in by_column), RULES, inputs(last, column, mask))
            for (access, _), value in zip(by_column, values, strict=True):
                _store_or_add(tile, access, value.spread(tile.lanes), row, column, mask)
        for (access, _), value in zip(by_row, evaluate((root for _, root in by_row), RULES, dict(own)), strict=True):
            if access in totals:
                totals[access].value += value.to(totals[access].value.dtype)
            else:
                tile.store(access, value, row, 0)
    for access, total in totals.items():
        tile.store(access, total.value, 0, 0)


def _sweeps(loop: Loop, keeps: bool) -> tuple[list[Sweep], Formula]:
    return sweeps(loop.formula, frozenset(x.name for x in loop.inputs if x.by_column and keeps))


def _reduce(tile: TileView, one: Sweep, inputs: Callable[..., Known], kept: dict[str, Pointer]) -> Known:
    roots = one.formula.expanded.values
    reductions = {
        variable(name, root.kind): _Reduction(primitive, root.kind, tile.lanes)
        for (name, primitive), root in zip(one.reductions.items(), roots, strict=False)
    }
    for start in ir.loop(0, tile.width, _RUN):
        for offset, mask in sweep(ir.minimum(tile.width - start, _RUN), tile.lanes):
            values = evaluate(roots, RULES, inputs(one.formula, start + offset, mask))
            for reduction, terms in zip(reductions.values(), values, strict=False):
                reduction.take(terms, mask)
            for name, value in zip(one.kept, values[len(reductions) :], strict=True):
                kept[name][start + offset] = value.spread(tile.lanes)
        for reduction in reductions.values():
            reduction.end_run()
    return {name: reduction.result() for name, reduction in reductions.items()}


class _Reduction:
    """Runs of floats add up in float64, so that a long row of equal terms does not drift."""

    def __init__(self, primitive: str, kind: Kind, lanes: int) -> None:
        self._combine = {"axis_total": Value.__add__, "axis_max": ir.maximum, "axis_min": ir.minimum}[primitive]
        self._start, self._is_sum = constant(neutral(primitive, kind), WIDE[kind], lanes), primitive == "axis_total"
        self._lanes, self._total = Variable(self._start), Variable(constant(0, _accumulator(kind)))
        self._nans = Variable(constant(0, WIDE[kind], lanes)) if kind is FLOAT and not self._is_sum else None

    def take(self, terms: Value, mask: Value | None) -> None:
        terms = terms.spread(self._start.lanes) if mask is None else select(mask, terms, self._start)
        self._lanes.value = self._combine(terms, self._lanes.value)
        if self._nans:  # apart, to keep the chain of maxima short
            self._nans.value = select(terms.equals(terms), self._nans.value, terms)

    def end_run(self) -> None:
        if self._is_sum:
            self._total.value += self._lanes.value.sum().to(self._total.value.dtype)
            self._lanes.value = self._start

    def result(self) -> Value:
        if self._is_sum:
            return self._total.value.to(self._start.dtype)
        extreme = self._lanes.value.fold(self._combine)
        return extreme + self._nans.value.sum() if self._nans else extreme


def _accumulator(kind: Kind) -> torch.dtype:
    return F64 if kind is FLOAT else WIDE[kind]


def _store_or_add(tile: TileView, access: Access, value: Value, row: Value, column: Value, mask: Value | None) -> None:
    """A sum down the columns is kept in its partials."""
    if access.summed[-2]:
        partials = tile.at(access, 0, column)
        partials.store(partials.load(tile.lanes, mask) + value, mask)
    else:
        tile.store(access, value, row, column, mask)


def _prefetch(tile: TileView, accesses: Iterable[Access], row: Value, column: Value) -> None:
    for access in accesses:
        if access.by_row and access.strides[-1] == 1 and not access.is_position:
            tile.at(access, row, column).prefetch(tile.lanes * access.dtype.itemsize, level=2)

"""A formula that reduces along its rows, as lines of Triton.

A short row stays in registers, so it is read once. A long one is read again, a block at a time, for each sweep.
"""

from collections.abc import Iterator
from dataclasses import replace

from pentode.backends.loops import Access, Loop, Tile
from pentode.backends.triton.tile_source import Block, indented, wide_type
from pentode.core.sizes import next_power_of_two
from pentode.formula import Formula
from pentode.formula.expression import FLOAT, Kind
from pentode.formula.rows import Sweep, neutral, sweeps
from pentode.formula.shapes import LONGEST_AXIS

_RESIDENT_COLUMNS = 2**14
_SWEPT_COLUMNS = 2**13  # in a block of a longer row
_FEWEST_ELEMENTS = 2**10  # in a block

# For each reduction: how two blocks combine, and how a block's columns do.
_INTEGER_STEPS = {
    "axis_total": ("{} + {}", "tl.sum({}, 1, keep_dims=True)"),
    "axis_max": ("tl.maximum({}, {})", "tl.max({}, 1, keep_dims=True)"),
    "axis_min": ("tl.minimum({}, {})", "tl.min({}, 1, keep_dims=True)"),
}
_FLOAT_STEPS = _INTEGER_STEPS | {
    "axis_max": ("tl.maximum({}, {}, tl.PropagateNan.ALL)", "row_maxima({})"),
    "axis_min": ("tl.minimum({}, {}, tl.PropagateNan.ALL)", "-row_maxima(-{})"),
}


def row_tiling(loop: Loop, sizes: tuple[int, ...]) -> Tile:
    """A sum down the columns leaves a row of partials for each tile, so its tiles are taller."""
    columns = max(next_power_of_two(sizes[-1]), 8) if sizes[-1] <= _RESIDENT_COLUMNS else LONGEST_AXIS
    rows = max(_FEWEST_ELEMENTS // columns, 1)
    if any(access.summed[-2] for access in loop.outputs):
        rows *= 32 if sizes[-2] >= 2**13 * rows else 8
    return Tile(rows, columns)


def row_warps(tile: Tile) -> int:
    rows, columns = _block_of(tile)
    return min(rows * columns // 512, 16)


def row_functions(loop: Loop) -> dict[str, Formula]:
    """One for each sweep, then one for the results that differ along a row, and one for the rest."""
    passes, last = sweeps(loop.formula)
    parts = {f"sweep{index}": one.formula for index, one in enumerate(passes)}
    for title, by_column in (("columns", True), ("rows", False)):
        pairs = zip(loop.outputs, last.results, strict=True)
        if results := tuple(result for access, result in pairs if access.by_column == by_column):
            parts[title] = replace(last, results=results)
    return {f"{loop.formula.name}_{title}": part.expanded for title, part in parts.items()}


def row_lines(block: Block, tile: Tile) -> Iterator[str]:
    return _Writer(block, tile).lines()


def _block_of(tile: Tile) -> Tile:
    columns = tile.columns if tile.columns <= _RESIDENT_COLUMNS else _SWEPT_COLUMNS
    return Tile(max(_FEWEST_ELEMENTS // columns, 1), columns)


class _Writer:
    def __init__(self, block: Block, tile: Tile) -> None:
        self._block, self._loop, self._functions = block, block.loop, row_functions(block.loop)
        self._rows, self._columns = _block_of(tile)
        self._is_resident, self._is_tall = self._columns == tile.columns, self._rows < tile.rows
        self._kinds = dict(zip(self._loop.outputs, (x.kind for x in self._loop.formula.values), strict=True))
        # The sums over rows that are held in registers. Those down a long row's columns are held in their partials.
        self._held = [x for x in self._loop.outputs if x.summed[-2] and (self._is_resident or not x.by_column)]

    def lines(self) -> Iterator[str]:
        block, inputs = self._block, self._loop.inputs
        yield from block.columns(self._columns) if self._is_resident else ()
        yield from block.load(x for x in inputs if not x.by_row and (self._is_resident or not x.by_column))
        for access in self._held:
            shape = self._rows, self._columns if access.by_column else 1
            yield f"{access.name}_sum = tl.zeros({shape}, {wide_type(self._kinds[access])})"
        if self._is_tall:
            yield f"for top in range(0, height, {self._rows}):"
            yield from indented([*block.rows(self._rows, "top"), *self._of_rows()])
        else:
            yield from (*block.rows(self._rows), *self._of_rows())
        for access in self._held:
            axis = ", 0, keep_dims=True" * access.by_column
            yield block.store(access, f"tl.sum({access.name}_sum{axis})", self._kinds[access])

    def _of_rows(self) -> Iterator[str]:
        loop, name = self._loop, self._loop.formula.name
        yield from self._block.load(x for x in loop.inputs if x.by_row and (self._is_resident or not x.by_column))
        for index, one in enumerate(sweeps(loop.formula)[0]):
            yield from self._reduce(f"{name}_sweep{index}", one)
        if outputs := [x for x in loop.outputs if x.by_column]:
            yield from self._along_row(f"{name}_columns", [*self._results(f"{name}_columns", outputs)])
            if any(x.summed[-2] and x not in self._held for x in outputs):
                yield "tl.debug_barrier()  # the next row reads these partials"
        if outputs := [x for x in loop.outputs if not x.by_column]:
            yield from self._results(f"{name}_rows", outputs)

    def _reduce(self, title: str, one: Sweep) -> Iterator[str]:
        function, endings = self._functions[title], []
        body = [f"{', '.join(f'{name}_terms' for name in one.reductions)} = {self._block.call(title, function)}"]
        for (name, primitive), value in zip(one.reductions.items(), function.values, strict=True):
            combine, finish = (_FLOAT_STEPS if value.kind is FLOAT else _INTEGER_STEPS)[primitive]
            yield f"{name}_lanes = {self._filled(neutral(primitive, value.kind), value.kind)}"
            combined = f"{name}_terms" if self._is_resident else combine.format(f"{name}_lanes", f"{name}_terms")
            body.append(f"{name}_lanes = tl.where(in_columns, {combined}, {name}_lanes)")
            endings.append(f"{name}_value = {finish.format(f'{name}_lanes')}")
        yield from (*self._along_row(title, body), *endings)

    def _results(self, title: str, outputs: list[Access]) -> Iterator[str]:
        results = [f"{access.name}_result" for access in outputs]
        yield f"{', '.join(results)} = {self._block.call(title, self._functions[title])}"
        yield from self._block.await_readers()
        for access, result in zip(outputs, results, strict=True):
            if access in self._held:
                yield f"{access.name}_sum += tl.where(in_rows, {result}, 0)"
                continue
            if access.summed[-2]:
                result = "({} + tl.load({}{} & (top > 0), 0))".format(result, *self._block.located(access))
            yield self._block.store(access, result, self._kinds[access])

    def _along_row(self, title: str, body: list[str]) -> list[str]:
        if self._is_resident:
            return body
        loads = self._block.load(x for x in self._loop.inputs if x.by_column and x.name in self._functions[title].reads)
        lines = [*self._block.columns(self._columns, "left"), *loads, *body]
        return [f"for left in range(0, width, {self._columns}):", *indented(lines)]

    def _filled(self, number: float, kind: Kind) -> str:
        value = f'float("{number}")' if kind is FLOAT else number
        return f"tl.full({(self._rows, self._columns)}, {value}, {wide_type(kind)})"

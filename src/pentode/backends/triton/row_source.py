"""A formula that reduces along its rows, as lines of Triton.

A short row stays in registers, so it is read once. A long one is read again, a block at a time, for each sweep.
"""

from collections.abc import Iterator
from dataclasses import replace

from pentode.backends.loops import Access, Loop, Tile
from pentode.backends.triton import row_tiles
from pentode.backends.triton.tile_source import Block, indented, vector_length, wide_type
from pentode.formula import Formula
from pentode.formula.expression import FLOAT, Kind
from pentode.formula.online import online
from pentode.formula.rows import Sweep, neutral, sweeps

KNOBS = {"reverse": True}


class RowWriter:
    def __init__(self, loop: Loop, tile: Tile, is_aligned: bool) -> None:
        self._loop, self._name, self._blocking = loop, loop.formula.name, row_tiles.blocking_of(loop, tile, is_aligned)
        self._is_resident, self._is_tall = self._blocking.columns == tile.columns, self._blocking.rows < tile.rows
        assert self._is_resident or not self._is_tall
        self._sweeps, self._last = sweeps(loop.formula if self._is_resident else online(loop.formula, loop.length))
        self._kinds = dict(zip(loop.outputs, (x.kind for x in loop.formula.values), strict=True))
        self._held = [x for x in loop.outputs if x.summed[-2] and self._is_tall]  # sums over rows, in registers
        self.functions = self._functions()

    def lines(self, block: Block) -> Iterator[str]:
        rows, columns, _, stages = self._blocking
        yield from block.columns(columns) if self._is_resident else ()
        yield from block.load(x for x in self._loop.inputs if not x.by_row and (self._is_resident or not x.by_column))
        for access in self._held:
            shape = rows, columns if access.by_column else 1
            yield f"{access.name}_sum = tl.zeros({shape}, {wide_type(self._kinds[access])})"
        if self._is_tall:
            yield f"for top in tl.range(0, height, {rows}, num_stages={stages}):"
            yield from indented([*block.rows(rows, "top"), *self._of_rows(block)])
        else:
            yield from (*block.rows(rows), *self._of_rows(block))
        for access in self._held:
            yield self._store_sum(block, access, f"{access.name}_sum")

    def _functions(self) -> dict[str, Formula]:
        """One for each sweep, then one for the results that differ along a row, and one for the rest."""
        parts = {f"sweep{index}": one.formula for index, one in enumerate(self._sweeps)}
        for title, by_column in (("columns", True), ("rows", False)):
            pairs = zip(self._loop.outputs, self._last.results, strict=True)
            if results := tuple(result for access, result in pairs if access.by_column == by_column):
                parts[title] = replace(self._last, results=results)
        return {f"{self._name}_{title}": part.expanded for title, part in parts.items()}

    def _of_rows(self, block: Block) -> Iterator[str]:
        yield from block.load(x for x in self._loop.inputs if x.by_row and (self._is_resident or not x.by_column))
        for index, one in enumerate(self._sweeps):
            yield from self._reduce(block, index, one)
        if outputs := [x for x in self._loop.outputs if x.by_column]:
            title = f"{self._name}_columns"
            yield from self._along_row(block, title, len(self._sweeps), [*self._results(block, title, outputs)])
        if outputs := [x for x in self._loop.outputs if not x.by_column]:
            yield from self._results(block, f"{self._name}_rows", outputs)

    def _reduce(self, block: Block, index: int, one: Sweep) -> Iterator[str]:
        (rows, columns, warps, _), endings = self._blocking, []
        vector, function = (
            vector_length(self._loop) if block.is_aligned else 1,
            self.functions[title := f"{self._name}_sweep{index}"],
        )
        body = [f"{', '.join(f'{name}_terms' for name in one.reductions)} = {block.call(title, function)}"]
        for (name, primitive), value in zip(one.reductions.items(), function.values, strict=True):
            terms = f"tl.where(in_columns, {name}_terms, {_neutral(primitive, value.kind, (rows, columns))})"
            if self._is_resident:
                endings.append(f'{name}_value = reduced("{primitive}", {terms})')
                continue
            shape = rows, min(32 * warps, columns // vector), 1
            yield f'{name}_running = started("{primitive}", {_neutral(primitive, value.kind, shape)})'
            body.append(f'{name}_running = continued("{primitive}", {name}_running, {terms}, in_columns, {vector})')
            endings.append(f'{name}_value = finished("{primitive}", {name}_running)')
        yield from (*self._along_row(block, title, index, body), *endings)

    def _results(self, block: Block, title: str, outputs: list[Access]) -> Iterator[str]:
        results = [f"{access.name}_result" for access in outputs]
        yield f"{', '.join(results)} = {block.call(title, self.functions[title])}"
        yield from block.await_readers()
        for access, result in zip(outputs, results, strict=True):
            if access in self._held:
                yield f"{access.name}_sum += tl.where(in_rows, {result}, 0)"
            elif access.summed[-2]:
                yield self._store_sum(block, access, f"tl.where(in_rows, {result}, 0)")
            else:
                yield block.store(access, result, self._kinds[access])

    def _store_sum(self, block: Block, access: Access, terms: str) -> str:
        return block.store(access, f"tl.sum({terms}{', 0, keep_dims=True' * access.by_column})", self._kinds[access])

    def _along_row(self, block: Block, title: str, index: int, body: list[str]) -> list[str]:
        """Sweeps go to and fro, so that each starts with what the cache still holds."""
        if self._is_resident:
            return body
        _, columns, _, stages = self._blocking
        place = f"((width - 1) // {columns} - step)" if index % 2 and KNOBS["reverse"] else "step"
        loads = block.load(x for x in self._loop.inputs if x.by_column and x.name in self.functions[title].reads)
        lines = [*block.columns(columns, f"{place} * {columns}"), *loads, *body]
        return [f"for step in tl.range(0, tl.cdiv(width, {columns}), num_stages={stages}):", *indented(lines)]


def _neutral(primitive: str, kind: Kind, shape: tuple[int, ...]) -> str:
    number = neutral(primitive, kind)
    return f"tl.full({shape}, {f'float({str(number)!r})' if kind is FLOAT else number}, {wide_type(kind)})"

"""A formula that reduces along its rows, as lines of Triton.

A short row stays in registers, so it is read once. A long one is read again, a block at a time, for each sweep, and
the programs of a cluster may take its blocks in turn.
"""

from collections.abc import Iterator
from dataclasses import replace

from pentode.backends.loops import Access, Loop, Tile
from pentode.backends.triton.row_tiles import Blocking
from pentode.backends.triton.tile_source import Block, indented, vector_length, wide_type
from pentode.formula import Formula
from pentode.formula.expression import FLOAT, Kind
from pentode.formula.online import online, picked
from pentode.formula.rows import Sweep, neutral, sweeps

_RUNNING_BYTES = 3 * 8  # of one program's share of one reduction, in the exchange


class RowWriter:
    def __init__(self, loop: Loop, tile: Tile, blocking: Blocking, cluster: int) -> None:
        self._loop, self._name, self._blocking, self._cluster = loop, loop.formula.name, blocking, cluster
        self._is_resident, self._is_tall = blocking.is_resident, blocking.rows < tile.rows
        formula, self._picks = loop.formula, dict[str, Formula]()
        if not any(x.by_column for x in loop.outputs):
            formula, self._picks = picked(formula, loop.position, frozenset(x.name for x in loop.inputs if x.by_column))
        self._sweeps, self._last = sweeps(formula if self._is_resident else online(formula, loop.length))
        self._kinds = dict(zip(loop.outputs, (x.kind for x in loop.formula.values), strict=True))
        self._held = [x for x in loop.outputs if x.summed[-2] and self._is_tall]  # sums over rows, in registers
        self._reductions = [name for one in self._sweeps for name in one.reductions]
        self.functions = self._functions()

    @property
    def exchange_bytes(self) -> int:
        """For each tile."""
        return len(self._reductions) * self._blocking.rows * self._cluster * _RUNNING_BYTES

    def lines(self, block: Block) -> Iterator[str]:
        rows, columns, *_, stages = self._blocking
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
        """One for each sweep, two for each pick, one for the results that differ along a row, and one for the rest."""
        parts = {f"sweep{index}": one.formula for index, one in enumerate(self._sweeps)}
        for name, pick in self._picks.items():
            parts[f"{name}_place"], parts[f"{name}_term"] = (replace(pick, results=(x,)) for x in pick.results)
        for title, by_column in (("columns", True), ("rows", False)):
            pairs = zip(self._loop.outputs, self._last.results, strict=True)
            if results := tuple(result for access, result in pairs if access.by_column == by_column):
                parts[title] = replace(self._last, results=results)
        return {f"{self._name}_{title}": part.expanded for title, part in parts.items()}

    def _of_rows(self, block: Block) -> Iterator[str]:
        yield from block.load(x for x in self._loop.inputs if x.by_row and (self._is_resident or not x.by_column))
        for index, one in enumerate(self._sweeps):
            yield from self._reduce(block, index, one)
        for name in self._picks:
            yield from self._pick(replace(block, is_aligned=False), name)
        if outputs := [x for x in self._loop.outputs if x.by_column]:
            block = replace(block, evicts=not self._is_resident)  # so that the rows which will be read again stay
            yield from self._along_row(block, "columns", len(self._sweeps), [*self._results(block, "columns", outputs)])
        if outputs := [x for x in self._loop.outputs if not x.by_column]:
            yield from self._results(block, "rows", outputs)

    def _reduce(self, block: Block, index: int, one: Sweep) -> Iterator[str]:
        (rows, columns, warps, *_), vector = self._blocking, vector_length(self._loop) if block.is_aligned else 1
        body = [f"{', '.join(f'{name}_terms' for name in one.reductions)} = {self._call(block, f'sweep{index}')}"]
        for (name, primitive), value in zip(one.reductions.items(), one.formula.values, strict=True):
            terms = f"tl.where(in_columns, {name}_terms, {_neutral(primitive, value.kind, (rows, columns))})"
            if self._is_resident:
                body.append(f'{name}_value = reduced("{primitive}", {terms})')
            else:
                start = _neutral(primitive, value.kind, (rows, min(32 * warps, columns // vector)))
                yield f'{name}_running = started("{primitive}", {start})'
                body.append(
                    f'{name}_running = continued("{primitive}", {name}_running, {terms}, width - left, {vector})'
                )
        yield from self._along_row(block, f"sweep{index}", index, body)
        if not self._is_resident:
            yield from self._exchange(one) if self._cluster > 1 else ()
            yield from (f'{name}_value = merged("{how}", {name}_running)[0]' for name, how in one.reductions.items())

    def _exchange(self, one: Sweep) -> Iterator[str]:
        """The running results of the cluster's programs take the place of those of this one's threads."""
        for name, primitive in one.reductions.items():
            offset = self.exchange_bytes // len(self._reductions) * self._reductions.index(name)
            yield f"{name}_shares = address + cluster * {self.exchange_bytes} + {offset}"
            yield f'publish(merged("{primitive}", {name}_running), {name}_shares, rank, {self._cluster})'
        yield "await_cluster()"
        yield from (f"{x}_running = gathered({x}_running, {x}_shares, {self._cluster})" for x in one.reductions)

    def _pick(self, block: Block, name: str) -> Iterator[str]:
        yield f"column = {self._call(block, f'{name}_place')} + tl.zeros(({self._blocking.rows}, 1), tl.int32)"
        yield "in_columns = (column >= 0) & (column < width)"
        yield from self._load_columns(block, f"{name}_term")
        yield f"{name}_value = tl.where(in_columns, {self._call(block, f'{name}_term')}, 0)"

    def _results(self, block: Block, title: str, outputs: list[Access]) -> Iterator[str]:
        results = [f"{access.name}_result" for access in outputs]
        yield f"{', '.join(results)} = {self._call(block, title)}"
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
        columns = self._blocking.columns
        steps, place = f"tl.cdiv(width, {columns * self._cluster})", "step"
        place = f"({steps} - 1 - {place})" if index % 2 else place
        place = f"({place} * {self._cluster} + rank)" if self._cluster > 1 else place
        lines = [
            f"left = {place} * {columns}",
            *block.columns(columns, "left"),
            *self._load_columns(block, title),
            *body,
        ]
        return [f"for step in range({steps}):", *indented(lines)]

    def _load_columns(self, block: Block, title: str) -> Iterator[str]:
        reads = self.functions[f"{self._name}_{title}"].reads
        return block.load(x for x in self._loop.inputs if x.by_column and x.name in reads)

    def _call(self, block: Block, title: str) -> str:
        return block.call(f"{self._name}_{title}", self.functions[f"{self._name}_{title}"])


def _neutral(primitive: str, kind: Kind, shape: tuple[int, ...]) -> str:
    number = neutral(primitive, kind)
    return f"tl.full({shape}, {f'float({str(number)!r})' if kind is FLOAT else number}, {wide_type(kind)})"

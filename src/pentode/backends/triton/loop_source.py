"""A formula's loop as a Triton kernel, with one program to a tile.

Tensors come as plain addresses, and a tile finds out for itself whether it may use 16-byte accesses. So no size or
alignment needs a kernel of its own, and one odd tensor does not slow the others of its list. A formula with an axis
does have a kernel for each case, since the narrow accesses' registers would halve the occupancy of the wide ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from pentode.backends.loops import Loop, Tile
from pentode.backends.triton.formulas import define, function_source
from pentode.backends.triton.row_source import RowWriter
from pentode.backends.triton.row_tiles import Blocking, blocking_of
from pentode.backends.triton.tile_source import Block, alignment_test, entry_words, find_entry, find_tile, indented
from pentode.formula import Formula

WARPS = 4


@dataclass(frozen=True)
class LoopKernel:
    loop: Loop
    tile: Tile
    is_tabled: bool  # it looks its entry up in a table; otherwise its one entry is in its parameters
    is_aligned: bool | None = None  # every tile is, or none need be; by default each finds out
    cluster: int = 1  # programs that share each tile, and must be launched as a cluster

    @property
    def parameters(self) -> dict[str, torch.dtype]:
        integers = ["table", "entries"] if self.is_tabled else entry_words(self.loop)
        integers += ["address"] * (self.cluster > 1)  # of its exchange: no tensor's has this name
        numbers = {f"{name}_value": self.loop.formula.inputs[name] for name, _ in self.loop.numbers}
        return dict.fromkeys(integers, torch.int64) | numbers

    @property
    def warps(self) -> int:
        return self._blocking.warps if self.loop.has_rows else WARPS

    @property
    def row_writer(self) -> RowWriter:
        return RowWriter(self.loop, self.tile, self._blocking, self.cluster)

    @property
    def _blocking(self) -> Blocking:
        return blocking_of(self.loop, self.tile, self.is_aligned is not False, self.cluster)

    @property
    def source(self) -> str:
        return _source(self)

    @property
    def function(self) -> Any:
        return define(self.source, f"{self.loop.formula.name}_kernel")


@cache
def _source(kernel: LoopKernel) -> str:
    loop, tile, name = kernel.loop, kernel.tile, kernel.loop.formula.name
    writer = kernel.row_writer if loop.has_rows else None
    functions, compute = (writer.functions, writer.lines) if writer else (_functions(loop), partial(_lines, tile))
    body = [*find_entry(loop, kernel.is_tabled, kernel.cluster), *find_tile(loop, tile)]
    if kernel.is_aligned is None and (test := alignment_test(loop)):
        body += [f"if {test}:", *indented(compute(Block(loop, True))), "else:", *indented(compute(Block(loop, False)))]
    else:
        body += compute(Block(loop, bool(kernel.is_aligned)))
    lines = ["@triton.jit", f"def {name}_kernel({', '.join(kernel.parameters)}):", *indented(body), ""]
    return "\n\n".join([*(function_source(part, title) for title, part in functions.items()), "\n".join(lines)])


def _functions(loop: Loop) -> dict[str, Formula]:
    names = (f"{loop.formula.name}_{part}" for part in (("condition", "if", "else") if loop.branches else ("formula",)))
    return dict(zip(names, loop.branches or [loop.formula.expanded], strict=True))


def _lines(tile: Tile, block: Block) -> Iterator[str]:
    def stored(title: str) -> Iterator[str]:
        results = [f"{title}_{index}" for index in range(len(loop.outputs))]
        yield f"{', '.join(results)} = {block.call(title, functions[title])}"
        for result, access, terms in zip(results, loop.outputs, loop.formula.values, strict=True):
            if any(access.summed):
                axis = f", {int(access.by_row)}, keep_dims=True" if access.by_row or access.by_column else ""
                result = f"tl.sum(tl.where({'in_rows & ' * (loop.rank > 1)}in_columns, {result}, 0){axis})"
            yield block.store(access, result, terms.kind)

    functions = _functions(loop := block.loop)
    yield from block.rows(tile.rows) if loop.rank > 1 else ()
    yield from (*block.columns(tile.columns), *block.load(loop.inputs), *block.await_readers())
    first, *sides = functions
    if sides:
        yield f"if {block.call(first, functions[first])}:"
        yield from (*indented(stored(sides[0])), "else:", *indented(stored(sides[1])))
    else:
        yield from stored(first)

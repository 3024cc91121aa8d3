"""A formula's loop as a Triton kernel, with one program to a tile.

Tensors come as plain addresses, and a tile finds out for itself whether it may use 16-byte accesses. So no size or
alignment needs a kernel of its own, and one odd tensor does not slow the others of its list.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from pentode.backends.loops import Access, Loop, Tile
from pentode.backends.triton.formulas import define, function_source
from pentode.core.facts import dtype_name
from pentode.formula import Formula
from pentode.formula.expression import INT64, KINDS, WIDE

_ACCESS_BYTES = 16


@dataclass(frozen=True)
class LoopKernel:
    loop: Loop
    tile: Tile
    is_tabled: bool  # it looks its entry up in a table; otherwise its one entry is in its parameters

    @property
    def parameters(self) -> dict[str, torch.dtype]:
        integers = ["table", "entries"] if self.is_tabled else _entry_words(self.loop)
        numbers = {f"{name}_value": self.loop.formula.inputs[name] for name, _ in self.loop.numbers}
        return dict.fromkeys(integers, torch.int64) | numbers

    @property
    def source(self) -> str:
        return _source(self)

    @property
    def function(self) -> Any:
        return define(self.source, f"{self.loop.formula.name}_kernel")


def vector_length(loop: Loop) -> int:
    """The elements in one access of the narrowest tensor."""
    return _ACCESS_BYTES // min((a.dtype.itemsize for a in loop.tensors if _is_dense(a)), default=4)


def _is_dense(access: Access) -> bool:
    return access.strides[-1] == 1


def _entry_words(loop: Loop) -> list[str]:
    return [*loop.words, *(f"{access.name}_address" for access in loop.tensors)]


@cache
def _source(kernel: LoopKernel) -> str:
    loop, name = kernel.loop, kernel.loop.formula.name
    dense = [access for access in loop.tensors if _is_dense(access)]
    body = [*_find_entry(loop, kernel.is_tabled), *_find_tile(loop, kernel.tile)]
    if dense:
        row_strides = (f"{_stride(a, loop.rank - 2)} * {a.dtype.itemsize}" for a in dense if a.by_row)
        spans = " | ".join([*(f"{access.name}_corner" for access in dense), *row_strides])
        body += [f"if (({spans}) % {_ACCESS_BYTES} == 0) & (width % {vector_length(loop)} == 0):"]
        body += [*_indented(_compute(loop, aligned=True)), "else:", *_indented(_compute(loop, aligned=False))]
    else:
        body += _compute(loop, aligned=False)
    lines = ["@triton.jit", f"def {name}_kernel({', '.join(kernel.parameters)}):", *_indented(body), ""]
    return "\n\n".join([*(function_source(part, title) for title, part in _functions(loop).items()), "\n".join(lines)])


def _functions(loop: Loop) -> dict[str, Formula]:
    names = (f"{loop.formula.name}_{part}" for part in (("condition", "if", "else") if loop.branches else ("formula",)))
    return dict(zip(names, loop.branches or [loop.formula.expanded], strict=True))


def _find_entry(loop: Loop, is_tabled: bool) -> Iterator[str]:
    yield "tile = tl.program_id(0)"
    words = _entry_words(loop)
    if not is_tabled:
        return
    yield "first = tl.cast(table, tl.int64).to(tl.pointer_type(tl.int64))"
    yield "low, high = tl.full((), 0, tl.int32), tl.cast(entries, tl.int32)"
    yield "while high - low > 1:"
    yield "    middle = (low + high) >> 1"
    yield f"    has_begun = tl.load(first + middle * {1 + len(words)}) <= tile"
    yield "    low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)"
    yield f"entry = first + low * {1 + len(words)}"
    yield "tile -= tl.load(entry).to(tl.int32)"
    yield from (f"{word} = tl.load(entry + {index})" for index, word in enumerate(words, 1))


def _find_tile(loop: Loop, tile: Tile) -> Iterator[str]:
    for axis, span in zip(reversed(range(loop.rank)), [tile.columns, tile.rows, *[1] * loop.rank], strict=False):
        if axis:
            yield f"count{axis} = tl.cast((size{axis} + {span - 1}) >> {span.bit_length() - 1}, tl.int32)"
            yield f"number{axis}, tile = (tile % count{axis}).to(tl.int64), tile // count{axis}"
        else:
            yield "number0 = tile.to(tl.int64)"
        yield f"start{axis} = number{axis} * {span}"
    yield f"width = tl.minimum(size{loop.rank - 1} - start{loop.rank - 1}, {tile.columns}).to(tl.int32)"
    yield f"column = tl.arange(0, {tile.columns})" + "[None, :]" * (loop.rank > 1)
    if loop.rank > 1:
        yield f"row = tl.arange(0, {tile.rows})[:, None]"
        yield f"in_rows = row < tl.minimum(size{loop.rank - 2} - start{loop.rank - 2}, {tile.rows}).to(tl.int32)"
    for access in loop.tensors:
        steps = [
            _times(f"{'number' if is_summed else 'start'}{axis}", _stride(access, axis))
            for axis, is_summed in enumerate(access.summed)
            if access.strides[axis] != 0
        ]
        offset = f" + ({' + '.join(steps)}) * {access.dtype.itemsize}" if steps else ""
        yield f"{access.name}_corner = tl.cast({access.name}_address, tl.int64){offset}"


def _compute(loop: Loop, aligned: bool) -> Iterator[str]:
    def multiple(text: str, unit: int) -> str:
        return f"({text} // {unit} * {unit})" if aligned else text  # which Triton can then see that it is

    def located(access: Access) -> tuple[str, str]:
        """The pointers, and the mask as a last argument."""
        pointers = f"{access.name}_corner.to(tl.pointer_type({_stored_type(access)}))"
        row_stride = _stride(access, loop.rank - 2)
        if aligned and _is_dense(access):
            pointers = f"tl.multiple_of({pointers}, {_ACCESS_BYTES})"
            row_stride = multiple(row_stride, _ACCESS_BYTES // access.dtype.itemsize)
        pointers += f" + {_times('row', row_stride)}" * access.by_row
        pointers += f" + {_times('column', _stride(access, loop.rank - 1))}" * access.by_column
        mask = " & ".join(["in_rows"] * access.by_row + ["in_columns"] * access.by_column)
        return pointers, mask and f", {mask}"

    def called(title: str) -> str:
        numbers = {name: f"tl.cast({name}_value, tl.{dtype_name(dtypes[name])})" for name, _ in loop.numbers}
        arguments = (numbers.get(name, f"{name}_value") for name in dtypes if name in functions[title].reads)
        return f"{title}({', '.join(arguments)})"

    def stored(title: str) -> Iterator[str]:
        results = [f"{title}_{index}" for index in range(len(loop.outputs))]
        yield f"{', '.join(results)} = {called(title)}"
        for result, access, terms in zip(results, loop.outputs, loop.formula.values, strict=True):
            if any(access.summed):
                axis = f", {int(access.by_row)}, keep_dims=True" if access.by_row or access.by_column else ""
                result = f"tl.sum(tl.where({'in_rows & ' * (loop.rank > 1)}in_columns, {result}, 0){axis})"
            if access.divides and terms.kind is INT64:
                result = f"({result}.to(tl.float64) / tl.cast({access.name}_divisor, tl.float64)).to(tl.float32)"
            elif access.divides:
                result = f"tl.div_rn({result}, tl.cast({access.name}_divisor, tl.float32))"
            pointers, mask = located(access)
            yield f"tl.store({pointers}, rounded({result}, {_stored_type(access)}){mask})"

    dtypes, functions = loop.formula.inputs, _functions(loop)
    yield f"in_columns = column < {multiple('width', vector_length(loop))}"
    for access in loop.inputs:
        widened = " != 0" if access.dtype == torch.bool else f".to(tl.{dtype_name(WIDE[KINDS[access.dtype]])})"
        yield f"{access.name}_value = tl.load({''.join(located(access))}){widened}"
    layouts = {(access.dtype.itemsize, access.strides) for access in loop.tensors if access.by_row or access.by_column}
    if loop.formula.overwrites and len(layouts) > 1:
        yield "tl.debug_barrier()  # another warp may read the element that this one overwrites"
    first, *sides = functions
    if sides:
        yield from (f"if {called(first)}:", *_indented(stored(sides[0])), "else:", *_indented(stored(sides[1])))
    else:
        yield from stored(first)


def _stride(access: Access, axis: int) -> str:
    known = access.strides[axis]
    return f"tl.cast({access.name}_stride{axis}, tl.int64)" if known is None else str(known)


def _times(index: str, stride: str) -> str:
    return index if stride == "1" else f"{index} * {stride}"


def _stored_type(access: Access) -> str:
    return "tl.uint8" if access.dtype == torch.bool else f"tl.{dtype_name(access.dtype)}"


def _indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"    {line}" for line in lines]

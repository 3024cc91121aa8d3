"""Lines of Triton that find a tile of a formula's loop, and load and store it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import gcd

import torch

from pentode.backends.loops import Access, Entry, Loop, Tile
from pentode.core.facts import dtype_name
from pentode.formula import Formula
from pentode.formula.expression import INT64, KINDS, WIDE, Kind

_ACCESS_BYTES = 16


def vector_length(loop: Loop) -> int:
    """The elements in one access of the narrowest tensor."""
    return _ACCESS_BYTES // min((a.dtype.itemsize for a in loop.tensors if _is_dense(a)), default=4)


def entry_words(loop: Loop) -> list[str]:
    return [*loop.words, *map(_base, loop.tensors)]


def find_entry(loop: Loop, is_tabled: bool, cluster: int) -> Iterator[str]:
    yield "tile = tl.program_id(0)"
    if cluster > 1:
        yield f"tile, rank = tile // {cluster}, tile % {cluster}"
        yield "cluster = tile.to(tl.int64)"
    words = entry_words(loop)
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


def find_tile(loop: Loop, tile: Tile) -> Iterator[str]:
    for axis, span in zip(reversed(range(loop.rank)), [tile.columns, tile.rows, *[1] * loop.rank], strict=False):
        if axis:
            yield f"count{axis} = tl.cast((size{axis} + {span - 1}) >> {span.bit_length() - 1}, tl.int32)"
            yield f"number{axis}, tile = (tile % count{axis}).to(tl.int64), tile // count{axis}"
        else:
            yield "number0 = tile.to(tl.int64)"
        yield f"start{axis} = number{axis} * {span}"
    yield f"width = tl.minimum(size{loop.rank - 1} - start{loop.rank - 1}, {tile.columns}).to(tl.int32)"
    if loop.rank > 1:
        yield f"height = tl.minimum(size{loop.rank - 2} - start{loop.rank - 2}, {tile.rows}).to(tl.int32)"
    for access in loop.tensors:
        steps = [
            _times(f"{'number' if is_summed else 'start'}{axis}", _stride(access, axis))
            for axis, is_summed in enumerate(access.summed)
            if access.strides[axis] != 0
        ]
        offset = f" + ({' + '.join(steps)}) * {access.itemsize}" if steps else ""
        yield f"{access.name}_corner = tl.cast({_base(access)}, tl.int64){offset}"


def alignment_test(loop: Loop) -> str | None:
    """Whether the tile may use 16-byte accesses, if it has any use for them."""
    if not (dense := [access for access in loop.tensors if _is_dense(access)]):
        return None
    row_strides = (f"{_stride(a, loop.rank - 2)} * {a.dtype.itemsize}" for a in dense if a.by_row)
    spans = " | ".join([*(f"{access.name}_corner" for access in dense), *row_strides])
    return f"(({spans}) % {_ACCESS_BYTES} == 0) & (width % {vector_length(loop)} == 0)"


def has_aligned_rows(loop: Loop, entry: Entry) -> bool:
    """Whether every tile would pass that test, if the tensors themselves are aligned."""
    sizes, steps = entry.words[: loop.rank], list[int]()
    for access, view in zip(loop.tensors, entry.views, strict=True):
        if _is_dense(access):
            outer = (stride for stride, size in zip(view.strides[:-1], sizes, strict=False) if size > 1)
            steps += [view.offset, *(stride * access.itemsize for stride in outer)]
    return gcd(_ACCESS_BYTES, *steps) == _ACCESS_BYTES and sizes[-1] % vector_length(loop) == 0


def are_aligned(addresses: Sequence[int], loop: Loop) -> bool:
    """Of its tensors. Usually all are, and then it need not find the dense ones."""
    return gcd(_ACCESS_BYTES, *addresses) == _ACCESS_BYTES or not any(
        address % _ACCESS_BYTES and _is_dense(access) for address, access in zip(addresses, loop.tensors, strict=False)
    )


@dataclass(frozen=True)
class Block:
    """The part of a tile that is in registers, at the kernel's `row` and `column`."""

    loop: Loop
    is_aligned: bool
    evicts: bool = False  # its elements leave the caches first

    def rows(self, count: int, first: str = "") -> Iterator[str]:
        yield f"row = {first and first + ' + '}tl.arange(0, {count})[:, None]"
        yield "in_rows = row < height"

    def columns(self, count: int, first: str = "") -> Iterator[str]:
        yield f"column = {first and first + ' + '}tl.arange(0, {count})" + "[None, :]" * (self.loop.rank > 1)
        yield f"in_columns = column < {self._multiple('width', vector_length(self.loop))}"

    def load(self, accesses: Iterable[Access]) -> Iterator[str]:
        for access in accesses:
            widened = " != 0" if access.dtype == torch.bool else f".to({wide_type(KINDS[access.dtype])})"
            source = "({})" if access.is_position else "tl.load({}{})"
            yield f"{access.name}_value = {source.format(*self.located(access))}{widened}"

    def call(self, title: str, function: Formula) -> str:
        dtypes = function.inputs
        numbers = {name: f"tl.cast({name}_value, tl.{dtype_name(dtypes[name])})" for name, _ in self.loop.numbers}
        arguments = (numbers.get(name, f"{name}_value") for name in dtypes if name in function.reads)
        return f"{title}({', '.join(arguments)})"

    def store(self, access: Access, value: str, kind: Kind) -> str:
        if access.divides and kind is INT64:
            value = f"({value}.to(tl.float64) / tl.cast({access.name}_divisor, tl.float64)).to(tl.float32)"
        elif access.divides:
            value = f"tl.div_rn({value}, tl.cast({access.name}_divisor, tl.float32))"
        pointers, mask = self.located(access)
        return f"tl.store({pointers}, rounded({value}, {_stored_type(access)}){mask})"

    def located(self, access: Access) -> tuple[str, str]:
        """The pointers, and the mask and any hint as last arguments."""
        pointers, row_stride = f"{access.name}_corner", _stride(access, self.loop.rank - 2)
        if not access.is_position:
            pointers += f".to(tl.pointer_type({_stored_type(access)}))"
        if self.is_aligned and _is_dense(access):
            pointers = f"tl.multiple_of({pointers}, {_ACCESS_BYTES})"
            row_stride = self._multiple(row_stride, _ACCESS_BYTES // access.dtype.itemsize)
        pointers += f" + {_times('row', row_stride)}" * access.by_row
        pointers += f" + {_times('column', _stride(access, self.loop.rank - 1))}" * access.by_column
        mask = " & ".join(["in_rows"] * access.by_row + ["in_columns"] * access.by_column)
        policy = ', eviction_policy="evict_first"' * (self.evicts and access.by_row and not access.is_position)
        return pointers, mask and f", {mask}{policy}"

    def await_readers(self) -> Iterator[str]:
        layouts = {(x.dtype.itemsize, x.strides) for x in self.loop.tensors if x.by_row or x.by_column}
        if self.loop.formula.overwrites and (len(layouts) > 1 or self.loop.has_rows):
            yield "tl.debug_barrier()  # another warp may read the element that this one overwrites"

    def _multiple(self, text: str, unit: int) -> str:
        return f"({text} // {unit} * {unit})" if self.is_aligned else text  # which Triton can then see that it is


def wide_type(kind: Kind) -> str:
    return f"tl.{dtype_name(WIDE[kind])}"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _is_dense(access: Access) -> bool:
    return access.strides[-1] == 1 and not access.is_position


def _base(access: Access) -> str:
    """A launcher takes any word that is named an address for one, which a replay must move."""
    return f"{access.name}_{'origin' if access.is_position else 'address'}"


def _stride(access: Access, axis: int) -> str:
    known = access.strides[axis]
    return f"tl.cast({access.name}_stride{axis}, tl.int64)" if known is None else str(known)


def _times(index: str, stride: str) -> str:
    return index if stride == "1" else f"{index} * {stride}"


def _stored_type(access: Access) -> str:
    return "tl.uint8" if access.dtype == torch.bool else f"tl.{dtype_name(access.dtype)}"

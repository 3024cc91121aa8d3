"""Lay a formula's work out as tiled loops, for any backend that compiles.

Axes are sorted by stride and merged where every tensor allows, so most work ends with one axis or two. A tile covers
the last two: its rows and columns. A sum that spans tiles leaves one partial for each, which a later pass adds up, so
there are no atomics and the result does not depend on timing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from pentode.core.sizes import ceil_div, round_up
from pentode.formula import Formula, Result
from pentode.formula.branches import branches
from pentode.formula.expression import WIDE, Kind, variable
from pentode.formula.formula import unused_name
from pentode.formula.rows import LENGTH

# Does a call's work, or queues it, given its tensors, their addresses and its numbers.
Runner = Callable[[Sequence[Tensor], Sequence[int], Sequence[float]], None]

# The last two slots. The address of a position is its value, counted from 0, and the other is the partials' buffer.
POSITION, SCRATCH = -2, -1


class View(NamedTuple):
    slot: int  # among the call's tensors
    strides: tuple[int, ...]  # for each axis of the job; 0 where an input is broadcast or an output is summed
    offset: int = 0  # in bytes
    divisor: int = 1  # of a mean


@dataclass(frozen=True)
class Job:
    """One formula over one space, which is not empty and has at least one axis."""

    formula: Formula
    sizes: tuple[int, ...]
    inputs: Mapping[str, View]  # the tensors that it reads
    numbers: Mapping[str, int]  # and the numbers, by their places among the call's
    outputs: tuple[View, ...]
    axis: int | None = None  # along which its formula reduces


@dataclass(frozen=True)
class Access:
    """What a kernel knows of a tensor when it is compiled."""

    name: str
    dtype: torch.dtype
    strides: tuple[int | None, ...]  # None comes at run time
    summed: tuple[bool, ...]  # along such an axis, a tile has one element
    divides: bool
    is_position: bool = False

    @property
    def by_row(self) -> bool:
        return len(self.strides) > 1 and self.strides[-2] != 0 and not self.summed[-2]

    @property
    def by_column(self) -> bool:
        return self.strides[-1] != 0 and not self.summed[-1]

    @property
    def itemsize(self) -> int:
        """The step in its address that a stride of 1 makes."""
        return 1 if self.is_position else self.dtype.itemsize

    @property
    def is_transposed(self) -> bool:
        return self.by_row and self.by_column and self.strides[-2:] == (1, None) and not self.is_position


@dataclass(frozen=True)
class Loop:
    """Everything that a kernel is compiled for. No size is part of it."""

    formula: Formula
    numbers: tuple[tuple[str, int], ...]
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]  # one that overwrites an input is that input's
    has_rows: bool = False  # the formula reduces along the columns, so a tile has all of them

    @property
    def rank(self) -> int:
        return len(self.outputs[0].strides)

    @property
    def tensors(self) -> list[Access]:
        return list(dict.fromkeys(self.inputs + self.outputs))

    @property
    def length(self) -> str:
        """The name of the input that holds a row's length, if the formula has one."""
        return next((x.name for x in self.inputs if x.is_position and x.name.startswith(LENGTH)), "")

    @property
    def position(self) -> str:
        """Likewise for an element's column."""
        return next((x.name for x in self.inputs if x.is_position and x.by_column), "")

    @property
    def branches(self) -> tuple[Formula, Formula, Formula] | None:
        per_element = tuple(a.name for a in self.inputs if a.by_row or a.by_column)
        return None if self.has_rows else _branches(self.formula, per_element)

    @property
    def words(self) -> list[str]:
        """The names of the integers that describe an entry."""
        names = [f"size{axis}" for axis in range(self.rank)]
        for access in self.tensors:
            names += [f"{access.name}_stride{axis}" for axis, stride in enumerate(access.strides) if stride is None]
            names += [f"{access.name}_divisor"] * access.divides
        return names


class Tile(NamedTuple):
    rows: int
    columns: int

    def counts(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """How many tiles lie along each axis."""
        return (*sizes[:-2], *map(ceil_div, sizes[-2:], self[-len(sizes[-2:]) :]))


class Entry(NamedTuple):
    tiles: int
    words: list[int]  # as `Loop.words` names them
    views: list[View]  # of `Loop.tensors`


@dataclass
class Pass:
    """One launch."""

    loop: Loop
    tile: Tile
    entries: list[Entry] = field(default_factory=list)

    @property
    def ends(self) -> list[int]:
        """For each entry, the number of tiles up to its end."""
        return list(accumulate(entry.tiles for entry in self.entries))


Tiling = Callable[[Loop, tuple[int, ...]], Tile]  # at least 2 along any axis that is summed


class _Unfinished(NamedTuple):
    result: Result
    partials: View
    output: View


def plan_passes(jobs: Sequence[Job], tiling: Tiling) -> tuple[list[Pass], int]:
    """The passes, in order, and the bytes of scratch that they need. Jobs that can share a pass do."""
    passes: list[Pass] = []
    scratch_bytes = 0
    while jobs:
        level: dict[tuple[Loop, Tile], Pass] = {}
        next_jobs: list[Job] = []
        for job in map(_simplified, jobs):
            summed = [_summed_in_tile(view) for view in job.outputs]
            tile = tiling(_loop(job, summed), job.sizes)
            counts, outputs = tile.counts(job.sizes), list(job.outputs)
            unfinished: dict[tuple[tuple[int, ...], ...], list[_Unfinished]] = {}
            for index, (result, view) in enumerate(zip(job.formula.results, job.outputs, strict=True)):
                sizes = tuple(
                    (counts if is_summed else job.sizes)[axis] for axis, is_summed in enumerate(summed[index])
                )
                is_running_sum = job.axis is not None and summed[index][-2:] == (True, False)  # kept in its output
                if is_running_sum or any(size > 1 and not step for size, step in zip(sizes, view.strides, strict=True)):
                    outputs[index] = View(SCRATCH, dense_strides(sizes), scratch_bytes)
                    scratch_bytes += round_up(WIDE[result.value.kind].itemsize * prod(sizes), 64)
                    alike = unfinished.setdefault((sizes, view.strides), [])
                    alike.append(_Unfinished(result, outputs[index], view))
            next_jobs += [_totalling(sizes, alike) for (sizes, _), alike in unfinished.items()]
            loop = _loop(job := replace(job, outputs=tuple(outputs)), summed)
            level.setdefault((loop, tile), Pass(loop, tile)).entries.append(_entry(job, loop, prod(counts)))
        passes += level.values()
        jobs = next_jobs
    return passes, scratch_bytes


def dense_strides(sizes: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """With the axes in `order` from the outermost in."""
    strides, step = [0] * len(sizes), 1
    for axis in reversed(range(len(sizes)) if order is None else order):
        strides[axis], step = step, step * torch.sym_max(sizes[axis], 1)  # type: ignore[assignment]
    return tuple(strides)


def _simplified(job: Job) -> Job:
    views = [*job.outputs, *job.inputs.values()]
    axes = [axis for axis, size in enumerate(job.sizes) if size > 1 and axis != job.axis]
    axes = axes or [len(job.sizes) - 1] * (job.axis is None)
    if leader := next((view for view in views if all(view.strides[axis] for axis in axes)), None):
        axes.sort(key=lambda axis: -leader.strides[axis])

    merged: list[tuple[int, list[int]]] = []  # a size, and each view's stride
    for axis in axes:
        size, strides = job.sizes[axis], [view.strides[axis] for view in views]
        if merged and merged[-1][1] == [stride * size for stride in strides]:
            size *= merged.pop()[0]
        merged.append((size, strides))
    if job.axis is not None:
        lone_row = 1, [2] * len(views)  # with strides of which a kernel assumes nothing
        merged = [*(merged or [lone_row]), (job.sizes[job.axis], [view.strides[job.axis] for view in views])]

    # Any outer axis may be the rows. Take one that a sum needs, or else one along which a tensor is dense.
    outer = merged if job.axis is None else merged[:-1]
    summed = [axis for axis, (_, strides) in enumerate(outer) if 0 in strides[: len(job.outputs)]]
    dense = [axis for axis, (_, strides) in enumerate(merged[:-1]) if any(map(_is_across, strides, merged[-1][1]))]
    if (wanted := summed or dense) and wanted[-1] < len(merged) - 2:
        merged.insert(-1, merged.pop(wanted[-1]))

    new = [view._replace(strides=tuple(strides[index] for _, strides in merged)) for index, view in enumerate(views)]
    inputs = dict(zip(job.inputs, new[len(job.outputs) :], strict=True))
    sizes, axis_of_rows = tuple(size for size, _ in merged), None if job.axis is None else len(merged) - 1
    return Job(job.formula, sizes, inputs, job.numbers, tuple(new[: len(job.outputs)]), axis_of_rows)


def _is_across(outer_stride: int, column_stride: int) -> bool:
    return outer_stride == 1 and column_stride > 1


def _summed_in_tile(view: View) -> tuple[bool, ...]:
    return tuple(axis >= len(view.strides) - 2 and stride == 0 for axis, stride in enumerate(view.strides))


def _loop(job: Job, summed: list[tuple[bool, ...]]) -> Loop:
    def access(name: str, dtype: torch.dtype, view: View, axes: tuple[bool, ...], divides: bool = False) -> Access:
        in_tile = range(len(axes))[-2:]
        known = (s if axis in in_tile and s <= 1 and not axes[axis] else None for axis, s in enumerate(view.strides))
        return Access(name, dtype, tuple(known), axes, divides, view.slot == POSITION)

    formula, nowhere = job.formula, (False,) * len(job.sizes)
    inputs = {name: access(name, formula.inputs[name], view, nowhere) for name, view in job.inputs.items()}
    outputs = []
    for index, (result, view) in enumerate(zip(formula.results, job.outputs, strict=True)):
        if result.into in inputs and not result.reduction:
            outputs.append(inputs[result.into])
        else:
            dtype = WIDE[result.value.kind] if view.slot == SCRATCH else result.dtype
            name = unused_name(f"out{index}", formula.inputs)
            divides = result.reduction == "mean" and dtype.is_floating_point  # integer partials stay whole
            outputs.append(access(name, dtype, view, summed[index], divides))
    return Loop(formula, tuple(job.numbers.items()), tuple(inputs.values()), tuple(outputs), job.axis is not None)


def _entry(job: Job, loop: Loop, tiles: int) -> Entry:
    views = dict(zip(loop.inputs + loop.outputs, (*job.inputs.values(), *job.outputs), strict=True))

    def words() -> Iterator[int]:
        yield from job.sizes
        for access, view in views.items():
            yield from (stride for stride, known in zip(view.strides, access.strides, strict=True) if known is None)
            yield from [view.divisor] * access.divides

    return Entry(tiles, list(words()), list(views.values()))


@cache
def _branches(formula: Formula, per_element: tuple[str, ...]) -> tuple[Formula, Formula, Formula] | None:
    return branches(formula.expanded, per_element)


def _totalling(sizes: tuple[int, ...], sums: list[_Unfinished]) -> Job:
    partials = {f"partials{index}": unfinished.partials for index, unfinished in enumerate(sums)}
    formula = _totals(tuple((x.result.value.kind, x.result.dtype) for x in sums))
    return Job(formula, sizes, partials, {}, tuple(x.output for x in sums))


@cache
def _totals(sums: tuple[tuple[Kind, torch.dtype], ...]) -> Formula:
    """From the kind of each sum's partials, and the dtype of its result."""
    inputs = {f"partials{index}": WIDE[kind] for index, (kind, _) in enumerate(sums)}
    results = (
        Result(variable(name, kind), dtype, "mean" if dtype.is_floating_point else "sum")  # a sum divides by 1
        for name, (kind, dtype) in zip(inputs, sums, strict=True)
    )
    return Formula("totals", inputs, tuple(results))

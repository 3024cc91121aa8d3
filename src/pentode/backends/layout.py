"""Where a call's results go, and the jobs that fill them. No memory is touched, so fake tensors will do."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from pentode.backends.loops import POSITION, Job, View, dense_strides
from pentode.core.errors import ArgumentError, ArgumentTypeError, DeviceError
from pentode.formula import Formula
from pentode.formula.expression import T
from pentode.formula.rows import specialized, total, with_positions
from pentode.formula.shapes import Shape, Shapes
from pentode.ir.plan import Apply

Operand = Tensor | float


class Blank(NamedTuple):
    """A new tensor."""

    shape: Shape
    strides: tuple[int, ...]
    dtype: torch.dtype


def rows_of(formula: Formula, operands: Sequence[T]) -> list[Sequence[T]]:
    """A call on lists has one run of operands for each element. Its numbers are the same in every run."""
    width = len(formula.inputs)
    return [operands[start : start + width] for start in range(0, len(operands), width)]


def shapes_of(formula: Formula, row: Sequence[Operand]) -> Shapes:
    return Shapes(formula, [x.shape if isinstance(x, Tensor) else () for x in row])


def device_of(title: str, operands: Sequence[object]) -> torch.device:
    """As in PyTorch, a 0-d tensor on the CPU goes with any device."""
    devices = {x.device for x in operands if isinstance(x, Tensor) and (x.dim() or not x.is_cpu)}
    if len(devices) > 1:
        raise DeviceError(f"{title}: the tensors must share a device, but are on {sorted(map(str, devices))}")
    return devices.pop() if devices else torch.device("cpu")


def blanks_for(formula: Formula, row: Sequence[Operand], shapes: Shapes) -> list[Blank]:
    """Results are dense, with their axes in the order of the first operand that spans the space."""
    leader = next((x for x in row if isinstance(x, Tensor) and _spans(x, shapes.space)), None)
    order = None
    if leader is not None and not leader.is_contiguous():
        order = sorted(range(leader.dim()), key=lambda axis: -leader.stride()[axis])
    blanks = []
    for index, (result, shape) in enumerate(zip(formula.results, shapes.results, strict=True)):
        if not result.into:
            strides = dense_strides(shapes.aligned(index), order)[len(shapes.space) - len(shape) :]
            blanks.append(Blank(shape, (1,) if isinstance(result.per, int) else strides, result.dtype))
    return blanks


class Layout:
    """A call's tensors have slots: the operands in order, then the new results."""

    def __init__(self, formula: Formula, operands: Sequence[Operand]) -> None:
        self.formula, self.device = formula, device_of(formula.name, operands)
        self.jobs: list[Job] = []
        self.blanks: list[Blank] = []
        self.results: list[int] = []
        self.fills: list[tuple[int, float]] = []  # the sums and means of nothing
        self.operand_slots = sum(isinstance(x, Tensor) for x in operands)

        rows, slots = rows_of(formula, operands), count()
        first = dict(zip(formula.inputs, rows[0], strict=True))
        tensors = [name for name, x in first.items() if isinstance(x, Tensor)]
        self.numbers = [name for name in first if name not in tensors]
        # Tensors on the host are passed to a GPU as numbers, after the others.
        self.fetched = {name: slot for slot, name in enumerate(tensors) if self._is_elsewhere(first[name])}
        for row in rows:
            self._add(row, {name: next(slots) for name in tensors})

    def _add(self, row: Sequence[Operand], slots: dict[str, int]) -> None:
        formula, shapes = self.formula, shapes_of(self.formula, row)
        tensors = {name: x for name, x in zip(formula.inputs, row, strict=True) if isinstance(x, Tensor)}
        for name, tensor in tensors.items():
            self._check(name, tensor)

        sizes, blanks, outputs = shapes.space or (1,), iter(blanks_for(formula, row, shapes)), []
        for index, result in enumerate(formula.results):
            if result.into:
                slot, strides = slots[result.into], tensors[result.into].stride()
            else:
                slot, strides = self.operand_slots + len(self.blanks), (blank := next(blanks)).strides
                self.blanks.append(blank)
            aligned = shapes.aligned(index) or (1,)
            spread = _broadcast_strides(
                aligned, strides * len(sizes) if isinstance(result.per, int) else strides, sizes
            )
            is_mean = result.reduction == "mean"
            outputs.append(View(slot, spread, divisor=shapes.terms(index) if is_mean else 1))
            self.results.append(slot)
            if 0 in sizes and 0 not in shapes.results[index] and shapes.axis is not None and not sizes[shapes.axis]:
                raise ArgumentError(
                    f"{formula.name}: there is nothing along axis {formula.axis} of {list(sizes)} to reduce"
                )
            if 0 in sizes and result.reduction:
                self.fills.append((slot, torch.nan if is_mean else 0))

        if 0 not in sizes:
            inputs = {
                name: View(slots[name], _broadcast_strides(x.shape if shapes.space else (1,), x.stride(), sizes))
                for name, x in tensors.items()
                if name in formula.reads and name not in self.fetched
            }
            numbers = {name: i for i, name in enumerate([*self.numbers, *self.fetched]) if name in formula.reads}
            self.jobs.append(_job(Job(formula, sizes, inputs, numbers, tuple(outputs)), shapes))

    def _check(self, name: str, tensor: Tensor) -> None:
        title, is_written = self.formula.name, any(result.into == name for result in self.formula.results)
        if tensor.layout != torch.strided or tensor.is_nested:
            raise ArgumentTypeError(f"{title}: {name} must be a dense tensor")
        if self._is_elsewhere(tensor) != (name in self.fetched) or (is_written and name in self.fetched):
            raise DeviceError(f"{title}: {name} must be on {self.device}, like the other tensors")
        if is_written and _overlaps_itself(tensor):
            raise ArgumentError(f"{title}: {name} is overwritten, but its elements share memory: clone it first")

    def _is_elsewhere(self, operand: Operand) -> bool:
        return isinstance(operand, Tensor) and operand.device != self.device


def jobs_of(step: Apply) -> list[Job]:
    return Layout(step.formula, step.tensors).jobs


def _job(job: Job, shapes: Shapes) -> Job:
    """In a job with an axis, a result has one term for each row unless it is stored along that axis."""
    formula, rank, axis = job.formula, len(job.sizes), shapes.axis if shapes.rows and shapes.rows.axes else None
    if shapes.rows:
        results = zip(formula.results, job.outputs, shapes.rows.by_row, strict=True)
        values = [
            x.value if axis is None or is_by_row or view.strides[axis] else total(x.value, axis)
            for x, view, is_by_row in results
        ]
        formula = specialized(formula.with_values(values), shapes.rows)
        if not (formula.reduces or any(shapes.rows.by_row)):  # a backward pass that is given all its statistics
            axis = None
    formula, axes = with_positions(formula, rank)
    positions = {
        name: View(POSITION, tuple(int(x == own) for x in range(rank)), job.sizes[shapes.axis or 0] * (own is None))
        for name, own in axes.items()
        if name in formula.reads
    }
    return replace(job, formula=formula, inputs={**job.inputs, **positions}, axis=axis)


def _spans(tensor: Tensor, space: Shape) -> bool:
    return tensor.shape == space and all(step or size == 1 for size, step in zip(space, tensor.stride(), strict=True))


def _broadcast_strides(shape: Sequence[int], strides: Sequence[int], sizes: Shape) -> tuple[int, ...]:
    """0 along the axes that a tensor lacks or stretches, and 1 where it and the space both have one element."""
    padded = [0] * (len(shape) - len(strides)) + list(strides)
    own = zip(shape, padded, sizes[len(sizes) - len(shape) :], strict=True)
    return (0,) * (len(sizes) - len(shape)) + tuple(step if n > 1 else int(size == 1) for n, step, size in own)


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return tensor.numel() > 0
        reach += step * (size - 1)
    return False

"""Run a formula with its gradient recorded, if one is wanted. The backward pass is a formula, run the same way."""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pentode.backends.layout import Layout, Operand, rows_of
from pentode.core.errors import ArgumentError
from pentode.core.torch_private import below_autograd, has_tangent, is_under_transform
from pentode.formula import Formula
from pentode.formula.expression import checked_int32
from pentode.formula.formula import parse
from pentode.kernels.call import Call, is_virtual, is_watched, plans, split
from pentode.kernels.dispatch import dispatch, library
from pentode.kernels.gradients import backward_row, read_by_backward, saving_statistics
from pentode.kernels.overlap import Overlaps
from pentode.kernels.transforms import transformed

Key = TypeVar("Key", bound=Hashable)
Plan = Callable[[list[Tensor], list[float]], Sequence[Tensor]]  # of a call's tensors and its numbers


def execute(formula: Formula, operands: Sequence[Operand]) -> list[Tensor]:
    """The results of each run of operands, one run after another."""
    if (found := split(formula, operands)) is None:
        tensors, numbers = _parted(operands)
        if is_under_transform() or has_tangent(tensors):
            return [x for row in rows_of(formula, operands) for x in transformed(execute, formula, row)]
        return list(make_plan(formula, operands, dispatches=True)(tensors, numbers))
    key, tensors, numbers = found
    if (plan := plans.get(key)) is None:
        plan = plans.add(key, make_plan(formula, operands))
    return list(plan(tensors, numbers))


def execute_rows(
    rows: Sequence[tuple[Key, Sequence[Operand]]], run: Callable[[Key, list[Operand]], list[Tensor]]
) -> list[list[Tensor]]:
    """Each row's results, with one call for all the rows of one formula."""
    groups: dict[Key, list[int]] = {}
    for index, (formula, _) in enumerate(rows):
        groups.setdefault(formula, []).append(index)
    results: list[list[Tensor]] = [[] for _ in rows]
    for formula, indices in groups.items():
        flat = run(formula, [x for index in indices for x in rows[index][1]])
        width = len(flat) // len(indices)
        for place, index in enumerate(indices):
            results[index] = flat[place * width : (place + 1) * width]
    return results


def made_safe(rows: Sequence[tuple[Formula, Sequence[Operand]]]) -> list[tuple[Formula, Sequence[Operand]]]:
    """For rows that overwrite and take several calls: all are checked first, and none reads what another writes."""
    for formula, operands in rows:
        _wants_gradient(formula, operands)
        Layout(formula, operands)
        for x, dtype in zip(operands, formula.inputs.values(), strict=True):
            if type(x) is int and dtype == torch.int32:
                checked_int32(x)
    (formula, first), (tensors, numbers) = rows[0], _parted([x for _, operands in rows for x in operands])
    if is_watched(tensors):
        return list(rows)
    is_tensor = [isinstance(x, Tensor) for x in first]
    apart = Overlaps(formula, list(compress(formula.inputs, is_tensor)), tensors).separated(tensors)
    joined = rows_of(formula, _joined(is_tensor * len(rows), apart, numbers))
    return [(own, operands) for (own, _), operands in zip(rows, joined, strict=True)]


def make_plan(formula: Formula, operands: Sequence[Operand], dispatches: bool = False) -> Plan:
    """For operands like these. One that something is watching `dispatches`."""
    wants_gradient = _wants_gradient(formula, operands)
    is_tensor = [isinstance(x, Tensor) for x in operands]
    wanted = [isinstance(x, Tensor) and x.requires_grad for x in operands]
    saving, given = saving_statistics(formula, operands, wanted) if wants_gradient else (formula, formula)

    def dispatched(tensors: list[Tensor], numbers: list[float]) -> list[Tensor]:
        if not wants_gradient:
            return dispatch(saving.text, _joined(is_tensor, tensors, numbers))
        with below_autograd():
            return dispatch(saving.text, _joined(is_tensor, tensors, numbers))

    plan = dispatched if dispatches or not _is_in_memory(operands) else Call(saving, operands)
    return _Recorded(formula, given, operands, wanted, plan) if wants_gradient else plan


class _Unread(NamedTuple):
    """An operand whose shape is all that the backward pass needs."""

    shape: torch.Size
    dtype: torch.dtype


class _Recorded:
    """A plan under autograd. Its last results are statistics, which the formula that is differentiated is `given`."""

    def __init__(
        self, formula: Formula, given: Formula, operands: Sequence[Operand], wanted: list[bool], plan: Plan
    ) -> None:
        self.forward, self._formula, self.statistics = plan, given, len(given.inputs) - len(formula.inputs)
        self._is_tensor = [isinstance(x, Tensor) for x in operands] + [True] * self.statistics
        self._wanted = rows_of(given, wanted + [False] * self.statistics)
        runs = zip(rows_of(formula, wanted), rows_of(formula, operands), strict=True)
        is_read = [flag for own, row in runs for flag in read_by_backward(formula, row, own)]
        tensors = [(x, flag) for x, flag in zip(operands, is_read, strict=True) if isinstance(x, Tensor)]
        self.saved = [slot for slot, (_, flag) in enumerate(tensors) if flag]
        self._unread = [None if flag else _Unread(x.shape, x.dtype) for x, flag in tensors] + [None] * self.statistics
        self._needs = [x.requires_grad for x, _ in tensors]
        self._is_simple = len(self._wanted) == 1 and all(result.reduction != "mean" for result in formula.results)

    def __call__(self, tensors: list[Tensor], numbers: list[float]) -> Sequence[Tensor]:
        results: Sequence[Tensor] = _Function.apply(self, numbers, *tensors)
        return results

    def backward(self, saved: Sequence[Tensor], numbers: list[float], seeds: Sequence[Tensor | None]) -> list[Any]:
        """One for each tensor."""
        given = [seed for seed in seeds if seed is not None]
        if not given:
            return [None] * len(self._needs)
        found = split(self, (*saved, *seeds)) if self._is_simple and not torch.is_grad_enabled() else None
        if found and (call := plans.get(found[0])):
            return self._run_planned(call, saved, numbers, given)

        rest, formula = iter(saved), self._formula
        tensors = [given[0].new_empty((), dtype=x.dtype).expand(x.shape) if x else next(rest) for x in self._unread]
        rows, places, width = [], [], len(formula.results)
        for index, row in enumerate(rows_of(formula, _joined(self._is_tensor, tensors, numbers))):
            own, wanted = seeds[index * width : (index + 1) * width], tuple(self._wanted[index])
            if any(wanted) and any(seed is not None for seed in own):
                rows.append(backward_row(formula, row, own, wanted))
                places += [index * len(row) + place for place, is_wanted in enumerate(wanted) if is_wanted]
        if found and _is_in_memory(rows[0][1]):
            return self._run_planned(plans.add(found[0], Call(*rows[0])), saved, numbers, given)
        by_place = dict(zip(places, (x for row in execute_rows(rows, execute) for x in row), strict=True))
        return [by_place.get(place) for place, is_tensor in enumerate(self._is_tensor) if is_tensor][: len(self._needs)]

    def _run_planned(self, call: Call, saved: Sequence[Tensor], numbers: list[float], seeds: list[Tensor]) -> list[Any]:
        rest = iter(saved)  # any tensor may stand for one that is not read
        gradients = iter(call([seeds[0] if x else next(rest) for x in self._unread] + seeds, numbers))
        return [next(gradients) if needs else None for needs in self._needs]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorded: _Recorded, numbers: list[float], *tensors: Tensor) -> tuple[Tensor, ...]:
        results = recorded.forward(list(tensors), numbers)
        ctx.recorded, ctx.numbers, count = recorded, numbers, len(results) - recorded.statistics
        ctx.save_for_backward(*[tensors[slot] for slot in recorded.saved], *results[count:])
        ctx.set_materialize_grads(False)
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.recorded.backward(ctx.saved_tensors, ctx.numbers, seeds)


def _wants_gradient(formula: Formula, operands: Sequence[Operand]) -> bool:
    tensors, _ = _parted(operands)
    # Autograd then refuses a tangent, rather than lose it.
    is_wanted = (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)) or has_tangent(tensors)
    if is_wanted and formula.overwrites:
        raise ArgumentError(f"{formula.name} overwrites its arguments and has no gradient: call it in torch.no_grad()")
    return is_wanted


def _is_in_memory(operands: Sequence[Operand]) -> bool:
    return not any(isinstance(x, Tensor) and is_virtual(x) for x in operands)


def _parted(operands: Sequence[Operand]) -> tuple[list[Tensor], list[float]]:
    return [x for x in operands if isinstance(x, Tensor)], [x for x in operands if not isinstance(x, Tensor)]


def _joined(is_tensor: Sequence[bool], tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Operand]:
    next_tensor, next_number = iter(tensors), iter(numbers)
    return [next(next_tensor) if flag else next(next_number) for flag in is_tensor]


def _record_gradient(text: str, operands: list[Tensor]) -> list[Tensor]:
    if _wants_gradient(parse(text), operands):
        return list(make_plan(parse(text), operands, dispatches=True)(operands, []))
    with below_autograd():
        return list(torch.ops.pentode.formula(text, operands))


def _refuse_gradient(text: str, written: list[Tensor], others: list[Tensor]) -> None:
    _wants_gradient(parse(text), [*written, *others])
    with below_autograd():
        torch.ops.pentode.formula_(text, written, others)


library.impl("formula", _record_gradient, "Autograd")
library.impl("formula_", _refuse_gradient, "Autograd")

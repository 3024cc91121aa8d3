"""Send a formula through autograd, through PyTorch's dispatcher, or straight to its kernel.

The dispatcher is only for calls that something is watching: torch.compile, fake tensors, a FLOP counter. It sees two
operators, which take the formula as text.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from pentode.core.errors import ArgumentError
from pentode.formula import Formula
from pentode.formula.derivatives import backward
from pentode.formula.expression import walk
from pentode.formula.formula import parse
from pentode.formula.shapes import Shapes
from pentode.kernels.call import Call, plans, remember, split
from pentode.kernels.layout import Operand, blanks_for, device_of, rows_of, shapes_of

F = TypeVar("F", bound=Callable[..., Any])
Key = TypeVar("Key", bound=Hashable)

library = torch.library.Library("pentode", "FRAGMENT")
library.define("formula(str text, Tensor[] operands) -> Tensor[]")
library.define("formula_(str text, Tensor(a!)[] written, Tensor[] others) -> ()")


def constant_when_compiled(function: F) -> F:
    """As torch.compiler.assume_constant_result, which would make every user wait for Dynamo to load."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def execute(formula: Formula, operands: Sequence[Operand]) -> list[Tensor]:
    """The results of each run of operands, one run after another."""
    if not wants_gradient(operands):
        return _execute_below_autograd(formula, operands)
    if formula.overwrites:
        raise ArgumentError(f"{formula.name} overwrites its arguments and has no gradient: call it in torch.no_grad()")
    return list(_Differentiated.apply(formula, *operands))  # type: ignore[no-untyped-call]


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


def wants_gradient(operands: Sequence[object]) -> bool:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        return True  # which autograd then refuses, rather than lose the tangent
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def is_in_memory(operands: Sequence[object]) -> bool:
    """Whether the tensors' values are just what lies at their addresses."""
    return not any(isinstance(x, Tensor) and (x.is_meta or x.is_neg()) for x in operands)


def _execute_below_autograd(formula: Formula, operands: Sequence[Operand]) -> list[Tensor]:
    if (found := split(formula, operands)) is not None:
        key, tensors, numbers = found
        if (call := plans.get(key)) is None and is_in_memory(operands):
            remember(key, call := Call(formula, operands))
        if call is not None:
            results: list[Tensor] = call(tensors, numbers)
            return results
    return dispatch(formula.text, operands)


class _Outline(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    written: tuple[int, ...]
    overwriting: str  # the formula of the results that overwrite, if there are any
    making: str  # and of the rest


@constant_when_compiled
def _outline(text: str) -> tuple[Any, ...]:
    formula = parse(text)
    parts = formula.results[: len(formula.overwrites)], formula.results[len(formula.overwrites) :]
    texts = (replace(formula, results=results).text if results else "" for results in parts)
    return tuple(formula.inputs.values()), tuple(formula.overwrites), *texts


def dispatch(text: str, operands: Sequence[Operand]) -> list[Tensor]:
    """As `execute`, by way of the operators. Dynamo can trace this."""
    outline = _Outline(*_outline(text))
    width, written = len(outline.dtypes), outline.written
    tensors = [as_tensor(x, outline.dtypes[index % width], operands) for index, x in enumerate(operands)]
    # An operator that mutates returns nothing, so any new results come first, from the old values.
    made: list[Tensor] = list(torch.ops.pentode.formula(outline.making, tensors)) if outline.making else []
    if not written:
        return made
    others = [x for index, x in enumerate(tensors) if index % width not in written]
    overwritten = [tensors[start + place] for start in range(0, len(tensors), width) for place in written]
    torch.ops.pentode.formula_(outline.overwriting, overwritten, others)
    rows = len(tensors) // width
    parts = (overwritten, len(written)), (made, len(made) // rows)
    return [x for row in range(rows) for part, size in parts for x in part[row * size : (row + 1) * size]]


def as_tensor(operand: Operand, dtype: torch.dtype, beside: Sequence[object]) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    # Dynamo makes a number that changes into an input of its graph only where it meets a tensor in arithmetic.
    return torch.ones((), dtype=dtype, device=device_of("a formula", beside)) * operand


class _Unread(NamedTuple):
    """An operand whose shape is all that the backward pass needs."""

    shape: torch.Size
    dtype: torch.dtype


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Formula, *operands: Operand) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            results = _execute_below_autograd(formula, operands)
        ctx.formula, ctx.operands, saved = formula, [], []
        for row, wanted in zip(rows_of(formula, operands), rows_of(formula, ctx.needs_input_grad[1:]), strict=True):
            for x, is_read in zip(row, _read_by_backward(formula, tuple(wanted)), strict=True):
                if not isinstance(x, Tensor):
                    ctx.operands.append(x)
                else:
                    ctx.operands.append(None if is_read else _Unread(x.shape, x.dtype))
                    saved += [x] * is_read
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x in results if not x.is_floating_point()))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        formula, saved, width = ctx.formula, iter(ctx.saved_tensors), len(ctx.formula.results)
        operands = [next(saved) if x is None else x for x in ctx.operands]
        rows, places = [], []
        for index, row in enumerate(rows_of(formula, operands)):
            seeds, start = gradients[index * width : (index + 1) * width], 1 + index * len(row)
            wanted = ctx.needs_input_grad[start : start + len(row)]
            if any(wanted) and any(seed is not None for seed in seeds):
                rows.append(_backward_row(formula, row, seeds, wanted))
                places += [start + place for place, is_wanted in enumerate(wanted) if is_wanted]
        found = dict(zip(places, (x for row in execute_rows(rows, execute) for x in row), strict=True))
        return tuple(found.get(place) for place in range(1 + len(operands)))


@cache
def _read_by_backward(formula: Formula, wanted: tuple[bool, ...]) -> list[bool]:
    seeds = tuple(result.dtype if result.dtype.is_floating_point else None for result in formula.results)
    nodes = set(walk(backward(formula, seeds, wanted).values, values_only=False))
    return [x in nodes for x in formula.variables]


def _backward_row(
    formula: Formula, saved: Sequence[Any], gradients: Sequence[Tensor | None], wanted: tuple[bool, ...]
) -> tuple[Formula, list[Operand]]:
    like = next(gradient for gradient in gradients if gradient is not None)
    row = [like.new_empty((), dtype=x.dtype).expand(x.shape) if isinstance(x, _Unread) else x for x in saved]
    seeds, shapes = list(gradients), None
    for index, (result, seed) in enumerate(zip(formula.results, gradients, strict=True)):
        if seed is not None and (result.reduction == "mean" or isinstance(result.per, int)):
            shapes = shapes or shapes_of(formula, row)
            seed = seed.reshape(shapes.aligned(index))
            seeds[index] = seed.float() / shapes.terms(index) if result.reduction == "mean" else seed
    dtypes = tuple(None if seed is None else seed.dtype for seed in seeds)
    return backward(formula, dtypes, wanted), [*row, *(seed for seed in seeds if seed is not None)]


def _merged(formula: Formula, written: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """The operands of `formula_`, in their order."""
    places, rest = formula.overwrites, iter(others)
    return [
        written[start + places.index(place)] if place in places else next(rest)
        for start in range(0, len(written), len(places))
        for place in range(len(formula.inputs))
    ]


def _run(text: str, operands: list[Tensor]) -> list[Tensor]:
    formula = parse(text)
    key = formula, *((x.dtype, x.shape, x.stride(), x.device) for x in operands)
    if (call := plans.get(key)) is None:
        remember(key, call := Call(formula, operands))
    results: list[Tensor] = call(operands, [])
    return results


def _run_overwriting(text: str, written: list[Tensor], others: list[Tensor]) -> None:
    _run(text, _merged(parse(text), written, others))


def _allocate(text: str, operands: list[Tensor]) -> list[Tensor]:
    formula = parse(text)
    device, rows = device_of(formula.name, operands), rows_of(formula, operands)
    blanks = [blank for row in rows for blank in blanks_for(formula, row, shapes_of(formula, row))]
    return [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in blanks]


def _check_overwriting(text: str, written: list[Tensor], others: list[Tensor]) -> None:
    _allocate(text, _merged(parse(text), written, others))


def _record_gradient(text: str, operands: list[Tensor]) -> list[Tensor]:
    if wants_gradient(operands):
        return execute(parse(text), operands)
    with torch._C._AutoDispatchBelowAutograd():
        return list(torch.ops.pentode.formula(text, operands))


@register_flop_formula([torch.ops.pentode.formula, torch.ops.pentode.formula_], get_raw=True)
def _count_operations(text: str, *lists: list[Tensor], out_val: object) -> int:
    formula = parse(text)
    operands = _merged(formula, *lists) if formula.overwrites else lists[0]
    every: list[Shapes] = [shapes_of(formula, row) for row in rows_of(formula, operands)]
    return sum(shapes.cost().operations for shapes in every)


library.impl("formula", _run, "CompositeExplicitAutograd")
library.impl("formula", _record_gradient, "Autograd")
library.impl("formula_", _run_overwriting, "CompositeExplicitAutograd")
torch.library.register_fake("pentode::formula", _allocate, lib=library)
torch.library.register_fake("pentode::formula_", _check_overwriting, lib=library)

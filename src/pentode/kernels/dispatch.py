"""Formulas as two operators of PyTorch's, for calls that it must see: under torch.compile, fake tensors or a counter.

They take the formula as text. Other calls skip the dispatcher, which costs more than a small one's work.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from pentode.backends.layout import Operand, blanks_for, device_of, rows_of, shapes_of
from pentode.core.torch_private import constant_when_compiled
from pentode.formula import Formula
from pentode.formula.expression import checked_int32
from pentode.formula.formula import parse
from pentode.kernels.call import Call, plans

library = torch.library.Library("pentode", "FRAGMENT")
library.define("formula(str text, Tensor[] operands) -> Tensor[]")
library.define("formula_(str text, Tensor(a!)[] written, Tensor[] others) -> ()")


class _Signature(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    written: tuple[int, ...]
    overwriting: str  # the formula of the results that overwrite, if there are any
    making: str  # and of the rest


@constant_when_compiled
def _signature(text: str) -> tuple[Any, ...]:
    formula = parse(text)
    parts = formula.results[: len(formula.overwrites)], formula.results[len(formula.overwrites) :]
    texts = (replace(formula, results=results).text if results else "" for results in parts)
    return tuple(formula.inputs.values()), tuple(formula.overwrites), *texts


def dispatch(text: str, operands: Sequence[Operand]) -> list[Tensor]:
    """The results of each run of operands, one run after another. Dynamo can trace this."""
    signature = _Signature(*_signature(text))
    width, written = len(signature.dtypes), signature.written
    tensors = [as_tensor(x, signature.dtypes[index % width], operands) for index, x in enumerate(operands)]
    # An operator that mutates returns nothing, so any new results come first, from the old values.
    made: list[Tensor] = list(torch.ops.pentode.formula(signature.making, tensors)) if signature.making else []
    if not written:
        return made
    others = [x for index, x in enumerate(tensors) if index % width not in written]
    overwritten = [tensors[start + place] for start in range(0, len(tensors), width) for place in written]
    torch.ops.pentode.formula_(signature.overwriting, overwritten, others)
    rows = len(tensors) // width
    parts = (overwritten, len(written)), (made, len(made) // rows)
    return [x for row in range(rows) for part, size in parts for x in part[row * size : (row + 1) * size]]


def as_tensor(operand: Operand, dtype: torch.dtype, beside: Sequence[object]) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    if dtype == torch.int32 and isinstance(operand, int):
        checked_int32(operand)
    # Dynamo makes a number that changes into an input of its graph only where it meets a tensor in arithmetic.
    return torch.ones((), dtype=dtype, device=device_of("a formula", beside)) * operand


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
        call = plans.add(key, Call(formula, operands))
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


@register_flop_formula([torch.ops.pentode.formula, torch.ops.pentode.formula_], get_raw=True)
def _count_operations(text: str, *lists: list[Tensor], out_val: object) -> int:
    formula = parse(text)
    operands = _merged(formula, *lists) if formula.overwrites else lists[0]
    return sum(shapes_of(formula, row).cost().operations for row in rows_of(formula, operands))


library.impl("formula", _run, "CompositeExplicitAutograd")
library.impl("formula_", _run_overwriting, "CompositeExplicitAutograd")
torch.library.register_fake("pentode::formula", _allocate, lib=library)
torch.library.register_fake("pentode::formula_", _check_overwriting, lib=library)

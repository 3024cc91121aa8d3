"""Formulas in plain PyTorch, one operator at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from pentode.backends.layout import jobs_of
from pentode.backends.loops import POSITION, Job, View
from pentode.formula.expression import KINDS, OPERATOR_RULES, WIDE, Rules, kind_of
from pentode.ir.plan import Apply

_SAME_NAME = (
    *("sqrt", "floor", "round", "where", "minimum", "maximum", "pow", "exp", "expm1", "log", "log1p", "sigmoid", "erf"),
    *("sin", "cos", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_REDUCTIONS: Rules[Tensor] = {"axis_total": torch.sum, "axis_max": torch.amax, "axis_min": torch.amin}


def _truncate(x: Tensor) -> Tensor:
    whole = torch.where(x.abs() < 2**31, x, 0).to(torch.int32)
    return torch.where(x >= 2**31, 2**31 - 1, torch.where(x <= -(2**31), -(2**31), whole))


def rules_on(device: torch.device) -> Rules[Any]:
    return {
        **OPERATOR_RULES,
        **{name: getattr(torch, name) for name in _SAME_NAME},
        "constant": lambda number: torch.full((), number, dtype=WIDE[kind_of(number)], device=device),
        "equal": torch.eq,
        "shift_right": torch.bitwise_right_shift,
        "fma": lambda a, b, c: a * b + c,
        "rough_sqrt": torch.sqrt,
        "rough_exp": torch.exp,
        "truncate": _truncate,
        "to_float": Tensor.float,
        "to_int": Tensor.int,
        "to_int64": Tensor.long,
        "to_bits": partial(Tensor.view, dtype=torch.int32),
        "from_bits": partial(Tensor.view, dtype=torch.float32),
        "round_to_float16": lambda x: x.half().float(),
        "round_to_bfloat16": lambda x: x.bfloat16().float(),
    }


def _reduced(how: Callable[..., Tensor], job: Job, x: Tensor, _: int) -> Tensor:
    return how(x.expand(job.sizes), job.axis, keepdim=True)


def _values(tensors: Sequence[Tensor], view: View, sizes: tuple[int, ...]) -> Tensor:
    """With size 1 along any axis on which they do not differ."""
    own = [size if stride else 1 for size, stride in zip(sizes, view.strides, strict=True)]
    if view.slot == POSITION:
        return torch.arange(view.offset, view.offset + prod(own), device=tensors[0].device).view(own)
    return tensors[view.slot].as_strided(own, view.strides)


def apply(step: Apply) -> None:
    run_jobs(jobs_of(step), step.tensors, (), ())


def run_jobs(jobs: Sequence[Job], tensors: Sequence[Tensor], _: Sequence[int], numbers: Sequence[float]) -> None:
    device = tensors[0].device
    for job in jobs:
        formula = job.formula
        # Copies, since a result may be an input that another result overwrites.
        inputs = {
            name: _values(tensors, view, job.sizes).to(WIDE[KINDS[formula.inputs[name]]], copy=True)
            for name, view in job.inputs.items()
        }
        for name, place in job.numbers.items():
            inputs[name] = torch.tensor(numbers[place], dtype=formula.inputs[name], device=device)
        rules: Rules[Tensor] = {
            **rules_on(device),
            **{name: partial(_reduced, how, job) for name, how in _REDUCTIONS.items()},
        }
        values = formula.evaluate(rules, *(inputs.get(name, tensors[0]) for name in formula.inputs))
        for view, terms in zip(job.outputs, values, strict=True):
            kept = [size if stride else 1 for size, stride in zip(job.sizes, view.strides, strict=True)]
            sizes = [kept[axis] if axis == job.axis else size for axis, size in enumerate(job.sizes)]
            total = terms.expand(sizes).sum_to_size(kept)
            if view.divisor > 1:  # not every device has float64
                total = (total if total.is_floating_point() else total.cpu().double()) / view.divisor
            tensors[view.slot].as_strided(kept, view.strides).copy_(total)

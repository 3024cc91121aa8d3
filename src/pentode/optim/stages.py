"""An optimizer's step is a few stages, each one formula. What all optimizers share is wrapped around them here.

A stage is a function of a namespace of traced values: `var`, `grad`, the state and the group's settings. What it
assigns is overwritten.
"""

import math
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace

import torch

from pentode.formula import Expr, Formula, Result
from pentode.formula.expression import FLOAT, KINDS, REDUCTIONS, variable, walk
from pentode.formula.functions import cast, sign, where

Values = SimpleNamespace
Stage = Callable[[Values], None]

SMALLEST_NORMAL = 2.0**-126
# Squares of this can be added for ever: a float32 sum stops growing 2^24 times beyond its terms.
_LARGEST_TO_SQUARE = 2.0**50


def squarable(grad: Expr) -> Expr:
    """Capped, so that no finite gradient makes an infinite accumulator."""
    return where((abs(grad) > _LARGEST_TO_SQUARE) & (abs(grad) < math.inf), sign(grad) * _LARGEST_TO_SQUARE, grad)


def decayed(x: Values, direction: Expr | None = None) -> Expr:
    """The gradient, or another direction, with the gradient of `weight_decay`'s penalty."""
    own: Expr = x.grad if direction is None else direction
    return own + x.weight_decay * x.var if x.decays else own


def count_step(x: Values) -> None:
    x.step += 1


@cache
def formula_of(stage: Stage, title: str, types: tuple[tuple[str, object], ...]) -> Formula | None:
    """`types` has a dtype for each traced value, and each option itself. None if the stage assigns nothing."""
    dtypes = {name: dtype for name, dtype in types if isinstance(dtype, torch.dtype)}
    stored = {name: variable(name, KINDS[dtype]) for name, dtype in dtypes.items()}
    before = dict(types) | stored
    if "grad_scale" in stored:
        before["grad"] = stored["grad"] / stored["grad_scale"]
    if "remainder" in stored:
        # The remainder is of the last update. It is dropped if something else has changed the parameter since.
        exact = stored["var"] + stored["remainder"]
        before["var"] = where(cast(exact, dtypes["var"]) == stored["var"], exact, stored["var"])

    stage(x := Values(**before))
    after = {name: value for name, value in vars(x).items() if value is not before[name]}
    if "var" in after and "remainder" in stored:
        after["remainder"] = after["var"] - cast(after["var"], dtypes["var"])

    results = []
    for name, value in after.items():
        if value.primitive in REDUCTIONS:
            results.append(Result(value.operands[0], dtypes[name], value.primitive, per=name, into=name))
            continue
        if name != "var" and value.kind is FLOAT:
            # An average that decays would end as a subnormal and stay one, which some processors take slowly.
            value = where(abs(value) < SMALLEST_NORMAL, 0, value)
        if "found_inf" in stored:
            value = where(stored["found_inf"], stored[name], value)
        results.append(Result(value, dtypes[name], into=name))
    used = {x.leaf for x in walk(result.value for result in results) if x.primitive == "input"} | set(after)
    inputs = {name: dtype for name, dtype in dtypes.items() if name in used}
    return Formula(f"{title}_{stage.__name__.strip('_')}", inputs, tuple(results)) if results else None

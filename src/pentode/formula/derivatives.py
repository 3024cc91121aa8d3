"""Reverse-mode differentiation. The derivative of a formula is another formula."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from typing import NamedTuple

import torch

from pentode.formula.expression import (
    AXIS_REDUCTIONS,
    FLOAT,
    Expr,
    Operand,
    Rules,
    apply,
    as_kind,
    constant,
    variable,
    walk,
)
from pentode.formula.formula import Formula, Result, unused_name
from pentode.formula.functions import cos, cosh, exp, log, sign, sin, sinh, sqrt, where
from pentode.formula.rows import Rows, rewritten, specialized, total

SAVED = "saved"  # the leaf of a `with_gradient` whose value is just that of its other operand
_MOST_STEPS = 32  # in distributing totals. Those of a softmax of a layer norm are within it.

# From the gradient g of a result y, and the operands, to each operand's gradient.
PULLBACKS: Rules[Sequence[Expr | None]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g / b) * y),
    "pow": lambda g, y, a, b: (
        where(b == 0, 0, g * b * apply("pow", a, b - 1)),
        where((a == 0) & (b >= 0), 0, g * y * log(a)),
    ),
    "abs": lambda g, y, x: (g * sign(x),),
    "sqrt": lambda g, y, x: (g / (2 * y),),
    **dict.fromkeys(("exp", "rough_exp"), lambda g, y, x: (g * y,)),
    "expm1": lambda g, y, x: (g * exp(x),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (1 + x),),
    "sigmoid": lambda g, y, x: (g * y * (1 - y),),
    "erf": lambda g, y, x: (g * (2 / math.sqrt(math.pi)) * exp(-x * x),),
    "sin": lambda g, y, x: (g * cos(x),),
    "cos": lambda g, y, x: (-g * sin(x),),
    "asin": lambda g, y, x: (g / sqrt((1 - x) * (1 + x)),),  # 1 - x^2 loses digits near 1
    "acos": lambda g, y, x: (-g / sqrt((1 - x) * (1 + x)),),
    "atan": lambda g, y, x: (g / (1 + x * x),),
    "atan2": lambda g, y, a, b: [where((a == 0) & (b == 0), 0, g * x / (a * a + b * b)) for x in (b, -a)],
    "sinh": lambda g, y, x: (g * cosh(x),),
    "cosh": lambda g, y, x: (g * sinh(x),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "asinh": lambda g, y, x: (g / where(abs(x) > 2**24, abs(x), sqrt(x * x + 1)),),
    "acosh": lambda g, y, x: (g / (sqrt(x - 1) * sqrt(x + 1)),),  # x^2 would overflow
    "atanh": lambda g, y, x: (g / ((1 - x) * (1 + x)),),
    "with_gradient": lambda g, y, value, like: (None, g),
    **dict.fromkeys(("axis_total", "cast", "round_to_float16", "round_to_bfloat16"), lambda g, y, x: (g,)),
}
# From the operands of a primitive that returns one of the last two, to whether it is the first of those.
CHOICES: Rules[Expr] = {
    "where": lambda condition, a, b: condition,
    "minimum": lambda a, b: a <= b,
    "maximum": lambda a, b: a >= b,
}


class _Gradient(NamedTuple):
    """A value, and where it counts. Multiplying by a mask instead would let NaN in from a side that was not chosen."""

    value: Expr
    guard: Expr | None = None
    is_masked: bool = False  # already

    def masked(self) -> Expr:
        return self.value if self.guard is None or self.is_masked else where(self.guard, self.value, 0)

    def only_where(self, condition: Expr) -> "_Gradient":
        return _Gradient(self.value, condition if self.guard is None else self.guard & condition)

    def plus(self, other: "_Gradient") -> "_Gradient":
        if self.guard is other.guard:
            return _Gradient(self.value + other.value, self.guard)
        either = None if self.guard is None or other.guard is None else self.guard | other.guard
        return _Gradient(self.masked() + other.masked(), either, is_masked=True)

    def gathered(self, rows: Rows, axis: int) -> "_Gradient":
        """Over a row. It counts if any term does, so a row that was not chosen keeps its NaN to itself."""
        if self.guard is None or self.guard not in rows.varying([self.guard]):
            return _Gradient(total(self.value, axis), self.guard)
        return _Gradient(total(self.masked(), axis), total(as_kind(self.guard, FLOAT), axis) > 0)


def pull_back(
    seeds: Sequence[tuple[Expr, Expr]], inputs: Sequence[Expr], rows: Rows | None = None, axis: int = 0
) -> list[Expr]:
    """The inputs' gradients, from pairs of a value and its gradient.

    A value that is the same along a row gathers what it gets from those that vary.
    """
    varying = rows.varying(value for value, _ in seeds) if rows else ()
    gradients: dict[Expr, _Gradient] = {}
    spread: dict[Expr, _Gradient] = {}
    saved: dict[Expr, Expr] = {}

    def add(x: Expr, gradient: _Gradient, user: Expr | None = None) -> None:
        own = spread if user in varying and x not in varying else gradients
        own[x] = own[x].plus(gradient) if x in own else gradient

    def gradient_of(x: Expr) -> _Gradient | None:
        if rows and (along := spread.pop(x, None)):
            add(x, along.gathered(rows, axis))
        return gradients.get(x)

    for value, seed in seeds:
        add(value, _Gradient(seed))
    for y in reversed(walk(list(gradients), set(inputs), values_only=False)):
        if (gradient := gradient_of(y)) is None:
            continue
        if y.primitive == "with_gradient" and y.leaf == SAVED:
            saved[y.operands[1]] = y
        if y.primitive in CHOICES:
            takes_first = CHOICES[y.primitive](*y.operands)
            add(y.operands[-2], gradient.only_where(takes_first), y)
            add(y.operands[-1], gradient.only_where(~takes_first), y)
        elif y.primitive in ("axis_max", "axis_min"):
            ties = total(as_kind(is_tied := y.operands[0] == saved.get(y, y), FLOAT), axis)
            add(y.operands[0], _Gradient(gradient.value / ties, gradient.guard).only_where(is_tied))
        elif y.primitive in PULLBACKS:  # the rest are flat
            for x, share in zip(y.operands, PULLBACKS[y.primitive](gradient.value, y, *y.operands), strict=True):
                if share is not None:
                    add(x, _Gradient(share, gradient.guard), y)
    return [own.masked() if (own := gradient_of(x)) else constant(0, x.kind) for x in inputs]


def gradients_of(function: Callable[..., Expr], seed: Expr, *inputs: Operand) -> list[Expr]:
    """The gradients of `function(*inputs)` alone, when that of its result is `seed`."""
    # Each gets a node of its own, since one may be another, or be made of it.
    own = [apply("with_gradient", x, x, leaf=index) for index, x in enumerate(inputs)]
    return pull_back([(function(*own), seed)], own)


def every_seed(formula: Formula) -> tuple[torch.dtype | None, ...]:
    """For `backward`, when each result that can have a gradient has one."""
    return tuple(result.dtype if result.dtype.is_floating_point else None for result in formula.results)


@cache
def backward(
    formula: Formula, seeds: tuple[torch.dtype | None, ...], wanted: tuple[bool, ...], rows: Rows | None = None
) -> Formula:
    """From the inputs, then the gradient of each result that has a dtype in `seeds`, to the wanted inputs' gradients.

    A mean's gradient must come divided by the number of its terms.
    """
    formula = specialized(formula, rows) if rows else formula
    inputs, pairs, places = dict(formula.inputs), [], {}
    axis, varying = formula.axis or 0, rows.varying(formula.values) if rows else ()
    for index, (result, dtype) in enumerate(zip(formula.results, seeds, strict=True)):
        if dtype is not None:
            name = unused_name(f"gradient{index}", inputs)
            inputs[name], places[name] = dtype, index
            seed, is_spread = variable(name, FLOAT), rows and not rows.by_row[index] and result.value not in varying
            pairs.append((result.value, total(seed, axis) if is_spread else seed))
    chosen = [x for x, is_wanted in zip(formula.variables, wanted, strict=True) if is_wanted]
    gradients = pull_back(pairs, chosen, rows, axis)
    if rows:
        by_element = (name for name, index in places.items() if not rows.by_row[index])
        gradients = _independent(gradients, formula, rows._replace(inputs=rows.inputs.union(by_element)))
    results = (
        Result(gradient, inputs[x.leaf], "sum", per=x.leaf)  # an input that was broadcast gathers its gradient
        for x, gradient in zip(chosen, gradients, strict=True)
    )
    return Formula(f"{formula.name}_backward", inputs, tuple(results), formula.axis)


def _independent(gradients: list[Expr], forward: Formula, rows: Rows) -> list[Expr]:
    """A total that is linear in an earlier one has that taken outside it, so that one sweep makes both.

    That makes a total for each path between the two, and a deep formula has exponentially many, so it is left as it is.
    """
    own, steps = set(walk(forward.values, values_only=False)), count()

    def waits(x: Expr) -> bool:
        return any(y.primitive in AXIS_REDUCTIONS for y in walk([x], own))

    def varies(x: Expr) -> bool:
        return x in rows.varying([x])

    def distributed(x: Expr, weight: Operand, axis: int) -> Expr:
        """total(x * weight), for a weight that waits for no total."""
        if not waits(x) or next(steps) >= _MOST_STEPS:
            return total(x * weight, axis)
        if not varies(x):
            return x * total(as_kind(weight, FLOAT), axis)
        if x.primitive in ("add", "subtract"):
            return apply(x.primitive, *(distributed(y, weight, axis) for y in x.operands))
        if x.primitive == "multiply":
            factor, rest = sorted(x.operands, key=lambda y: (varies(y), waits(y)))
            if not varies(factor):
                return factor * distributed(rest, weight, axis)
            if not waits(factor):
                return distributed(rest, factor * weight, axis)
        return total(x * weight, axis)

    def rule(x: Expr, operands: list[Expr]) -> Expr | None:
        return distributed(operands[0], 1, x.leaf) if x.primitive == "axis_total" and x not in own else None

    distributed_gradients = rewritten(gradients, rule)
    return distributed_gradients if next(steps) <= _MOST_STEPS else gradients

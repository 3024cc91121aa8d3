"""Trace a Python function over float32 values into an immutable expression graph.

A backend gives a formula meaning with a table of rules, one for each primitive: see `Formula.evaluate`.
"""

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pentode.core.errors import ArgumentTypeError

T = TypeVar("T")
Rules = Mapping[str, Callable[..., T]]
Spelling = Mapping[str, str]

PRIMITIVES = ("constant", "add", "subtract", "multiply", "divide", "less", "abs", "exp", "where")

# For values that overload Python's operators.
OPERATOR_RULES: Rules[Any] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "less": operator.lt,
    "abs": operator.abs,
}

# For source text; a language overrides what it spells differently.
PYTHON: Spelling = {
    "constant": "{!r}",
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "less": "{} < {}",
    "abs": "abs({})",
    "exp": "exp({})",
    "where": "where({}, {}, {})",
}


def _binary(primitive: str, swapped: bool = False) -> Callable[["Expr", "Expr | float"], "Expr"]:
    return lambda a, b: apply(primitive, b, a) if swapped else apply(primitive, a, b)


@dataclass(frozen=True)
class Expr:
    """A node. Equal nodes compare equal, so a repeated subexpression is computed once."""

    primitive: str
    operands: tuple["Expr", ...] = ()
    leaf: float | str | None = None  # a constant's value, or an input's name

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swapped=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swapped=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swapped=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)

    def __neg__(self) -> "Expr":
        return self * -1.0

    def __abs__(self) -> "Expr":
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise ArgumentTypeError("a formula cannot branch on a traced value: use where(condition, a, b)")


def apply(primitive: str, *operands: Expr | float) -> Expr:
    return Expr(primitive, tuple(x if isinstance(x, Expr) else Expr("constant", leaf=float(x)) for x in operands))


@dataclass(frozen=True, repr=False, eq=False)
class Formula:
    name: str
    inputs: tuple[str, ...]
    result: Expr

    def evaluate(self, rules: Rules[T], *inputs: T) -> T:
        """Apply `rules` to each distinct node, operands first."""
        known = {Expr("input", leaf=name): value for name, value in zip(self.inputs, inputs, strict=True)}

        def visit(node: Expr) -> T:
            if node not in known:
                operands = [node.leaf] if node.primitive == "constant" else map(visit, node.operands)
                known[node] = rules[node.primitive](*operands)
            return known[node]

        return visit(self.result)

    def spell(self, spelling: Spelling) -> tuple[list[str], str]:
        """Assignments such as `t0 = gate * up`, and the name of the result."""
        lines: list[str] = []

        def rule(primitive: str) -> Callable[..., str]:
            def assign(*operands: str) -> str:
                lines.append(f"t{len(lines)} = {spelling[primitive].format(*operands)}")
                return f"t{len(lines) - 1}"

            return spelling[primitive].format if primitive == "constant" else assign

        result = self.evaluate({primitive: rule(primitive) for primitive in PRIMITIVES}, *self.inputs)
        return lines, result

    def python(self, spelling: Spelling = PYTHON) -> str:
        lines, result = self.spell(spelling)
        return "\n    ".join([f"def {self.name}({', '.join(self.inputs)}):", *lines, f"return {result}\n"])

    def __repr__(self) -> str:
        return self.python()


def formula(function: Callable[..., Expr]) -> Formula:
    names = tuple(inspect.signature(function).parameters)
    return Formula(function.__name__, names, function(*(Expr("input", leaf=name) for name in names)))

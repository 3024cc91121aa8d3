"""A traced function with the dtypes of its inputs and results: the unit that is compiled, differentiated and sent."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import count
from typing import Any

import torch

from pentode.core.facts import dtype_name
from pentode.formula.approximations import EXPANSIONS
from pentode.formula.expression import (
    AXIS_REDUCTIONS,
    BOOL,
    FLOAT,
    INT,
    INT64,
    KINDS,
    Expr,
    Rules,
    T,
    evaluate,
    node,
    variable,
    walk,
)

Spelling = Mapping[str, str]  # a format for each primitive

# A language overrides what it spells differently. Any other primitive is spelt as a call.
PYTHON: Spelling = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shift_left": "{} << {}",
    "shift_right": "{} >> {}",
}
_KINDS_IN_TEXT = BOOL, INT, FLOAT, INT64  # exported programs hold these indices, so a new kind goes last


@dataclass(frozen=True, eq=False)
class Result:
    value: Expr
    dtype: torch.dtype
    reduction: str | None = None  # "sum" or "mean"
    per: int | str | None = None  # what a reduction keeps: an axis, an input's shape, or nothing
    into: str | None = None  # the input that it overwrites


@dataclass(frozen=True, repr=False, eq=False)
class Formula:
    name: str
    inputs: Mapping[str, torch.dtype]
    results: tuple[Result, ...]
    axis: int | None = None  # of its rows, if it or the formula that it is the derivative of reduces along one

    @cached_property
    def variables(self) -> list[Expr]:
        return [variable(name, KINDS[dtype]) for name, dtype in self.inputs.items()]

    @cached_property
    def values(self) -> list[Expr]:
        return [result.value for result in self.results]

    @cached_property
    def reads(self) -> frozenset[str]:
        """The inputs whose values matter. The others only lend a shape, or are only overwritten."""
        return frozenset(x.leaf for x in walk(self.values) if x.primitive == "input")

    @cached_property
    def reduces(self) -> bool:
        return any(x.primitive in AXIS_REDUCTIONS for x in walk(self.values))

    @cached_property
    def overwrites(self) -> list[int]:
        """The positions of the inputs that take results."""
        return [list(self.inputs).index(result.into) for result in self.results if result.into]

    @cached_property
    def expanded(self) -> "Formula":
        """In basic primitives only."""
        return self.with_values(self.evaluate(EXPANSIONS, *self.variables))

    def with_values(self, values: Iterable[Expr]) -> "Formula":
        return replace(self, results=tuple(replace(r, value=v) for r, v in zip(self.results, values, strict=True)))

    def evaluate(self, rules: Rules[T], *inputs: T) -> list[T]:
        """The results' terms, before any is summed."""
        return evaluate(self.values, rules, dict(zip(self.variables, inputs, strict=True)))

    def spell(
        self, spelling: Spelling, inputs: Collection[str], literal: Callable[[float], str] = repr
    ) -> tuple[list[str], list[str]]:
        """Assignments such as `t0 = gate * up`, and the results' names. Constants with no spelling stay inline."""
        lines: list[str] = []
        free_names = (f"t{index}" for index in count() if f"t{index}" not in inputs)

        def rule(primitive: str) -> Any:
            def assign(*operands: str) -> str:
                name, form = next(free_names), spelling.get(primitive)
                lines.append(f"{name} = {form.format(*operands) if form else primitive + _bracketed(operands)}")
                return name

            if primitive == "constant":
                return (lambda number: assign(literal(number))) if primitive in spelling else literal
            return assign

        return lines, self.evaluate({x.primitive: rule(x.primitive) for x in walk(self.values)}, *inputs)

    def __repr__(self) -> str:
        lines, names = self.spell(PYTHON, self.inputs)
        parameters = (f"{name}: {dtype_name(dtype)}" for name, dtype in self.inputs.items())
        returned = []
        for result, name in zip(self.results, names, strict=True):
            per = [] if result.per is None else [f"per={result.per}"]
            term = result.reduction + _bracketed([name, *per]) if result.reduction else name
            if result.into:
                lines.append(f"{result.into}_new = {term}")
            returned.append(f"{result.into}_new" if result.into else term)
        dtypes = ", ".join(dtype_name(result.dtype) for result in self.results)
        header = f"def {self.name}{_bracketed(parameters)} -> {dtypes}:"
        return "\n    ".join([header, *lines, f"return {', '.join(returned)}\n"])

    @cached_property
    def text(self) -> str:
        """All of it, as a string. A compiled graph holds this, so it needs nothing from the process that made it."""
        nodes = {x: index for index, x in enumerate(walk(self.values, values_only=False))}
        graph = [
            [
                x.primitive,
                [nodes[y] for y in x.operands],
                _KINDS_IN_TEXT.index(x.kind),
                None if x.primitive == "cast" else x.leaf,
            ]
            for x in nodes
        ]
        inputs = {name: dtype_name(dtype) for name, dtype in self.inputs.items()}
        results = [[nodes[r.value], dtype_name(r.dtype), r.reduction, r.per, r.into] for r in self.results]
        return json.dumps(
            [self.name, inputs, graph, results, *[self.axis] * (self.axis is not None)], separators=(",", ":")
        )

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.text == other.text


@cache
def parse(text: str) -> Formula:
    name, inputs, graph, results, *axis = json.loads(text)
    nodes: list[Expr] = []
    for primitive, operands, kind, leaf in graph:
        nodes.append(node(primitive, tuple(nodes[index] for index in operands), _KINDS_IN_TEXT[kind], leaf))
    return Formula(
        name,
        {name: getattr(torch, dtype) for name, dtype in inputs.items()},
        tuple(Result(nodes[index], getattr(torch, dtype), *rest) for index, dtype, *rest in results),
        *axis,
    )


def unused_name(wanted: str, taken: Iterable[str]) -> str:
    return unused_name(wanted + "_", taken) if wanted in taken else wanted


def _bracketed(parts: Iterable[object]) -> str:
    return f"({', '.join(map(str, parts))})"

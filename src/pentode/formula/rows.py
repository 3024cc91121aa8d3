"""Formulas that reduce along an axis. A row is the elements along it, and a value either varies within a row or not.

Which values vary depends on the inputs' shapes, so a formula is specialized for those before any other use.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from pentode.formula.approximations import COMPOSITE
from pentode.formula.expression import AXIS_REDUCTIONS, FLOAT, INT, WIDE, Expr, Kind, apply, node, variable, walk
from pentode.formula.formula import Formula, Result, unused_name

LENGTH = "length"  # how the name of the input that holds it starts
COSTLY = COMPOSITE.keys() - {"minimum", "maximum", "round", "truncate"} | {"sin", "cos", "rough_exp"}


class Rows(NamedTuple):
    """What a formula's specialization needs of the shapes."""

    inputs: frozenset[str]  # that vary within a row
    axes: frozenset[int]  # the numbers by which `index` may name the axis, unless it has one element
    by_row: tuple[bool, ...] = ()  # for each result, whether it has one term for each row

    def varying(self, roots: Iterable[Expr]) -> set[Expr]:
        found: set[Expr] = set()
        for x in walk(roots, values_only=False):
            is_source = (
                x.leaf in self.inputs if x.primitive == "input" else x.primitive == "index" and x.leaf in self.axes
            )
            if is_source or (x.primitive not in AXIS_REDUCTIONS and not found.isdisjoint(x.operands)):
                found.add(x)
        return found


def total(x: Expr, axis: int) -> Expr:
    """The sum over a whole row, even of a value that does not vary."""
    return apply("axis_total", x, leaf=axis)


def neutral(primitive: str, kind: Kind) -> float:
    """A term that would change nothing in a reduction."""
    least, most = (-math.inf, math.inf) if kind is FLOAT else (torch.iinfo(WIDE[kind]).min, torch.iinfo(WIDE[kind]).max)
    return {"axis_max": least, "axis_exp_total": least, "axis_min": most}.get(primitive, 0)


def rewritten(roots: Iterable[Expr], rule: Callable[[Expr, list[Expr]], Expr | None]) -> list[Expr]:
    """The rule gets each node and its new operands, and may give another in its place."""
    roots, new = list(roots), dict[Expr, Expr]()
    for x in walk(roots, values_only=False):
        other = rule(x, operands := [new[y] for y in x.operands])
        new[x] = node(x.primitive, tuple(operands), x.kind, x.leaf) if other is None else other
    return [new[x] for x in roots]


@cache
def specialized(formula: Formula, rows: Rows) -> Formula:
    """Its reductions along the axis are totals, maxima and minima, each of a value that varies."""
    varying = rows.varying(formula.values)

    def rule(x: Expr, operands: list[Expr]) -> Expr | None:
        if x.primitive not in AXIS_REDUCTIONS:
            return None
        (terms,), length = operands, node("axis_length", (), INT, x.leaf)
        if x.operands[0] not in varying:
            return terms * length if x.primitive == "axis_total" else terms
        if x.primitive == "axis_mean":
            return total(terms, x.leaf) / length
        return total(terms, x.leaf) if x.primitive == "axis_sum" else None

    return formula.with_values(rewritten(formula.values, rule))


class Sweep(NamedTuple):
    """One pass along a row. Its formula is elementwise, and reads what earlier sweeps have named."""

    formula: Formula  # the terms of each reduction, and then the values that it keeps
    reductions: dict[str, str]  # the primitive of each, by the name of its result
    kept: tuple[str, ...] = ()


@cache
def sweeps(formula: Formula, varying_inputs: frozenset[str] = frozenset()) -> tuple[list[Sweep], Formula]:
    """Of a specialized formula: as few sweeps as its reductions allow, and then the formula of its results.

    Given the inputs that vary, a sweep keeps any costly value that a later one would compute again.
    """
    depths: dict[Expr, int] = {}
    for x in walk(formula.values):
        depths[x] = max((depths.get(y, 0) for y in x.operands), default=0) + (x.primitive in AXIS_REDUCTIONS)
    reductions = [x for x in depths if x.primitive in AXIS_REDUCTIONS]
    levels = [[x for x in reductions if depths[x] == depth + 1] for depth in range(max(depths.values()))]
    roots = [*([x.operands[0] for x in level] for level in levels), formula.values]
    costly = {x for x in Rows(varying_inputs, frozenset()).varying(formula.values) if x.primitive in COSTLY}
    inputs, known, found = dict(formula.inputs), dict[Expr, Expr](), list[Sweep]()

    def named(values: Iterable[Expr], stem: str) -> Iterator[str]:
        for x in values:
            inputs[name := unused_name(f"{stem}{len(known)}", inputs)] = WIDE[x.kind]
            known[x] = variable(name, x.kind)
            yield name

    for depth, level in enumerate(levels):
        kept = _wanted_again(
            roots[depth], [x for later in roots[depth + 1 :] for x in later], costly, {*known, *reductions}
        )
        terms = rewritten([*roots[depth], *kept], lambda x, _: known.get(x))
        own = Formula(formula.name, dict(inputs), tuple(Result(x, WIDE[x.kind]) for x in terms))
        kinds = dict(zip(named(level, "reduced"), (x.primitive for x in level), strict=True))
        found.append(Sweep(own, kinds, tuple(named(kept, "kept"))))
    return found, replace(formula.with_values(rewritten(formula.values, lambda x, _: known.get(x))), inputs=inputs)


def _wanted_again(roots: list[Expr], later: list[Expr], costly: set[Expr], known: set[Expr]) -> list[Expr]:
    """Of the costly values that these roots need, those that the later ones reach first. No walk passes the `known`."""
    own = [x for x in walk(roots, known) if x in costly]
    reached = {*later, *(y for x in walk(later, known.union(own)) for y in x.operands)}
    return [x for x in own if x in reached]


@cache
def with_positions(formula: Formula, rank: int) -> tuple[Formula, dict[str, int | None]]:
    """Each `index` and length becomes an input. It gives the axis of each such input, or None for the length."""
    inputs, axes = dict(formula.inputs), dict[str, int | None]()

    def rule(x: Expr, _: list[Expr]) -> Expr | None:
        if x.primitive not in ("index", "axis_length"):
            return None
        axis = x.leaf % rank if x.primitive == "index" else None
        name = unused_name(LENGTH if axis is None else f"index{axis}", formula.inputs)
        inputs[name], axes[name] = torch.int32, axis
        return variable(name, INT)

    values = rewritten(formula.values, rule)
    return replace(formula.with_values(values), inputs=inputs) if axes else formula, axes

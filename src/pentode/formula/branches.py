"""A `where` computes both its sides. One that a scalar decides can be a branch instead, around the whole formula."""

from collections.abc import Collection
from dataclasses import replace

from pentode.formula.approximations import EXPANSIONS
from pentode.formula.expression import BOOL, WIDE, Expr, constant, evaluate, walk
from pentode.formula.formula import Formula, Result

_WORTH_A_BRANCH = 30  # operations saved on each element, for which the code is compiled twice


def varying(formula: Formula, inputs: Collection[str]) -> set[Expr]:
    """The nodes that depend on those inputs."""
    found = {x for x in formula.variables if x.leaf in inputs}
    for x in walk(formula.values):
        if not found.isdisjoint(x.operands):
            found.add(x)
    return found


def branches(formula: Formula, per_element: Collection[str]) -> tuple[Formula, Formula, Formula] | None:
    """Of an expanded formula: a condition that all elements share, and the formulas for when it holds and when not."""
    nodes = varying(formula, per_element)
    choices = (x for x in walk(formula.values) if x.primitive == "where" and x in nodes)
    for condition in dict.fromkeys(x.operands[0] for x in choices if x.operands[0] not in nodes):
        sides = _assuming(formula, condition, True), _assuming(formula, condition, False)
        if len(nodes) - min(len(varying(side, per_element)) for side in sides) >= _WORTH_A_BRANCH:
            return replace(formula, results=(Result(condition, WIDE[BOOL]),)), *sides
    return None


def _assuming(formula: Formula, condition: Expr, holds: bool) -> Formula:
    known = {x: x for x in formula.variables} | {condition: constant(holds, BOOL)}
    return formula.with_values(evaluate(formula.values, EXPANSIONS, known))

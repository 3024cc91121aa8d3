"""A row's statistics are the results of its reductions. The forward pass saves them, to spare the backward a sweep."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from pentode.formula.derivatives import SAVED, backward, every_seed
from pentode.formula.expression import AXIS_REDUCTIONS, WIDE, Expr, apply, node, variable, walk
from pentode.formula.formula import Formula, Result, unused_name
from pentode.formula.rows import Rows, rewritten, specialized


class WithStatistics(NamedTuple):
    saving: Formula  # has them as its last results
    given: Formula  # has them as its last inputs, and the same derivatives of every order


@cache
def with_statistics(formula: Formula, wanted: tuple[bool, ...], rows: Rows) -> WithStatistics:
    """Those that the wanted inputs' gradients read."""
    gradients, formula = backward(formula, every_seed(formula), wanted, rows).values, specialized(formula, rows)
    reductions = [x for x in walk(formula.values) if x.primitive in AXIS_REDUCTIONS]
    read = {*gradients, *(operand for x in walk(gradients, set(reductions)) for operand in x.operands)}
    names = {x: unused_name(f"statistic{index}", formula.inputs) for index, x in enumerate(reductions) if x in read}

    def rule(x: Expr, operands: list[Expr]) -> Expr | None:
        if x not in names:
            return None
        reduction = node(x.primitive, tuple(operands), x.kind, x.leaf)
        return apply("with_gradient", variable(names[x], x.kind), reduction, leaf=SAVED)

    values = rewritten(formula.values, rule)
    return WithStatistics(
        replace(formula, results=(*formula.results, *(Result(x, WIDE[x.kind]) for x in names))),
        replace(formula.with_values(values), inputs={**formula.inputs, **{names[x]: WIDE[x.kind] for x in names}}),
    )

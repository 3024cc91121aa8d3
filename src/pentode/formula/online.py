"""Quicker forms of some reductions. The first two need no earlier one's result, so a long row is read once less.

`axis_exp_total` is the sum of exp(x - max(x)), which a running maximum rescales: an online softmax.
`axis_spread` is the sum of (x - mean(x))^2, whose parts merge as in Welford's algorithm.
A *pick* is a sum with one term, such as a label's logit, and needs only that term's column.
"""

from dataclasses import replace
from functools import cache

from pentode.formula.expression import AXIS_REDUCTIONS, FLOAT, INT, MARKERS, WIDE, Expr, apply, variable, walk
from pentode.formula.formula import Formula, Result, unused_name
from pentode.formula.rows import Rows, rewritten, total


@cache
def online(formula: Formula, length: str) -> Formula:
    """Of a specialized formula, in which a mean is a total over the input `length`."""

    def rule(x: Expr, operands: list[Expr]) -> Expr | None:
        if x.primitive != "axis_total" or not (terms := operands[0]).operands:
            return None
        if (difference := terms.operands[0]).primitive != "subtract":
            return None
        (values, shift), axis = difference.operands, x.leaf
        if terms.primitive == "rough_exp" and any(y.primitive in AXIS_REDUCTIONS for y in walk([shift])):
            # The factor is 1 unless the maximum is not finite. It then gives the result that the terms would have.
            factor = apply("rough_exp", apply("axis_max", values, leaf=axis) - shift)
            return apply("axis_exp_total", values, leaf=axis) * factor
        if terms is difference * difference and shift is total(values, axis) / variable(length, INT):
            return apply("axis_spread", values, leaf=axis)
        return None

    return formula.with_values(rewritten(formula.values, rule))


@cache
def picked(formula: Formula, position: str, varying_inputs: frozenset[str]) -> tuple[Formula, dict[str, Formula]]:
    """The formula with an input in the place of each pick, and for each of those the formula of its column and term.

    A pick that reads a reduction, or that one reads, stays as it is.
    """
    reductions = [x for x in walk(formula.values) if x.primitive in AXIS_REDUCTIONS]
    nested = set(walk(x.operands[0] for x in reductions))
    varying = Rows(varying_inputs, frozenset()).varying(formula.values)
    inputs, known, picks = dict(formula.inputs), dict[Expr, Expr](), dict[str, Formula]()
    for x in (x for x in reductions if x.primitive == "axis_total" and x not in nested):
        column = _only_column(terms := x.operands[0], variable(position, INT))
        if column is not None and column not in varying and set(walk([terms])).isdisjoint(reductions):
            inputs[name := unused_name(f"picked{len(picks)}", inputs)] = WIDE[x.kind]
            known[x] = variable(name, x.kind)
            picks[name] = replace(formula, results=tuple(Result(y, WIDE[y.kind]) for y in (column, terms)))
    return replace(formula.with_values(rewritten(formula.values, lambda x, _: known.get(x))), inputs=inputs), picks


def _only_column(terms: Expr, position: Expr) -> Expr | None:
    """Of `where(position == column, anything, 0)`."""
    if terms.primitive != "where":
        return None
    test, _, otherwise = terms.operands
    if test.primitive != "equal" or otherwise.primitive != "constant" or otherwise.leaf:
        return None
    for one, other in (test.operands, test.operands[::-1]):
        while one.primitive in (*MARKERS, "to_int", "to_int64") and one.kind is not FLOAT:
            one = one.operands[0]
        if one is position:
            return other
    return None

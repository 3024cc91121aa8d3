"""Reductions that need an earlier one's result, in forms that do not, so that a long row is read once less.

`axis_exp_total` is the sum of exp(x - max(x)), which a running maximum rescales: an online softmax.
`axis_spread` is the sum of (x - mean(x))^2, whose parts merge as in Welford's algorithm.
"""

from functools import cache

from pentode.formula.expression import AXIS_REDUCTIONS, INT, Expr, apply, variable, walk
from pentode.formula.formula import Formula
from pentode.formula.rows import rewritten, total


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

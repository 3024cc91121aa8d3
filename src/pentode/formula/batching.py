"""A formula for inputs that have one more axis in front, whose slices it treats each by itself."""

from dataclasses import replace
from functools import cache

import torch

from pentode.formula.expression import AXIAL, Expr, node
from pentode.formula.formula import Formula, unused_name
from pentode.formula.rows import rewritten


@cache
def batched(formula: Formula) -> Formula:
    """It takes one more input, which is not read, for each result that is reduced: of the shape to reduce to."""

    def moved(axis: int) -> int:
        return axis + (axis >= 0)

    def rule(x: Expr, operands: list[Expr]) -> Expr | None:
        return node(x.primitive, tuple(operands), x.kind, moved(x.leaf)) if x.primitive in AXIAL else None

    inputs, results = dict(formula.inputs), []
    for result in formula.with_values(rewritten(formula.values, rule)).results:
        if result.reduction:
            inputs[name := unused_name("shape", inputs)] = torch.bool
        results.append(replace(result, per=name) if result.reduction else result)
    return Formula(formula.name, inputs, tuple(results), None if formula.axis is None else moved(formula.axis))

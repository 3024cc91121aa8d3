"""The backward pass of one run of operands, as a formula and its operands."""

from collections.abc import Sequence
from functools import cache

from torch import Tensor

from pentode.backends.layout import Operand, shapes_of
from pentode.formula import Formula
from pentode.formula.derivatives import backward, every_seed
from pentode.formula.expression import walk
from pentode.formula.rows import Rows
from pentode.formula.statistics import WithStatistics, with_statistics


def backward_row(
    formula: Formula, row: Sequence[Operand], gradients: Sequence[Tensor | None], wanted: tuple[bool, ...]
) -> tuple[Formula, list[Operand]]:
    """Its operands are the row, and then each seed that is given."""
    seeds, shapes = list(gradients), None
    for index, (result, seed) in enumerate(zip(formula.results, gradients, strict=True)):
        if seed is not None and (result.reduction == "mean" or isinstance(result.per, int)):
            shapes = shapes or shapes_of(formula, row)
            seed = seed.view(shapes.aligned(index))
            seeds[index] = seed.float() / shapes.terms(index) if result.reduction == "mean" else seed
    dtypes = tuple(None if seed is None else seed.dtype for seed in seeds)
    return backward(formula, dtypes, wanted, _rows(formula, row)), [*row, *(seed for seed in seeds if seed is not None)]


def saving_statistics(formula: Formula, operands: Sequence[Operand], wanted: Sequence[bool]) -> WithStatistics:
    """Lists have none saved, since the rows of their tensors need not be alike."""
    shapes = shapes_of(formula, operands) if formula.axis is not None and len(operands) == len(formula.inputs) else None
    if shapes and shapes.rows and 0 not in shapes.space:
        return with_statistics(formula, tuple(wanted), shapes.rows)
    return WithStatistics(formula, formula)


def read_by_backward(formula: Formula, row: Sequence[Operand], wanted: Sequence[bool]) -> list[bool]:
    return _read_by_backward(formula, tuple(wanted), _rows(formula, row))


@cache
def _read_by_backward(formula: Formula, wanted: tuple[bool, ...], rows: Rows | None) -> list[bool]:
    nodes = set(walk(backward(formula, every_seed(formula), wanted, rows).values, values_only=False))
    return [x in nodes for x in formula.variables]


def _rows(formula: Formula, row: Sequence[Operand]) -> Rows | None:
    return None if formula.axis is None else shapes_of(formula, row).rows

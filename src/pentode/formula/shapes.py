"""A formula's checks, facts and cost, from its inputs' shapes alone. Sizes may be symbolic."""

from collections.abc import Sequence
from functools import cache
from math import prod

from pentode.core.errors import ArgumentError
from pentode.core.facts import Cost, Fact
from pentode.formula.expression import AXIAL, AXIS_REDUCTIONS, MARKERS, Expr, walk
from pentode.formula.formula import Formula, Result
from pentode.formula.rows import Rows

Shape = tuple[int, ...]
LONGEST_AXIS = 2**30  # that a formula reduces along or indexes


class Shapes:
    """The space that a formula runs over, and its results' shapes. A number's shape is ()."""

    def __init__(self, formula: Formula, inputs: Sequence[Sequence[int]]) -> None:
        self._formula = formula
        self.inputs = {name: tuple(shape) for name, shape in zip(formula.inputs, inputs, strict=True)}
        self.space = self._broadcast()
        self.axis, self.rows = self._checked_axis(), None
        if self.axis is not None:
            self.rows = self._rows_along(self.axis)
        self.results = [self._shape_of(result, self.space_of(index)) for index, result in enumerate(formula.results)]

    def space_of(self, index: int) -> Shape:
        """That of a result's terms."""
        is_by_row = self.rows and self.rows.by_row[index]
        return tuple(1 if is_by_row and axis == self.axis else size for axis, size in enumerate(self.space))

    def aligned(self, index: int) -> Shape:
        """A result's shape with an axis for each of the space's: those that it sums have size 1."""
        per, shape, rank = self._formula.results[index].per, self.results[index], len(self.space)
        after = rank - 1 - per % rank if isinstance(per, int) else 0
        return (1,) * (rank - len(shape) - after) + shape + (1,) * after

    def terms(self, index: int) -> int:
        """How many elements of the space make one of a result."""
        return prod(size for size, kept in zip(self.space_of(index), self.aligned(index), strict=True) if kept == 1)

    def facts(self) -> list[Fact]:
        return [Fact(result.dtype, shape) for result, shape in zip(self._formula.results, self.results, strict=True)]

    def cost(self) -> Cost:
        """Each primitive of the formula as written is one operation an element or a row, as is each term of a sum."""
        formula = self._formula
        steps = [x for x in walk(formula.values) if x.operands and x.primitive not in MARKERS]
        varying = self.rows.varying(formula.values) if self.rows else set(steps)
        by_element = sum(x in varying or x.primitive in AXIS_REDUCTIONS for x in steps)
        rows = prod(size for axis, size in enumerate(self.space) if axis != self.axis)
        sums = sum(prod(self.space_of(index)) for index in range(len(self.results)) if self.terms(index) != 1)
        operations = by_element * prod(self.space) + (len(steps) - by_element) * rows + sums
        read = sum(Fact(formula.inputs[name], self.inputs[name]).nbytes for name in formula.reads)
        return Cost(operations, read + sum(fact.nbytes for fact in self.facts()))

    def _broadcast(self) -> Shape:
        space = [1] * max(map(len, self.inputs.values()))
        for name, shape in self.inputs.items():
            for axis, size in enumerate(shape, len(space) - len(shape)):
                if space[axis] == 1:
                    space[axis] = size
                elif size != 1 and size != space[axis]:
                    shapes = ", ".join(f"{name} is {list(shape)}" for name, shape in self.inputs.items() if shape)
                    raise ArgumentError(f"{self._formula.name}: {name} does not broadcast with the rest: {shapes}")
        return tuple(space)

    def _checked_axis(self) -> int | None:
        title, space, nodes = self._formula.name, self.space, _axial(self._formula)
        for axis in (x.leaf for x in nodes):
            if not -len(space) <= axis < len(space):
                raise ArgumentError(f"{title}: there is no axis {axis} in {list(space)}")
            if space[axis] > LONGEST_AXIS:
                raise ArgumentError(f"{title}: axis {axis} has over {LONGEST_AXIS:,} elements: reshape the tensors")
        if len({x.leaf % len(space) for x in nodes if x.primitive in AXIS_REDUCTIONS}) > 1:
            raise ArgumentError(f"{title} reduces along two axes: write a kernel for each, or flatten them into one")
        return None if self._formula.axis is None else self._formula.axis % len(space)

    def _rows_along(self, axis: int) -> Rows:
        back = axis - len(self.space)
        inputs = frozenset(name for name, shape in self.inputs.items() if len(shape) >= -back and shape[back] != 1)
        return _rows(self._formula, inputs, frozenset((axis, back) if self.space[axis] != 1 else ()))

    def _shape_of(self, result: Result, space: Shape) -> Shape:
        title = self._formula.name
        if isinstance(result.per, int):
            if not -len(space) <= result.per < len(space):
                raise ArgumentError(f"{title}: there is no axis {result.per} in {list(space)} to sum for")
            shape: Shape = (space[result.per],)
        else:
            shape = self.inputs[result.per] if result.per else () if result.reduction else space
        if result.into is None:
            return shape
        # Leading axes of size 1, which a scalar of shape [1] brings to a 0-d tensor, change nothing.
        held = self.inputs[result.into]
        if (1,) * (len(shape) - len(held)) + held != shape:
            raise ArgumentError(f"{title}: {result.into} is {list(held)}, but its new value is {list(shape)}")
        return held


@cache
def _axial(formula: Formula) -> list[Expr]:
    return [x for x in walk(formula.values, values_only=False) if x.primitive in AXIAL]


@cache
def _rows(formula: Formula, inputs: frozenset[str], axes: frozenset[int]) -> Rows:
    """A result that must have the axis has a term for each element, whether or not they differ."""
    varying = Rows(inputs, axes).varying(formula.values)
    by_row = (x.value not in varying and x.per not in inputs | axes and x.into not in inputs for x in formula.results)
    return Rows(inputs, axes, tuple(by_row))

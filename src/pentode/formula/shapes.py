"""A formula's checks, facts and cost, from its inputs' shapes alone. Sizes may be symbolic."""

from collections.abc import Sequence
from math import prod

from pentode.core.errors import ArgumentError
from pentode.core.facts import Cost, Fact
from pentode.formula.expression import MARKERS, walk
from pentode.formula.formula import Formula, Result

Shape = tuple[int, ...]


class Shapes:
    """The space that a formula runs over, and its results' shapes. A number's shape is ()."""

    def __init__(self, formula: Formula, inputs: Sequence[Sequence[int]]) -> None:
        self._formula = formula
        self.inputs = {name: tuple(shape) for name, shape in zip(formula.inputs, inputs, strict=True)}
        self.space = self._broadcast()
        self.results = [self._shape_of(result) for result in formula.results]

    def aligned(self, index: int) -> Shape:
        """A result's shape with an axis for each of the space's: those that it sums have size 1."""
        per, shape, rank = self._formula.results[index].per, self.results[index], len(self.space)
        after = rank - 1 - per % rank if isinstance(per, int) else 0
        return (1,) * (rank - len(shape) - after) + shape + (1,) * after

    def terms(self, index: int) -> int:
        """How many elements of the space make one of a result."""
        return prod(size for size, kept in zip(self.space, self.aligned(index), strict=True) if kept == 1)

    def facts(self) -> list[Fact]:
        return [Fact(result.dtype, shape) for result, shape in zip(self._formula.results, self.results, strict=True)]

    def cost(self) -> Cost:
        """Each primitive of the formula as written is one operation an element, and so is each term of a sum."""
        formula = self._formula
        steps = sum(bool(x.operands) and x.primitive not in MARKERS for x in walk(formula.values))
        sums = sum(self.terms(index) != 1 for index in range(len(self.results)))
        read = sum(Fact(formula.inputs[name], self.inputs[name]).nbytes for name in formula.reads)
        return Cost((steps + sums) * prod(self.space), read + sum(fact.nbytes for fact in self.facts()))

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

    def _shape_of(self, result: Result) -> Shape:
        title, space = self._formula.name, self.space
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

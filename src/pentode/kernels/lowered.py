"""What a kernel makes of some arguments, to be read rather than run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pentode.backends.layout import Layout, Operand, rows_of, shapes_of
from pentode.core.errors import ArgumentError
from pentode.core.facts import Cost, Fact
from pentode.formula import Formula
from pentode.formula.derivatives import backward, every_seed
from pentode.kernels.gradients import saving_statistics


class Lowered:
    """Only the tensors' dtypes, shapes and strides are read, so they may be on the meta device."""

    def __init__(self, formula: Formula, operands: Sequence[Operand], device: torch.device | None = None) -> None:
        self._formula, self._rows, self._layout = formula, rows_of(formula, operands), Layout(formula, operands)
        self._device = device or self._layout.device
        self._shapes = [shapes_of(formula, row) for row in self._rows]

    @property
    def formula(self) -> str:
        """As traced, with repeated and unused terms gone."""
        return repr(self._formula)

    @property
    def facts(self) -> list[Fact]:
        """Each result's dtype and shape."""
        return [fact for shapes in self._shapes for fact in shapes.facts()]

    @property
    def cost(self) -> Cost:
        costs = [shapes.cost() for shapes in self._shapes]
        return Cost(sum(cost.operations for cost in costs), sum(cost.bytes for cost in costs))

    def source(self, device: str | None = None) -> str:
        """Assembly for "cpu", or Triton for "cuda", which needs no GPU. By default, for the tensors' device."""
        kind = device or ("cuda" if self._device.type == "cuda" else "cpu")
        if kind == "cpu":
            from pentode.backends.cpu import formulas, isa

            return formulas.source_of(self._layout.jobs, isa.chosen())
        if kind == "cuda":
            from pentode.backends.triton import loops

            return loops.source_of(self._layout.jobs)
        raise ArgumentError(f"there is source for 'cpu' and for 'cuda', not for {device!r}")

    def backward(self) -> "Lowered":
        """The kernel that takes the float results' gradients to those of the float tensors."""
        formula, operands = self._formula, list[Operand]()
        seeds = every_seed(formula)
        wanted = tuple(isinstance(x, Tensor) and x.is_floating_point() for x in self._rows[0])
        if formula.overwrites or not (any(seeds) and any(wanted)):
            raise ArgumentError(f"{formula.name} has no gradient")
        saving, given = saving_statistics(formula, [x for row in self._rows for x in row], wanted)
        statistics = shapes_of(saving, self._rows[0]).facts()[len(seeds) :]
        for row, shapes in zip(self._rows, self._shapes, strict=True):
            operands += [x.to("meta") if isinstance(x, Tensor) else x for x in row]
            operands += [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in statistics]
            operands += [torch.empty(shapes.aligned(i), dtype=t, device="meta") for i, t in enumerate(seeds) if t]
        return Lowered(
            backward(given, seeds, wanted + (False,) * len(statistics), self._shapes[0].rows), operands, self._device
        )

    def __repr__(self) -> str:
        return self.formula

"""A formula under torch.func's transforms and forward-mode autograd. Each rule runs another formula."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pentode.backends.layout import Operand, device_of, shapes_of
from pentode.core.errors import ArgumentError
from pentode.core.torch_private import tangents_enabled
from pentode.formula import Formula
from pentode.formula.batching import batched
from pentode.formula.derivatives import every_seed
from pentode.formula.shapes import Shapes
from pentode.kernels.gradients import backward_row

Execute = Callable[[Formula, Sequence[Operand]], list[Tensor]]


def transformed(execute: Execute, formula: Formula, row: Sequence[Operand]) -> list[Tensor]:
    """`execute` is given the tensors once a transform has unwrapped them."""
    if formula.overwrites:
        raise ArgumentError(f"{formula.name} overwrites its arguments, so torch.func cannot transform it")
    return list(_Function.apply(execute, formula, *row))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(execute: Execute, formula: Formula, *row: Operand) -> tuple[Tensor, ...]:
        return tuple(execute(formula, row))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.execute, ctx.formula, *row = inputs
        ctx.numbers = [None if isinstance(x, Tensor) else x for x in row]
        tensors = [x if isinstance(x, Tensor) else None for x in row]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = tuple(ctx.needs_input_grad[2:])
        return None, None, *_gradients(ctx.execute, ctx.formula, _saved_row(ctx), seeds, wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        """The backward pass is linear in its seeds, so its own gradient for those is the forward derivative."""
        formula, tangents = ctx.formula, tangents[2:]
        with tangents_enabled():  # or an outer jvp would take this one's results for constants
            row = [forward_ad.unpack_dual(x).primal if isinstance(x, Tensor) else x for x in _saved_row(ctx)]
            shapes, device = shapes_of(formula, row), device_of(formula.name, row)
            seeds = [
                torch.zeros((), dtype=dtype, device=device).expand(shape) if dtype else None
                for dtype, shape in zip(every_seed(formula), shapes.results, strict=True)
            ]
            backward, operands = backward_row(formula, row, seeds, tuple(x is not None for x in tangents))
            wanted = tuple(place >= len(row) for place in range(len(operands)))
            given = [x for x in tangents if x is not None]
            found = iter(_gradients(ctx.execute, backward, operands, given, wanted)[len(row) :])
            return tuple(
                None if seed is None else _as_result(next(found), formula, shapes, index)
                for index, seed in enumerate(seeds)
            )

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], execute: Execute, formula: Formula, *given: Any) -> Any:
        row = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(given, axes[2:], strict=True)]
        skipped = [axis is not None for axis in axes[2:]]
        shapes = Shapes(formula, [getattr(x, "shape", ())[skip:] for x, skip in zip(row, skipped, strict=True)])
        rank, size = len(shapes.space), info.batch_size
        row = [x[:, *[None] * (rank + 1 - x.dim())] if skip else x for x, skip in zip(row, skipped, strict=True)]
        blank = torch.empty((), dtype=torch.bool, device=device_of(formula.name, row))
        row += [blank.expand(size, *shapes.aligned(i)) for i, x in enumerate(formula.results) if x.reduction]
        results = zip(transformed(execute, batched(formula), row), shapes.results, strict=True)
        return tuple(x.reshape(size, *shape) for x, shape in results), 0


def _saved_row(ctx: Any) -> list[Operand]:
    return [number if x is None else x for x, number in zip(ctx.saved_tensors, ctx.numbers, strict=True)]


def _gradients(
    execute: Execute, formula: Formula, row: Sequence[Operand], seeds: Sequence[Tensor | None], wanted: tuple[bool, ...]
) -> list[Any]:
    if all(seed is None for seed in seeds) or not any(wanted):
        return [None] * len(row)
    found = iter(transformed(execute, *backward_row(formula, row, seeds, wanted)))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _as_result(tangent: Tensor, formula: Formula, shapes: Shapes, index: int) -> Tensor:
    """Undoes what `backward_row` does to a seed."""
    result, tangent = formula.results[index], tangent.reshape(shapes.results[index])
    return (tangent / shapes.terms(index) if result.reduction == "mean" else tangent).to(result.dtype)

"""An operator is declared once. Its `torch.library` registration, its tests and its line in `doctor` follow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from pentode.backends.select import backend_for
from pentode.backends.work import Work
from pentode.core.errors import DeviceError
from pentode.core.facts import Cost, Fact
from pentode.ops.opaque import Opaque


@dataclass(frozen=True)
class Operator:
    """A function of tensors and plain values that returns one new tensor. Each rule takes the schema's arguments."""

    name: str
    schema: str
    facts: Callable[..., Fact]  # of facts in place of tensors; it makes every check, for every backend
    cost: Callable[..., Cost]  # likewise
    twin: Callable[..., Tensor]  # the specification, in plain PyTorch
    derivative: Callable[..., tuple[Tensor | None, ...]]  # also takes `gradient`; one result for each argument
    work: Callable[..., Work]  # also takes `out`, contiguous and not empty, which it is to fill
    step: type  # the kind of step whose kernels do the work


OPERATORS: dict[str, Operator] = {}


def register(operator: Operator) -> Opaque:
    """Make `torch.ops.pentode.<name>`, which works with fake tensors, autograd, torch.compile and FlopCounterMode."""

    def allocate(*arguments: Any) -> Tensor:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if any(tensor.device != tensors[0].device for tensor in tensors[1:]):
            devices = sorted({str(tensor.device) for tensor in tensors})
            raise DeviceError(f"{operator.name}: the tensors must share a device, but are on {devices}")
        result = operator.facts(*_as_facts(arguments))
        return tensors[0].new_empty(result.shape, dtype=result.dtype)

    def run(*arguments: Any) -> Tensor:
        out = allocate(*arguments)
        if out.numel():
            backend_for(out.device).perform(operator.work(*arguments, out=out))
        return out

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        ctx.plain = [None if isinstance(x, Tensor) else x for x in inputs]

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        arguments = (
            plain if saved is None else saved for saved, plain in zip(ctx.saved_tensors, ctx.plain, strict=True)
        )
        return operator.derivative(*arguments, gradient=gradient)

    def count_operations(*arguments: Any, out_val: Tensor) -> int:
        return operator.cost(*_as_facts(arguments)).operations

    opaque = Opaque(operator.name, operator.schema, allocate, run, save, backward)
    register_flop_formula(getattr(torch.ops.pentode, operator.name), get_raw=True)(count_operations)
    OPERATORS[operator.name] = operator
    return opaque


def _as_facts(arguments: tuple[Any, ...]) -> list[Any]:
    return [Fact.of(argument) if isinstance(argument, Tensor) else argument for argument in arguments]

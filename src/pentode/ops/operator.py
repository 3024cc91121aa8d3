"""An operator is declared once. Its `torch.library` registration, its tests and its line in `doctor` follow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from pentode.backends.plan import Plan
from pentode.backends.select import backend_for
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
    plan: Callable[..., Plan]  # also takes `out`, contiguous and not empty, and fills it
    step: type  # the kind of step whose kernels do the work


OPERATORS: dict[str, Operator] = {}


def register(operator: Operator) -> Any:
    """Make `torch.ops.pentode.<name>`, which works with fake tensors, autograd, torch.compile and FlopCounterMode."""

    def allocate(*arguments: Any) -> Tensor:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
            raise DeviceError(f"{operator.name}: the tensors must share a device, but are on {sorted(devices)}")
        result = operator.facts(*_as_facts(arguments))
        return tensors[0].new_empty(result.shape, dtype=result.dtype)

    def run(*arguments: Any) -> Tensor:
        out = allocate(*arguments)
        if out.numel():
            backend_for(out.device).compile(operator.plan(*arguments, out=out))()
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

    Opaque(operator.name, operator.schema, allocate, run, save, backward)
    overloads = getattr(torch.ops.pentode, operator.name)
    register_flop_formula(overloads, get_raw=True)(count_operations)
    OPERATORS[operator.name] = operator
    return overloads.default


def _as_facts(arguments: tuple[Any, ...]) -> list[Any]:
    return [Fact.of(argument) if isinstance(argument, Tensor) else argument for argument in arguments]

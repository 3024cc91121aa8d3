"""A feed-forward layer's activation, its gate and its dropout, as one kernel each way."""

from typing import Any

import torch
from torch import Tensor

from pentode.formula import Expr
from pentode.formula.activations import ACTIVATIONS
from pentode.formula.derivatives import gradients_of
from pentode.formula.functions import cast
from pentode.kernels import kernel
from pentode.ops.dropout import draw_dropout, dropped


def activate(gate: Tensor, up: Tensor | None, activation: str, rate: float, dtype: torch.dtype) -> Tensor:
    """dropout(activation(gate) * up), which keeps only its arguments for the backward pass."""
    hidden: Tensor = activated(gate, up, activation, dtype, *draw_dropout(gate, rate))
    return hidden


@kernel
def activated(gate: Expr, up: Expr | None, activation: str, dtype: torch.dtype, *dropout: Any) -> Expr:
    return cast(_hidden(activation, dropout, gate, up), dtype)


@kernel
def activation_gradients(
    grad_output: Expr,
    gate: Expr,
    up: Expr | None,
    activation: str,
    dtype: torch.dtype,
    gate_dtype: torch.dtype,
    *dropout: Any,
) -> tuple[Expr, ...]:
    """The result of `activated` again, then the gradients of the gate and of `up`, if there is one."""
    inputs = (gate,) if up is None else (gate, up)
    gradients = gradients_of(lambda *own: _hidden(activation, dropout, *own), grad_output, *inputs)
    return cast(_hidden(activation, dropout, *inputs), dtype), *(cast(x, gate_dtype) for x in gradients)


def _hidden(activation: str, dropout: tuple[Any, ...], gate: Expr, up: Expr | None = None) -> Expr:
    opened = ACTIVATIONS[activation](gate)
    return dropped(opened if up is None else opened * up, *dropout)

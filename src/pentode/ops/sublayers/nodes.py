"""The sublayers as nodes of autograd's graph. Each is first given what is to run its passes."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.backends.tape import Pass, Tensors
from pentode.core.errors import ArgumentError
from pentode.ops.dropout import Noise, draw_noise
from pentode.ops.sublayers import forms, passes

Run = Callable[[Pass, Hashable, Tensors], Tensors]


class AttentionSublayer(torch.autograd.Function):
    """From x [batch, length, width] to itself, or to `memory` if there is one."""

    @staticmethod
    def forward(
        ctx: Any,
        run: Run,
        form: forms.Attention,
        hidden_keys: Any,
        table: Any,
        memory: Any,
        x: Tensor,
        *weights: Tensor,
    ) -> Any:
        batch, queries, _ = x.shape
        keys = queries if memory is None else memory.shape[1]
        own = batch * form.heads * (queries + keys) if form.settings.dropout else 0
        noise = _draw(x, form.residual, form.residual.dropouts, batch * torch.sym_max(queries, keys), own)
        return _forward(ctx, run, passes.attend, form, (hidden_keys, table, noise, memory, x, *weights))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_backward(ctx, passes.attention_gradients, ctx.needs_input_grad[3:], gradient)


class FeedForwardSublayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, form: forms.FeedForward, x: Tensor, *weights: Tensor) -> Any:
        batch, length, _ = x.shape
        noise = _draw(x, form.residual, form.residual.dropouts + bool(form.dropout), batch * length)
        return _forward(ctx, run, passes.feed_forward, form, (noise, None, x, *weights))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_backward(ctx, passes.feed_forward_gradients, ctx.needs_input_grad[2:], gradient)


NODES: dict[type, Any] = {forms.Attention: AttentionSublayer, forms.FeedForward: FeedForwardSublayer}


def run_pass(function: Pass, settings: Hashable, tensors: Tensors) -> Tensors:
    return backend_for(tensors[-1].device).run_pass(function, settings, tensors)


def _draw(x: Tensor, residual: forms.Residual, dropouts: int, rows: Any, others: int = 0) -> Tensor | None:
    """In one launch: enough random words for so many dropouts of up to so many rows, and some others."""
    words = dropouts * Noise.words_for(rows, max(residual.linears[0].shape)) + others
    return draw_noise(x, words) if words else None


def _forward(ctx: Any, run: Run, function: Pass, form: forms.Form, inputs: Tensors) -> Any:
    out, *kept = run(function, form, inputs)
    ctx.save_for_backward(*kept, *inputs)
    ctx.run, ctx.form = run, form
    return out


def _backward(ctx: Any, function: Pass, wanted: tuple[bool, ...], gradient: Tensor) -> Any:
    if torch.is_grad_enabled():
        raise ArgumentError("an accelerated model has no second derivative, so it cannot take create_graph=True")
    return ctx.run(function, (ctx.form, wanted), (gradient, *ctx.saved_tensors))

"""T5's two kinds of residual sublayer, x + dropout(f(norm(x))), each as one node of autograd's graph.

Operator by operator, the host takes four times as long to queue a step as an H100 takes to run it. So each direction
of a sublayer is one pass, which a backend may replay from a tape. They are for plain eager calls, with no empty tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.core.errors import ArgumentError
from pentode.core.torch_private import bare_apply
from pentode.ops.dropout import Noise, draw_noise
from pentode.ops.sublayers import forms, passes


class AttentionSublayer(torch.autograd.Function):
    """From x [batch, length, width] to itself, or to `memory` if there is one."""

    @staticmethod
    def forward(
        ctx: Any, form: forms.Attention, hidden_keys: Any, table: Any, memory: Any, x: Tensor, *weights: Tensor
    ) -> Any:
        (batch, queries, _), settings = x.shape, form.settings
        keys = queries if memory is None else memory.shape[1]
        line = None if table is None else settings.line_of(table, queries, keys)
        own = batch * form.heads * (queries + keys) if settings.dropout else 0
        noise = _draw(x, form.residual, form.residual.dropouts, batch * max(queries, keys), own)
        inputs = hidden_keys, line, noise, memory, x, *weights
        out, *kept = backend_for(x.device).run_pass(passes.attend, form, inputs)
        ctx.save_for_backward(table, *kept, *inputs)
        ctx.form = form
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_run_backward(ctx, passes.attention_gradients, ctx.needs_input_grad[2:], gradient)


class FeedForwardSublayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: forms.FeedForward, x: Tensor, *weights: Tensor) -> Any:
        batch, length, _ = x.shape
        inputs = _draw(x, form.residual, form.residual.dropouts + bool(form.dropout), batch * length), None, x, *weights
        out, *kept = backend_for(x.device).run_pass(passes.feed_forward, form, inputs)
        ctx.save_for_backward(*kept, *inputs)
        ctx.form = form
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_run_backward(ctx, passes.feed_forward_gradients, ctx.needs_input_grad[1:], gradient)


# The weights are the norm's, then the tensors of each linear layer.
attention_sublayer: Callable[..., Tensor] = bare_apply(AttentionSublayer)
feed_forward_sublayer: Callable[..., Tensor] = bare_apply(FeedForwardSublayer)


def _draw(x: Tensor, residual: forms.Residual, dropouts: int, rows: int, others: int = 0) -> Tensor | None:
    """In one launch: enough random words for so many dropouts of up to so many rows, and some others."""
    words = dropouts * Noise.words_for(rows, max(residual.linears[0].shape)) + others
    return draw_noise(x, words) if words else None


def _run_backward(ctx: Any, function: Callable[..., Any], wanted: tuple[bool, ...], gradient: Tensor) -> Any:
    if torch.is_grad_enabled():
        raise ArgumentError("an accelerated model has no second derivative, so it cannot take create_graph=True")
    return backend_for(gradient.device).run_pass(function, (ctx.form, wanted), (gradient, *ctx.saved_tensors))

"""T5's two kinds of residual sublayer, x + dropout(f(norm(x))), each as one node of autograd's graph.

Operator by operator, the host takes four times as long to queue a step as an H100 takes to run it. So each direction of
a sublayer is one pass, which a backend may replay from a tape. They are for plain eager calls, with no empty tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.core.errors import ArgumentError
from pentode.ops import sublayer_passes as passes
from pentode.ops.dropout import draw_noise


class AttentionSublayer(torch.autograd.Function):
    """From x [batch, length, width] to itself, or to `memory` if there is one. The weights are q, k, v and o."""

    @staticmethod
    def forward(
        ctx: Any,
        form: passes.AttentionForm,
        hidden_keys: Tensor | None,
        table: Tensor | None,
        memory: Tensor | None,
        x: Tensor,
        gain: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        keys = (x if memory is None else memory).shape[1]
        line = None if table is None else form.settings.line_of(table, x.shape[1], keys)
        inputs = _noise(x, form.words(x, keys)), hidden_keys, line, memory, x, gain, *weights
        out, *kept = backend_for(x.device).run_pass(passes.attend, form, inputs)
        ctx.save_for_backward(table, *kept, *inputs)
        ctx.form = form
        return out  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_run_backward(ctx, passes.attention_gradients, ctx.needs_input_grad[2:], gradient)


class FeedForwardSublayer(torch.autograd.Function):
    """The weights are the activation's, those of the values that it gates if it does, and the last product's."""

    @staticmethod
    def forward(ctx: Any, form: passes.FeedForwardForm, x: Tensor, gain: Tensor, *weights: Tensor) -> Tensor:
        inputs = _noise(x, form.words(x, weights[0])), x, gain, *weights
        out, *kept = backend_for(x.device).run_pass(passes.feed_forward, form, inputs)
        ctx.save_for_backward(*kept, *inputs)
        ctx.form = form
        return out  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_run_backward(ctx, passes.feed_forward_gradients, ctx.needs_input_grad[1:], gradient)


# Function's own `apply` first looks for torch.func's transforms, which no plain call is under.
attention_sublayer: Callable[..., Tensor] = super(torch.autograd.Function, AttentionSublayer).apply
feed_forward_sublayer: Callable[..., Tensor] = super(torch.autograd.Function, FeedForwardSublayer).apply


def _noise(x: Tensor, words: int) -> Tensor | None:
    return draw_noise(x, words) if words else None


def _run_backward(ctx: Any, function: Callable[..., Any], wanted: tuple[bool, ...], gradient: Tensor) -> Any:
    if torch.is_grad_enabled():
        raise ArgumentError("an accelerated model has no second derivative, so it cannot take create_graph=True")
    return backend_for(gradient.device).run_pass(function, (ctx.form, wanted), (gradient, *ctx.saved_tensors))

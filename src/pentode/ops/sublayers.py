"""T5's two kinds of residual sublayer, x + dropout(f(norm(x))), each as one node of autograd's graph.

A node for every operator costs the host more time than a GPU needs for the work. One node also chooses what to keep:
the norm's and the activation's results come again from the kernels that make their gradients, and no mask is stored.
These call the backends directly, so they are for plain eager calls, on tensors that are not empty.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pentode.backends.select import backend_for
from pentode.backends.work import Normalization
from pentode.core.sizes import round_up
from pentode.formula import Expr
from pentode.formula.functions import cast
from pentode.kernels import kernel
from pentode.ops.activation import activated, activation_gradients
from pentode.ops.attention import Settings, run_attention, run_attention_backward
from pentode.ops.dropout import NO_DROPOUT, Dropout, draw_noise, dropped
from pentode.ops.norm import norm_gradients

_without_autocast = torch._C._DisableAutocast  # a tenth of the time that torch.autocast takes


class Residual(NamedTuple):
    """What surrounds f. The dtypes are those in which f takes its first products, and its last."""

    epsilon: float
    dropout: float
    first_dtype: torch.dtype
    last_dtype: torch.dtype


class AttentionSublayer(torch.autograd.Function):
    """From x [batch, length, width] to itself, or to `memory` if there is one. The weights are q, k, v and o."""

    @staticmethod
    def forward(
        ctx: Any,
        residual: Residual,
        settings: Settings,
        heads: int,
        hidden_keys: Tensor | None,
        table: Tensor | None,
        memory: Tensor | None,
        x: Tensor,
        gain: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        (batch, length, _), (wq, wk, wv, wo) = x.shape, weights
        words = batch, heads, length + (length if memory is None else memory.shape[1])
        noise, _, dropout = _draw(x, residual, words if settings.dropout else None)
        with _without_autocast():
            normed = _normalized(x, gain, residual)
            source = normed if memory is None else _rows(memory, normed.dtype)
            q = _split_heads(_product(normed, wq), batch, heads)
            k = _split_heads(_product(source, wk), batch, heads)
            v = _split_heads(_product(source, wv), batch, heads)
            context, log_totals = run_attention(q, k, v, table, hidden_keys, noise, *settings)
            out: Tensor = _add_dropped(x, _product(_join_heads(context), wo).view(x.shape), *dropout)
        ctx.save_for_backward(q, k, v, table, hidden_keys, noise, context, log_totals, memory, x, gain, *weights)
        ctx.residual, ctx.settings, ctx.dropout = residual, settings, dropout
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *attended, context, log_totals, memory, x, gain, wq, wk, wv, wo = ctx.saved_tensors
        wants_table, wants_memory, _, _, *wanted = ctx.needs_input_grad[4:]
        with _without_autocast():
            pull = _through_dropout(gradient, ctx.residual, ctx.dropout)
            along_context = _split_heads(_through([pull], [wo]), *context.shape[:2])
            *by_head, along_table = run_attention_backward(
                along_context, context, log_totals, wants_table, *attended, *ctx.settings
            )
            along = [_join_heads(one) for one in by_head]
            along_normed = _through(along, [wq, wk, wv] if memory is None else [wq])
            along_x, along_gain, normed = _through_norm(x, gain, ctx.residual, along_normed, gradient)
            along_memory = _through(along[1:], [wk, wv]).view(memory.shape) if wants_memory else None
            source = normed if memory is None else _rows(memory, normed.dtype)
            along_weights = _of_weights([*along, pull], [normed, source, source, _join_heads(context)], wanted)
        return *[None] * 4, along_table if wants_table else None, along_memory, along_x, along_gain, *along_weights


class FeedForwardSublayer(torch.autograd.Function):
    """The weights are the activation's, those of the values that it gates if it does, and the last product's."""

    @staticmethod
    def forward(
        ctx: Any, residual: Residual, activation: str, rate: float, x: Tensor, gain: Tensor, *weights: Tensor
    ) -> Tensor:
        words, row_words, dropout = _draw(x, residual, weights[0].shape[:1] if rate else None)
        inner_dropout = NO_DROPOUT if row_words is None else Dropout.of(rate, row_words.view(-1, 1), words)
        with _without_autocast():
            normed = _normalized(x, gain, residual)
            gate, up = _product(normed, weights[0]), _product(normed, weights[1]) if len(weights) == 3 else None
            hidden = activated(gate, up, activation, residual.last_dtype, *inner_dropout)
            out: Tensor = _add_dropped(x, _product(hidden, weights[-1]).view(x.shape), *dropout)
        ctx.save_for_backward(gate, up, x, gain, *weights)
        ctx.residual, ctx.activation, ctx.dropout, ctx.inner_dropout = residual, activation, dropout, inner_dropout
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, x, gain, *weights = ctx.saved_tensors
        with _without_autocast():
            pull = _through_dropout(gradient, ctx.residual, ctx.dropout)
            hidden, *along = activation_gradients(
                _through([pull], weights[-1:]), gate, up, ctx.activation, pull.dtype, gate.dtype, *ctx.inner_dropout
            )
            along_x, along_gain, normed = _through_norm(x, gain, ctx.residual, _through(along, weights), gradient)
            along_weights = _of_weights([*along, pull], [*[normed] * len(along), hidden], ctx.needs_input_grad[5:])
        return None, None, None, along_x, along_gain, *along_weights


attention_sublayer: Callable[..., Tensor] = AttentionSublayer.apply
feed_forward_sublayer: Callable[..., Tensor] = FeedForwardSublayer.apply


@kernel
def _add_dropped(x: Expr, branch: Expr, *dropout: Any) -> Expr:
    return x + dropped(branch, *dropout)


@kernel
def _dropped_gradient(gradient: Expr, dtype: torch.dtype, *dropout: Any) -> Expr:
    return cast(dropped(gradient, *dropout), dtype)


def _draw(x: Tensor, residual: Residual, shape: Sequence[int] | None) -> tuple[Any, Tensor | None, Dropout]:
    """In one launch: f's own random words, if it has a shape for them, a word for each row, and the last dropout."""
    if shape is None and not residual.dropout:
        return None, None, NO_DROPOUT
    batch, length, width = x.shape
    first_column = 0 if shape is None else round_up(math.prod(shape), 4)  # so that wide loads are aligned
    words = draw_noise(x, first_column + width + batch * length)
    row_words = words.as_strided((batch, length, 1), (length, 1, 1), first_column + width)
    dropout = Dropout.of(residual.dropout, row_words, words[first_column : first_column + width])
    return None if shape is None else words[: math.prod(shape)].view(shape), row_words, dropout


def _normalized(x: Tensor, gain: Tensor, residual: Residual) -> Tensor:
    rows = _rows(x, x.dtype)
    out = torch.empty_like(rows, dtype=residual.first_dtype)
    backend_for(x.device).perform(Normalization(rows, gain.contiguous(), out, residual.epsilon))
    return out


def _through_norm(x: Tensor, gain: Tensor, residual: Residual, pull: Tensor, bypass: Tensor) -> tuple[Tensor, ...]:
    along_x, *rest = norm_gradients(_rows(x, x.dtype), gain, residual.epsilon, pull, _rows(bypass, bypass.dtype))
    return along_x.view(x.shape), *rest


def _through_dropout(gradient: Tensor, residual: Residual, dropout: Dropout) -> Tensor:
    if dropout is not NO_DROPOUT:
        gradient = _dropped_gradient(gradient, residual.last_dtype, *dropout)
    return _rows(gradient, residual.last_dtype)


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    return rows.mm(_cast(weight, rows.dtype).T)


def _through(pulls: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """The gradient of the input that some products share. The shorter list says how many there are."""
    total = pulls[0].mm(_cast(weights[0], pulls[0].dtype))
    for pull, weight in zip(pulls[1:], weights[1:], strict=False):
        total.addmm_(pull, _cast(weight, pull.dtype))
    return total


def _of_weights(pulls: Sequence[Tensor], inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [pull.T.mm(x) if is_wanted else None for pull, x, is_wanted in zip(pulls, inputs, wanted, strict=True)]


def _rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _cast(x, dtype).contiguous().view(-1, x.shape[-1])


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _split_heads(rows: Tensor, batch: int, heads: int) -> Tensor:
    count, width = rows.shape
    length, size = count // batch, width // heads
    return rows.as_strided((batch, heads, length, size), (length * width, size, width, 1))


def _join_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return x.transpose(1, 2).reshape(batch * length, heads * size)

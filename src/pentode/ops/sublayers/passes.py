"""The work of the sublayers, forward and backward. Each is a `Pass`: it leaves all arithmetic to the backend.

A forward pass returns its result, then what the backward pass needs beside the inputs. That is no mask, and the
result of neither the norm nor the activation: those come again from the kernels that make their gradients.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.backends.work import Attention
from pentode.core.errors import ArgumentError
from pentode.ops.activation import activated, activation_gradients
from pentode.ops.attention import check_tensors
from pentode.ops.dropout import Noise, add_dropped, dropped_as
from pentode.ops.norm import normalized
from pentode.ops.sublayers import forms
from pentode.ops.sublayers.norm import norm_gradients
from pentode.ops.sublayers.projections import Projection, cast_to, projections

Results = tuple[Tensor | None, ...]


def attend(form: forms.Attention, hidden_keys: Any, table: Any, *inputs: Any) -> Results:
    frame = _Frame(form.residual, *inputs)
    (wq, wk, wv, wo), normed = frame.projections, frame.normalize()
    source = frame.source(normed)
    q, k, v = wq(normed), wk(source), wv(source)
    context, logsumexp = _blank(q), q.new_empty(frame.batch, form.heads, frame.x.shape[1], dtype=torch.float32)
    kept = q, k, v, context, logsumexp
    backend_for(q.device).perform(_attention(form, frame, hidden_keys, table, *kept))
    return frame.finish(wo(cast_to(context, form.residual.last_dtype))), *kept


def attention_gradients(settings: tuple[forms.Attention, Sequence[bool]], gradient: Tensor, *saved: Any) -> Results:
    """Of the table, the memory, x, the norm's weight and the layers' tensors."""
    form, (wants_table, wants_memory, _, _, *wanted) = settings
    q, k, v, context, logsumexp, hidden_keys, table, *inputs = saved
    frame = _Frame(form.residual, *inputs)
    wq, wk, wv, wo = frame.projections

    grad_context = cast_to(wo.receive(frame.branch_gradient(gradient)).input_gradient(), q.dtype)
    grads = grad_context, _blank(q), _blank(k), _blank(v)
    gradients = [_by_head(one, frame.batch, form.heads) for one in grads]
    work = _attention(form, frame, hidden_keys, table, q, k, v, context, logsumexp)
    grad_table = form.settings.backward(work, gradients, table if wants_table else None)

    first = [projection.receive(grad_output) for projection, grad_output in zip((wq, wk, wv), grads[1:], strict=True)]
    grad_x, grad_gain, normed = frame.input_gradients(first if frame.memory is None else [wq], gradient)
    grad_memory = _input_gradient([wk, wv]).view(frame.memory.shape) if wants_memory else None
    source = frame.source(normed)
    read = normed, source, source, cast_to(context, form.residual.last_dtype)
    return grad_table, grad_memory, grad_x, grad_gain, *frame.own_gradients(read, wanted)


def feed_forward(form: forms.FeedForward, *inputs: Any) -> Results:
    frame = _Frame(form.residual, *inputs)
    (*first, last), normed = frame.projections, frame.normalize()
    gate, up = first[0](normed), first[1](normed) if first[1:] else None
    dropout = frame.noise.dropout(form.dropout, gate.shape)
    return frame.finish(last(activated(gate, up, form.activation, form.residual.last_dtype, *dropout))), gate, up


def feed_forward_gradients(
    settings: tuple[forms.FeedForward, Sequence[bool]], gradient: Tensor, *saved: Any
) -> Results:
    """Of x, the norm's weight and the layers' tensors."""
    (form, (_, _, *wanted)), (gate, up, *inputs) = settings, saved
    frame = _Frame(form.residual, *inputs)
    (*first, last), dropout = frame.projections, frame.noise.dropout(form.dropout, gate.shape)
    grad_output = last.receive(frame.branch_gradient(gradient)).input_gradient()
    hidden, *grads = activation_gradients(
        grad_output, gate, up, form.activation, grad_output.dtype, gate.dtype, *dropout
    )
    first = [projection.receive(one) for projection, one in zip(first, grads, strict=True)]
    grad_x, grad_gain, normed = frame.input_gradients(first, gradient)
    return grad_x, grad_gain, *frame.own_gradients([*[normed] * len(first), hidden], wanted)


class _Frame:
    """What surrounds f. Both directions build it alike, and so take the same random words for each dropout."""

    def __init__(
        self, form: forms.Residual, words: Any, memory: Any, x: Tensor, gain: Tensor, *tensors: Tensor
    ) -> None:
        if gain.shape != x.shape[2:] or gain.device != x.device:
            raise ArgumentError(
                f"a norm of {list(gain.shape)} on {gain.device} cannot take {list(x.shape)} on {x.device}"
            )
        self._form, self._gain, self.x, self.memory, self.batch = form, gain, x, memory, len(x)
        self.noise = Noise(words)
        self._dropout = self.noise.dropout(form.dropout, x.shape)
        read = [x] * len(form.linears) if memory is None else [x, memory, memory, x]
        dropouts = [
            self.noise.dropout(
                linear.adapter.dropout if linear.adapter else 0, (len(x) * one.shape[1], linear.shape[1])
            )
            for linear, one in zip(form.linears, read, strict=True)
        ]
        self.projections = projections(form.linears, tensors, form.dtypes, dropouts)

    def normalize(self) -> Tensor:
        out: Tensor = normalized(self.x.flatten(0, 1), self._gain, self._form.epsilon, self._form.dtype)
        return out

    def source(self, normed: Tensor) -> Tensor:
        """The rows that keys and values are made from."""
        return normed if self.memory is None else cast_to(self.memory.flatten(0, 1), normed.dtype)

    def finish(self, branch: Tensor) -> Tensor:
        out: Tensor = add_dropped(self.x, branch.view(self.x.shape), *self._dropout)
        return out

    def branch_gradient(self, gradient: Tensor) -> Tensor:
        """From the gradient of the sublayer's result to that of f's."""
        return dropped_as(gradient, self._form.last_dtype, self._dropout).flatten(0, 1)

    def input_gradients(self, readers: Sequence[Projection], gradient: Tensor) -> tuple[Tensor, ...]:
        """From the layers that read the norm: the gradients of x and of the norm's weight, and the norm's result."""
        rows, bypass = self.x.flatten(0, 1), gradient.flatten(0, 1)
        grad_output = _input_gradient(readers)
        dtypes = rows.dtype, self._gain.dtype, grad_output.dtype
        grad_x, *rest = norm_gradients(rows, self._gain, self._form.epsilon, grad_output, bypass, *dtypes)
        return grad_x.view(self.x.shape), *rest

    def own_gradients(self, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
        flags = iter(wanted)
        return [one for layer, x in zip(self.projections, inputs, strict=True) for one in layer.own_gradients(x, flags)]


def _input_gradient(readers: Sequence[Projection]) -> Tensor:
    return reduce(lambda total, reader: reader.input_gradient(total), readers[1:], readers[0].input_gradient())


def _attention(form: forms.Attention, frame: _Frame, hidden_keys: Any, table: Any, *kept: Tensor) -> Attention:
    q, k, v, context = (_by_head(one, frame.batch, form.heads) for one in kept[:4])
    check_tensors(q, k, v)
    words = frame.noise.take(frame.batch, form.heads, q.shape[2] + k.shape[2]) if form.settings.dropout else None
    line = None if table is None else form.settings.line_of(table, q.shape[2], k.shape[2])
    return form.settings.work(q, k, v, context, kept[4], line, hidden_keys, words)


def _by_head(rows: Tensor, batch: int, heads: int) -> Tensor:
    return rows.view(batch, len(rows) // batch, heads, -1).transpose(1, 2)


def _blank(like: Tensor) -> Tensor:
    return backend_for(like.device).result(like.shape, like.dtype)

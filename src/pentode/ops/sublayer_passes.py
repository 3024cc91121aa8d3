"""The work of T5's sublayers, forward and backward. Each is a `Pass`: it leaves all arithmetic to the backend.

A forward pass returns its result, then what the backward pass needs beside the inputs. That is no mask, and the
result of neither the norm nor the activation: those come again from the kernels that make their gradients.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.backends.work import Attention, Gradients, Normalization
from pentode.core.errors import ArgumentError
from pentode.core.sizes import round_up
from pentode.formula import Expr
from pentode.formula.functions import cast
from pentode.kernels import kernel
from pentode.ops.activation import activated, activation_gradients
from pentode.ops.attention import Settings, check_tensors
from pentode.ops.dropout import NO_DROPOUT, Dropout, dropped
from pentode.ops.norm import norm_gradients

Results = tuple[Tensor | None, ...]


class Residual(NamedTuple):
    """What surrounds f. The dtypes are those in which f takes its first products, and its last.

    A sublayer's noise is a random word for each column of x, one for each row, and then f's own.
    """

    epsilon: float
    dropout: float
    first_dtype: torch.dtype
    last_dtype: torch.dtype

    def words(self, x: Tensor, own: int) -> int:
        return _first_own_word(x) + own if self.dropout or own else 0

    def dropout_of(self, x: Tensor, noise: Tensor | None) -> Dropout:
        return NO_DROPOUT if noise is None else Dropout.of(self.dropout, _row_words(x, noise), noise[: x.shape[2]])


class AttentionForm(NamedTuple):
    residual: Residual
    settings: Settings
    heads: int

    def words(self, x: Tensor, keys: int) -> int:
        return self.residual.words(x, x.shape[0] * self.heads * (x.shape[1] + keys) if self.settings.dropout else 0)


class FeedForwardForm(NamedTuple):
    residual: Residual
    activation: str
    dropout: float

    def words(self, x: Tensor, weight: Tensor) -> int:
        return self.residual.words(x, weight.shape[0] if self.dropout else 0)

    def dropout_of(self, x: Tensor, noise: Tensor | None) -> Dropout:
        if noise is None:
            return NO_DROPOUT
        return Dropout.of(self.dropout, _row_words(x, noise).view(-1, 1), noise[_first_own_word(x) :])


def attend(form: AttentionForm, *inputs: Any) -> Results:
    residual, (noise, hidden_keys, line, memory, x, gain, *matrices) = form.residual, inputs
    wq, wk, wv, wo = _cast(matrices, residual.first_dtype)
    normed = _normalized(x, gain, residual)
    source = normed if memory is None else _cast([memory.flatten(0, 1)], normed.dtype)[0]
    q, k, v = _product(normed, wq.T), _product(source, wk.T), _product(source, wv.T)
    kept = q, k, v, _blank(q), q.new_empty(x.shape[0], form.heads, x.shape[1], dtype=torch.float32)
    backend_for(x.device).attend(_attention(form, x, noise, hidden_keys, line, *kept))
    return _add_dropped(x, _product(kept[3], wo.T).view(x.shape), *residual.dropout_of(x, noise)), *kept


def attention_gradients(settings: tuple[AttentionForm, Sequence[bool]], gradient: Tensor, *saved: Any) -> Results:
    """Of the table, the memory, x, the norm's weight and the matrices."""
    (form, (wants_table, wants_memory, _, _, *wanted)), table, kept = settings, saved[0], saved[1:6]
    residual, (noise, hidden_keys, line, memory, x, gain, *matrices) = form.residual, saved[6:]
    wq, wk, wv, wo = _cast(matrices, residual.first_dtype)
    pull = _through_dropout(gradient, x, noise, residual)

    along = [_blank(one) for one in kept[:3]]
    by_head = (_by_head(one, len(x), form.heads) for one in (_product(pull, wo), *along))
    gradients = Gradients._make((*by_head, wants_table))
    work = _attention(form, x, noise, hidden_keys, line, *kept)
    by_distance = backend_for(x.device).attention_gradients(work, gradients)
    along_table = None if by_distance is None else form.settings.table_gradient(table, by_distance)

    along_normed = _through(along, [wq, wk, wv] if memory is None else [wq])
    along_x, along_gain, normed = _through_norm(along_normed, x, gain, residual, gradient)
    along_memory = _through(along[1:], [wk, wv]).view(memory.shape) if wants_memory else None
    source = normed if memory is None else _cast([memory.flatten(0, 1)], normed.dtype)[0]
    along_matrices = _of_matrices(matrices, wanted, [*along, pull], [normed, source, source, kept[3]])
    return along_table, along_memory, along_x, along_gain, *along_matrices


def feed_forward(form: FeedForwardForm, noise: Any, x: Tensor, gain: Tensor, *matrices: Tensor) -> Results:
    residual = form.residual
    firsts, (last,) = _cast(matrices[:-1], residual.first_dtype), _cast(matrices[-1:], residual.last_dtype)
    normed = _normalized(x, gain, residual)
    gate, up = _product(normed, firsts[0].T), _product(normed, firsts[1].T) if firsts[1:] else None
    hidden = activated(gate, up, form.activation, last.dtype, *form.dropout_of(x, noise))
    return _add_dropped(x, _product(hidden, last.T).view(x.shape), *residual.dropout_of(x, noise)), gate, up


def feed_forward_gradients(settings: tuple[FeedForwardForm, Sequence[bool]], gradient: Tensor, *saved: Any) -> Results:
    """Of x, the norm's weight and the matrices."""
    (form, (_, _, *wanted)), (gate, up, noise, x, gain, *matrices) = settings, saved
    residual = form.residual
    firsts, (last,) = _cast(matrices[:-1], residual.first_dtype), _cast(matrices[-1:], residual.last_dtype)
    pull = _through_dropout(gradient, x, noise, residual)
    hidden, *along = activation_gradients(
        _product(pull, last), gate, up, form.activation, last.dtype, gate.dtype, *form.dropout_of(x, noise)
    )
    along_x, along_gain, normed = _through_norm(_through(along, firsts), x, gain, residual, gradient)
    return along_x, along_gain, *_of_matrices(matrices, wanted, [*along, pull], [*[normed] * len(along), hidden])


@kernel
def _add_dropped(x: Expr, branch: Expr, *dropout: Any) -> Expr:
    return x + dropped(branch, *dropout)


@kernel
def _dropped_gradient(gradient: Expr, dtype: torch.dtype, *dropout: Any) -> Expr:
    return cast(dropped(gradient, *dropout), dtype)


@kernel
def _rounded(dtype: torch.dtype, *values: Expr) -> list[Expr]:
    return [cast(x, dtype) for x in values]


def _cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Tensors of one size, in one launch."""
    if all(x.dtype == dtype for x in tensors):
        return tensors
    return [y.view(x.shape) for x, y in zip(tensors, _rounded(dtype, *(x.view(-1) for x in tensors)), strict=True)]


def _first_own_word(x: Tensor) -> int:
    return round_up(x.shape[2] + math.prod(x.shape[:2]), 4)  # so that no length makes it unaligned


def _row_words(x: Tensor, noise: Tensor) -> Tensor:
    batch, length, width = x.shape
    return noise[width : width + batch * length].view(batch, length, 1)


def _normalized(x: Tensor, gain: Tensor, residual: Residual) -> Tensor:
    rows = x.flatten(0, 1)
    if gain.shape != rows.shape[1:] or gain.device != x.device:
        raise ArgumentError(f"a norm of {list(gain.shape)} on {gain.device} was given {list(x.shape)} on {x.device}")
    out = _blank(rows, residual.first_dtype)
    backend_for(x.device).perform(Normalization(rows, gain, out, residual.epsilon))
    return out


def _through_norm(pull: Tensor, x: Tensor, gain: Tensor, residual: Residual, bypass: Tensor) -> tuple[Tensor, ...]:
    along_x, *rest = norm_gradients(x.flatten(0, 1), gain, residual.epsilon, pull, bypass.flatten(0, 1))
    return along_x.view(x.shape), *rest


def _through_dropout(gradient: Tensor, x: Tensor, noise: Tensor | None, residual: Residual) -> Tensor:
    if residual.dropout or gradient.dtype != residual.last_dtype:
        gradient = _dropped_gradient(gradient, residual.last_dtype, *residual.dropout_of(x, noise))
    return gradient.flatten(0, 1)


def _attention(form: AttentionForm, x: Tensor, noise: Any, hidden_keys: Any, line: Any, *kept: Tensor) -> Attention:
    settings, (q, k, v, context) = form.settings, (_by_head(one, len(x), form.heads) for one in kept[:4])
    check_tensors(q, k, v)
    words = noise[_first_own_word(x) :].view(len(x), form.heads, -1) if settings.dropout else None
    return settings.work(q, k, v, context, kept[4], line, hidden_keys, words)


def _by_head(rows: Tensor, batch: int, heads: int) -> Tensor:
    return rows.view(batch, len(rows) // batch, heads, -1).transpose(1, 2)


def _blank(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return backend_for(like.device).result(like.shape, dtype or like.dtype)


def _product(a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    backend = backend_for(a.device)
    backend.multiply(a, b, out := backend.result((a.shape[0], b.shape[1]), dtype or a.dtype))
    return out


def _through(pulls: Sequence[Tensor], matrices: Sequence[Tensor]) -> Tensor:
    """The gradient of the input that some products share. The shorter list says how many there are."""
    total = _product(pulls[0], matrices[0])
    for pull, matrix in zip(pulls[1:], matrices[1:], strict=False):
        backend_for(total.device).multiply(pull, matrix, total, accumulates=True)
    return total


def _of_matrices(
    matrices: Sequence[Tensor], wanted: Sequence[bool], pulls: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """Under autocast, a float32 matrix's gradient is never rounded."""
    return [
        _product(pull.T, x, torch.float32 if matrix.dtype == torch.float32 else None) if is_wanted else None
        for matrix, is_wanted, pull, x in zip(matrices, wanted, pulls, inputs, strict=True)
    ]

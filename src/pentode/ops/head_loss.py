"""The output head and its cross-entropy, over a slab of rows at a time.

A slab's gradients are made at once, from its logits, so it takes the three matmuls that the plain form does. They are
kept in float32 as those of the summed loss, and the backward pass only scales them: float16 could not hold the mean's.
"""

from typing import Any

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.core.errors import ArgumentError
from pentode.core.sizes import ceil_div
from pentode.formula import Expr
from pentode.formula.functions import cast, maximum, stored_as, sum, where
from pentode.kernels import kernel
from pentode.ops.checks import require_tensor
from pentode.ops.cross_entropy import is_label, loss_of_label
from pentode.ops.labels import IGNORED, counted_labels
from pentode.ops.operator import custom_op
from pentode.ops.softmax import probabilities

_SLAB_BYTES = 2**26
_LEAST_ROWS = 256  # with fewer, adding to the weight's gradient would take longer than the matmuls


def head_loss(hidden: Tensor, weight: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """cross_entropy(hidden @ weight.T, labels) in float32, without labels of -100. Matmuls are in `hidden`'s dtype."""
    require_tensor("labels", labels, [torch.int64])
    if labels.shape != hidden.shape[:1]:
        raise ArgumentError(f"there are {labels.numel()} labels for the decoder's {hidden.shape[0]} positions")
    wanted = (torch.is_grad_enabled() and x.requires_grad for x in (hidden, weight))
    return _head_loss(hidden, weight, labels, smoothing, *wanted)[0]


def _allocate(hidden: Tensor, weight: Tensor, labels: Tensor, smoothing: float, *wanted: bool) -> tuple[Tensor, ...]:
    return tuple(hidden.new_empty(shape, dtype=torch.float32) for shape in ((), (), *_shapes(hidden, weight, *wanted)))


def _shapes(hidden: Tensor, weight: Tensor, wants_hidden: bool, wants_weight: bool) -> tuple[Any, Any]:
    return hidden.shape if wants_hidden else (0,), weight.shape if wants_weight else (0,)


def _run(
    hidden: Tensor, weight: Tensor, labels: Tensor, smoothing: float, wants_hidden: bool, wants_weight: bool
) -> tuple[Tensor, ...]:
    """The loss, the number of labels that count, and the two gradients."""
    backend, vocabulary = backend_for(hidden.device), len(weight)
    count = counted_labels(labels, vocabulary, IGNORED, "a token id").float()
    shapes = _shapes(hidden, weight, wants_hidden, wants_weight)
    grad_hidden, grad_weight = (backend.result(shape, torch.float32) for shape in shapes)
    # On a GPU every row is taken, since finding those that count would make the host wait.
    rows: Any = (labels != IGNORED).nonzero()[:, 0] if labels.is_cpu else slice(None)
    x, targets, weight = hidden[rows], labels[rows, None], weight.to(hidden.dtype)
    grad_x, total = x.new_empty(x.shape, dtype=torch.float32), x.new_zeros((), dtype=torch.float32)

    slabs = max(ceil_div(len(x), max(_SLAB_BYTES // (vocabulary * x.itemsize), _LEAST_ROWS)), 1)
    buffer = backend.result((ceil_div(len(x), slabs), vocabulary), x.dtype)
    parts = zip(*(one.tensor_split(slabs) for one in (x, targets, grad_x)), strict=True)
    for index, (inputs, wanted, grad_inputs) in enumerate(parts):
        backend.multiply(inputs, weight.T, logits := buffer[: len(inputs)])
        if wants_hidden or wants_weight:
            total += _gradient_and_loss(logits, wanted, smoothing or None, smoothing / vocabulary)[1]
        else:
            total += _summed_loss(logits, wanted, smoothing or None)
        if wants_hidden:
            backend.multiply(logits, weight, grad_inputs)
        if wants_weight:
            backend.multiply(logits.T, inputs, grad_weight, accumulates=index > 0)
    if wants_hidden:
        grad_hidden.zero_()[rows] = grad_x
    return total / count, count, grad_hidden, grad_weight


@kernel
def _summed_loss(logit: Expr, label: Expr, smoothing: Expr | None) -> Expr:
    return sum(stored_as(where(label == IGNORED, 0, loss_of_label(logit, label, None, smoothing)), torch.float32))


@kernel(inplace="logit")
def _gradient_and_loss(logit: Expr, label: Expr, smoothing: Expr | None, uniform: Expr) -> tuple[Expr, Expr]:
    wanted = where(is_label(logit, label), 1 if smoothing is None else 1 - smoothing, 0) + uniform
    return where(label == IGNORED, 0, probabilities(logit) - wanted), _summed_loss(logit, label, smoothing)


@kernel
def _of_the_mean(gradient: Expr, grad_output: Expr, count: Expr, dtype: torch.dtype) -> Expr:
    return cast(gradient * (grad_output / maximum(count, 1)), dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.dtypes = [x.dtype if is_wanted else None for x, is_wanted in zip(inputs[:2], inputs[4:], strict=True)]


def _differentiate(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise ArgumentError("the fused head has no second derivative, so it cannot take create_graph=True")
    if grad_output is None:
        return (None,) * 6
    count, *gradients = ctx.saved_tensors
    pairs = zip(gradients, ctx.dtypes, strict=True)
    return *(dtype and _of_the_mean(x, grad_output, count, dtype) for x, dtype in pairs), *[None] * 4


def _flops(
    hidden: torch.Size, weight: torch.Size, labels: torch.Size, smoothing: float, *wanted: bool, **_: object
) -> int:
    return 2 * (1 + wanted.count(True)) * hidden[0] * weight[0] * weight[1]


_head_loss = custom_op(
    "head_loss",
    "(Tensor hidden, Tensor weight, Tensor labels, float smoothing, bool wants_hidden, bool wants_weight)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _run,
    fake=_allocate,
    setup_context=_save,
    backward=_differentiate,
    flops=_flops,
)

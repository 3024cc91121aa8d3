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
from pentode.formula.functions import cast, exp, log, maximum, sum, where
from pentode.kernels import kernel
from pentode.ops.checks import require_tensor
from pentode.ops.labels import IGNORED, checked_labels
from pentode.ops.operator import custom_op

_SLAB_BYTES = 2**26
_LEAST_ROWS = 256  # with fewer, adding to the weight's gradient would take longer than the matmuls


def head_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """cross_entropy(hidden @ weight.T, labels) in float32, without labels of -100. Matmuls are in `hidden`'s dtype."""
    require_tensor("labels", labels, [torch.int64])
    if labels.shape != hidden.shape[:1]:
        raise ArgumentError(f"there are {labels.numel()} labels for the decoder's {hidden.shape[0]} positions")
    wanted = (torch.is_grad_enabled() and x.requires_grad for x in (hidden, weight))
    return _head_loss(hidden, weight, labels, *wanted)[0]


def _allocate(hidden: Tensor, weight: Tensor, labels: Tensor, *wanted: bool) -> tuple[Tensor, ...]:
    return tuple(hidden.new_empty(shape, dtype=torch.float32) for shape in ((), (), *_shapes(hidden, weight, *wanted)))


def _shapes(hidden: Tensor, weight: Tensor, wants_hidden: bool, wants_weight: bool) -> tuple[Any, Any]:
    return hidden.shape if wants_hidden else (0,), weight.shape if wants_weight else (0,)


def _run(hidden: Tensor, weight: Tensor, labels: Tensor, wants_hidden: bool, wants_weight: bool) -> tuple[Tensor, ...]:
    """The loss, the number of labels that count, and the two gradients."""
    backend, counts = backend_for(hidden.device), labels != IGNORED
    labels = checked_labels(labels, vocabulary := len(weight), IGNORED, "a token id")
    shapes = _shapes(hidden, weight, wants_hidden, wants_weight)
    grad_hidden, grad_weight = (backend.result(shape, torch.float32) for shape in shapes)
    # On a GPU every row is taken, since finding those that count would make the host wait.
    rows: Any = counts.nonzero()[:, 0] if labels.is_cpu else slice(None)
    x, targets, weight = hidden[rows], labels[rows, None].int(), weight.to(hidden.dtype)
    grad_x, total = x.new_empty(x.shape, dtype=torch.float32), x.new_zeros((), dtype=torch.float32)

    slabs = max(ceil_div(len(x), max(_SLAB_BYTES // (vocabulary * x.itemsize), _LEAST_ROWS)), 1)
    buffer = backend.result((ceil_div(len(x), slabs), vocabulary), x.dtype)
    tokens = torch.arange(vocabulary, dtype=torch.int32, device=x.device)
    parts = zip(*(one.tensor_split(slabs) for one in (x, targets, grad_x)), strict=True)
    for index, (inputs, wanted, grad_inputs) in enumerate(parts):
        backend.multiply(inputs, weight.T, logits := buffer[: len(inputs)])
        peaks = logits.amax(1, keepdim=True)
        sums, chosen = (one[:, None] for one in _row_sums(logits, peaks, tokens, wanted))
        total += _losses(peaks, sums, chosen, wanted)
        if wants_hidden or wants_weight:
            _softmax_gradient(logits, peaks, sums, tokens, wanted)
        if wants_hidden:
            backend.multiply(logits, weight, grad_inputs)
        if wants_weight:
            backend.multiply(logits.T, inputs, grad_weight, accumulates=index > 0)
    if wants_hidden:
        grad_hidden.zero_()[rows] = grad_x
    count = counts.sum(dtype=torch.float32)
    return total / count, count, grad_hidden, grad_weight


@kernel
def _row_sums(logit: Expr, peak: Expr, token: Expr, target: Expr) -> tuple[Expr, Expr]:
    terms = exp(logit - peak), where(token == target, logit, 0)
    return sum(cast(terms[0], torch.float32), per=0), sum(cast(terms[1], torch.float32), per=0)


@kernel
def _losses(peak: Expr, total: Expr, chosen: Expr, target: Expr) -> Expr:
    return sum(where(target == IGNORED, 0, peak - chosen + log(total)))


@kernel(inplace="logit")
def _softmax_gradient(logit: Expr, peak: Expr, total: Expr, token: Expr, target: Expr) -> Expr:
    return where(target == IGNORED, 0, exp(logit - peak) * (1 / total) - (token == target))


@kernel
def _of_the_mean(gradient: Expr, grad_output: Expr, count: Expr, dtype: torch.dtype) -> Expr:
    return cast(gradient * (grad_output / maximum(count, 1)), dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.dtypes = [x.dtype if is_wanted else None for x, is_wanted in zip(inputs[:2], inputs[3:], strict=True)]


def _differentiate(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise ArgumentError("the fused head has no second derivative, so it cannot take create_graph=True")
    if grad_output is None:
        return (None,) * 5
    count, *gradients = ctx.saved_tensors
    pairs = zip(gradients, ctx.dtypes, strict=True)
    return *(dtype and _of_the_mean(x, grad_output, count, dtype) for x, dtype in pairs), None, None, None


def _flops(hidden: torch.Size, weight: torch.Size, labels: torch.Size, *wanted: bool, **_: object) -> int:
    return 2 * (1 + wanted.count(True)) * hidden[0] * weight[0] * weight[1]


_head_loss = custom_op(
    "head_loss",
    "(Tensor hidden, Tensor weight, Tensor labels, bool wants_hidden, bool wants_weight)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _run,
    fake=_allocate,
    setup_context=_save,
    backward=_differentiate,
    flops=_flops,
)

"""The output head and its cross-entropy, over a slab of the vocabulary at a time.

The backward pass makes each slab's logits again. That costs a fourth product, but a slab's rows of the weight's
gradient then come from one product, with no float32 copy to add into, and a loss scale is known before any rounding.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from pentode.core.errors import ArgumentError
from pentode.core.sizes import ceil_div, round_up
from pentode.formula import Expr
from pentode.formula.functions import cast, exp, sum, where
from pentode.kernels import kernel
from pentode.ops.checks import require_tensor
from pentode.ops.opaque import Opaque

IGNORED = -100
_LEAST_WIDTH = 1024  # in narrower slabs, adding up the input's gradient would take longer than the products


def head_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """cross_entropy(hidden @ weight.T, labels) in float32, for rows of `hidden`, leaving out labels of -100."""
    require_tensor("labels", labels, [torch.int64])
    if labels.shape != hidden.shape[:1]:
        raise ArgumentError(f"there are {labels.numel()} labels for the decoder's {hidden.shape[0]} positions")
    counts = labels != IGNORED
    losses: Tensor = _forward(hidden, weight, labels)[0]
    return torch.where(counts, losses, 0).sum() / counts.sum()


def _allocate(hidden: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape[0], dtype=torch.float32), hidden.new_empty(
        hidden.shape[0], dtype=torch.float32
    )


def _run(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the logarithm of its softmax's denominator."""
    _check_labels(labels, len(weight))
    losses, log_totals = (x.zero_() for x in _allocate(hidden))
    rows, parts = _rows_that_count(labels), []
    targets = labels[rows, None].int()
    for _, ids, logits in _slabs(hidden[rows], weight):
        peaks = logits.amax(1, keepdim=True)
        parts.append((peaks[:, 0], *_slab_sums(logits, peaks, ids, targets)))
    peaks, totals, chosen = (torch.stack(part) for part in zip(*parts, strict=True))
    log_totals[rows] = logs = (peaks + totals.log()).logsumexp(0)
    losses[rows] = logs - chosen.sum(0)
    return losses, log_totals


def _allocate_gradients(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), weight.new_empty(weight.shape if rest[-1] else 0)


def _run_backward(
    hidden: Tensor, weight: Tensor, labels: Tensor, log_totals: Tensor, pull: Tensor, wants_weight: bool
) -> tuple[Tensor, Tensor]:
    along_hidden, along_weight = _allocate_gradients(hidden, weight, wants_weight)
    rows = _rows_that_count(labels)
    x, by_row = hidden[rows], (log_totals[rows, None], labels[rows, None].int(), pull[rows, None])
    total, part = x.new_zeros(x.shape, dtype=torch.float32), x.new_empty(x.shape)
    for slab, ids, logits in _slabs(x, weight):
        along_logits = _softmax_gradient(logits, ids, *by_row)
        total += torch.mm(along_logits, weight[slab], out=part)
        if wants_weight:
            torch.mm(along_logits.T, x, out=along_weight[slab])
    along_hidden.zero_()[rows] = total.to(hidden.dtype)
    return along_hidden, along_weight


@kernel
def _slab_sums(logit: Expr, peak: Expr, token: Expr, target: Expr) -> tuple[Expr, Expr]:
    terms = exp(logit - peak), where(token == target, logit, 0)
    return sum(cast(terms[0], torch.float32), per=0), sum(cast(terms[1], torch.float32), per=0)


@kernel(inplace="logit")
def _softmax_gradient(logit: Expr, token: Expr, log_total: Expr, target: Expr, pull: Expr) -> Expr:
    return (exp(logit - log_total) - (token == target)) * pull


def _slabs(x: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Runs of the vocabulary, their token ids and their logits. Each overwrites the one before."""
    rows, vocabulary = len(x), len(weight)
    most = max(_slab_logits(x.device) // max(rows, 1), _LEAST_WIDTH)
    width = round_up(ceil_div(vocabulary, ceil_div(vocabulary, most)), 128)
    buffer, ids = x.new_empty(rows, width), torch.arange(vocabulary, dtype=torch.int32, device=x.device)
    for first in range(0, vocabulary, width):
        slab = slice(first, first + width)
        yield slab, ids[slab], torch.mm(x, weight[slab].T, out=buffer[:, : vocabulary - first])


def _slab_logits(device: torch.device) -> int:
    """As many as a CPU's last cache holds. On a GPU, each slab costs the host more than it costs the card."""
    return 2**21 if device.type == "cpu" else 2**25


def _rows_that_count(labels: Tensor) -> Any:
    """On a GPU all are taken, since finding the others would make the host wait."""
    return (labels != IGNORED).nonzero()[:, 0] if labels.is_cpu else slice(None)


def _check_labels(labels: Tensor, vocabulary: int) -> None:
    are_valid = ((labels >= 0) & (labels < vocabulary) | (labels == IGNORED)).all()
    message = f"a label must be a token id from 0 to {vocabulary - 1}, or {IGNORED} to be left out"
    if not labels.is_cpu:
        torch._assert_async(are_valid, message)
    elif not are_valid:
        raise ArgumentError(message)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, output[1])
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, pull: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    along_hidden, along_weight = _backward(*ctx.saved_tensors, pull, wants_weight := ctx.needs_input_grad[1])
    return along_hidden, along_weight if wants_weight else None, None


def _refuse_second_derivative(*_: object) -> NoReturn:
    raise ArgumentError("the fused head and cross-entropy have no second derivative")


_ARGUMENTS = "Tensor hidden, Tensor weight, Tensor labels"
_forward = Opaque("head_loss", f"({_ARGUMENTS}) -> (Tensor, Tensor)", _allocate, _run, _save, _differentiate)
_backward = Opaque(
    "head_loss_backward",
    f"({_ARGUMENTS}, Tensor log_totals, Tensor pull, bool wants_weight) -> (Tensor, Tensor)",
    _allocate_gradients,
    _run_backward,
    lambda ctx, inputs, output: None,
    _refuse_second_derivative,
)


@register_flop_formula(torch.ops.pentode.head_loss)
def _count_forward(hidden: torch.Size, weight: torch.Size, *_: object, **__: object) -> int:
    return 2 * hidden[0] * weight[0] * weight[1]


@register_flop_formula(torch.ops.pentode.head_loss_backward)
def _count_backward(hidden: torch.Size, weight: torch.Size, *rest: Any, **_: object) -> int:
    return 2 * (2 + bool(rest[-1])) * hidden[0] * weight[0] * weight[1]

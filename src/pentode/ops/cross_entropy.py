"""Cross-entropy from logits, with torch.nn.functional's arguments. No log-probabilities are written to memory."""

import torch
from torch import Tensor

from pentode import math
from pentode.core.errors import ArgumentError
from pentode.core.facts import FLOATS
from pentode.formula import Expr
from pentode.formula.functions import stored_as
from pentode.kernels import kernel
from pentode.ops.checks import plain, require_device, require_tensor, widened_by_autocast
from pentode.ops.labels import IGNORED, checked_smoothing, counted_labels
from pentode.ops.operator import composite_op
from pentode.ops.softmax import shifted

_REDUCTIONS = ("mean", "sum", "none")


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = IGNORED,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Of logits [classes] or [batch, classes, ...]. The target is labels, or probabilities like the logits."""
    require_tensor("cross_entropy: input", input, FLOATS)
    require_tensor("cross_entropy: target", target, [torch.int64, torch.uint8, *FLOATS])
    if not (input.dim() and input.shape[_class_axis(input)]):
        raise ArgumentError(f"cross_entropy: input is {list(input.shape)}, and needs an axis of one class or more")
    labels = list(input.shape)
    classes = labels.pop(_class_axis(input))
    require_tensor(
        "cross_entropy: target", target, [target.dtype], input.shape if target.is_floating_point() else labels
    )
    require_device("cross_entropy: target", target, input)
    if weight is not None:
        require_tensor("cross_entropy: weight", weight, FLOATS, [classes])
        require_device("cross_entropy: weight", weight, input)
    if reduction not in _REDUCTIONS:
        raise ArgumentError(f"cross_entropy: reduction must be one of {_REDUCTIONS}, not {reduction!r}")
    if not -(2**31) <= (ignored := plain("cross_entropy: ignore_index", ignore_index, int)) < 2**31:
        raise ArgumentError(f"cross_entropy: ignore_index must fit in 32 bits, and {ignored} does not")
    smoothing = checked_smoothing("cross_entropy", label_smoothing)
    return _cross_entropy_op(input, target, weight, ignored, reduction, smoothing)


def is_label(x: Expr, label: Expr) -> Expr:
    return math.cast(math.index(x, -1), torch.int32) == math.cast(label, torch.int32)  # which takes half the work


def loss_of_label(x: Expr, label: Expr, weight: Expr | None, smoothing: Expr | None) -> Expr:
    def chosen(values: Expr) -> Expr:
        return math.sum(math.where(is_label(x, label), values, 0), axis=-1)

    largest = math.detach(math.max(x, axis=-1))
    logsum = math.log(math.sum(math.exp(x - largest), axis=-1))
    # The label's logit is found beside the largest, and not after it, so that a long row is read once.
    loss = (1 if weight is None else chosen(weight)) * (logsum - (chosen(x) - largest))
    if smoothing is None:
        return loss
    gains = 1.0 if weight is None else weight
    uniform = math.mean(gains, axis=-1) * logsum - math.mean(gains * (x - largest), axis=-1)
    return (1 - smoothing) * loss + smoothing * uniform


@kernel
def _of_labels(
    x: Expr,
    label: Expr,
    weight: Expr | None,
    ignored: Expr,
    smoothing: Expr | None,
    count: Expr,
    reduction: str,
    dtype: torch.dtype,
) -> Expr:
    loss = math.where(label == ignored, 0, loss_of_label(x, label, weight, smoothing))
    loss = stored_as(loss / count if reduction == "mean" else loss, dtype)
    return loss if reduction == "none" else math.sum(loss)


@kernel
def _of_probabilities(
    x: Expr, target: Expr, weight: Expr | None, smoothing: Expr, uniform: Expr, reduction: str, dtype: torch.dtype
) -> Expr:
    x, shares = shifted(x), (1 - smoothing) * target + uniform
    shares = shares if weight is None else shares * weight
    loss = math.sum(shares, axis=-1) * math.log(math.sum(math.exp(x), axis=-1)) - math.sum(shares * x, axis=-1)
    loss = stored_as(loss, dtype)
    return loss if reduction == "none" else math.sum(loss) if reduction == "sum" else math.mean(loss)


def _class_axis(input: Tensor) -> int:
    return min(input.dim() - 1, 1)


def _run(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignored: int = IGNORED,
    reduction: str = "mean",
    smoothing: float = 0.0,
) -> Tensor:
    logits = input.movedim(1, -1) if input.dim() > 2 else input
    classes, dtype = logits.shape[-1], widened_by_autocast(input, ("cpu", "cuda"))
    if target.is_floating_point():
        target, dtype = target.movedim(_class_axis(input), -1), torch.promote_types(dtype, target.dtype)
        loss: Tensor = _of_probabilities(logits, target, weight, smoothing, smoothing / classes, reduction, dtype)
    else:
        target = target.long()
        count = counted_labels(target, classes, ignored, "a class")  # the kernel takes it, so a graph keeps the check
        if weight is not None and reduction == "mean":
            gains = weight[target.clamp(0, classes - 1)[..., None]].float()
            count = torch.where((target != ignored)[..., None] & (count > 0), gains, 0).sum()
        loss = _of_labels(logits, target.unsqueeze(-1), weight, ignored, smoothing or None, count, reduction, dtype)
        if reduction == "mean" and not target.numel():
            loss = loss * torch.nan
    return loss[..., 0].contiguous() if reduction == "none" else loss


_cross_entropy_op = composite_op(
    "cross_entropy",
    "(Tensor input, Tensor target, Tensor? weight=None, int ignore_index=-100, str reduction='mean',"
    " float label_smoothing=0.0) -> Tensor",
    _run,
)

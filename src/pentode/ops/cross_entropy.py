"""Cross-entropy from logits, with torch.nn.functional's arguments. No log-probabilities are written to memory."""

import torch
from torch import Tensor

from pentode import math
from pentode.core.errors import ArgumentError
from pentode.core.facts import FLOATS
from pentode.formula import Expr
from pentode.kernels import kernel
from pentode.ops.checks import plain, require_device, require_tensor, widened_by_autocast
from pentode.ops.labels import IGNORED, checked_labels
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
    """Of logits [classes] or [batch, classes, ...]. The target is int64 labels, or probabilities like the logits."""
    require_tensor("cross_entropy: input", input, FLOATS)
    require_tensor("cross_entropy: target", target, [torch.int64, *FLOATS])
    if not input.dim():
        raise ArgumentError("cross_entropy: input needs an axis of classes")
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
    if not 0 <= (smoothing := plain("cross_entropy: label_smoothing", label_smoothing, float, int)) <= 1:
        raise ArgumentError(f"cross_entropy: label_smoothing must be from 0 to 1, not {smoothing}")
    ignored = plain("cross_entropy: ignore_index", ignore_index, int)
    return _cross_entropy_op(input, target, weight, ignored, reduction, float(smoothing))


@kernel
def _of_labels(
    x: Expr, label: Expr, weight: Expr | None, ignored: Expr, smoothing: Expr | None, sums: bool
) -> tuple[Expr, Expr]:
    """The loss, and the weight by which a mean divides."""

    def chosen(values: Expr) -> Expr:
        return math.sum(math.where(math.index(x, -1) == label, values, 0), axis=-1)

    x, gain = shifted(x), 1 if weight is None else chosen(weight)
    logsum = math.log(math.sum(math.exp(x), axis=-1))
    loss = gain * (logsum - chosen(x))
    if smoothing is not None:
        gains = 1.0 if weight is None else weight
        uniform = math.mean(gains, axis=-1) * logsum - math.mean(gains * x, axis=-1)
        loss = (1 - smoothing) * loss + smoothing * uniform
    loss, gain = (math.cast(math.where(label == ignored, 0, value), torch.float32) for value in (loss, gain))
    return math.sum(loss) if sums else loss, math.sum(gain)


@kernel
def _of_probabilities(x: Expr, target: Expr, weight: Expr | None, smoothing: Expr, uniform: Expr, sums: bool) -> Expr:
    x, shares = shifted(x), (1 - smoothing) * target + uniform
    shares = shares if weight is None else shares * weight
    loss = math.sum(shares, axis=-1) * math.log(math.sum(math.exp(x), axis=-1)) - math.sum(shares * x, axis=-1)
    loss = math.cast(loss, torch.float32)
    return math.sum(loss) if sums else loss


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
    logits, sums = input.movedim(_class_axis(input), -1), reduction != "none"
    classes, dtype = logits.shape[-1], widened_by_autocast(input, ("cpu", "cuda"))
    if target.is_floating_point():
        target, dtype = target.movedim(_class_axis(input), -1), torch.promote_types(dtype, target.dtype)
        loss = _of_probabilities(logits, target, weight, smoothing, smoothing / max(classes, 1), sums)
        count = logits.numel() // max(classes, 1)
    else:
        target = checked_labels(target, classes, ignored, "a class")
        loss, count = _of_labels(logits, target[..., None], weight, ignored, smoothing or None, sums)
    result: Tensor = loss / count if reduction == "mean" else loss if sums else loss[..., 0]
    return result.to(dtype)


_cross_entropy_op = composite_op(
    "cross_entropy",
    "(Tensor input, Tensor target, Tensor? weight=None, int ignore_index=-100, str reduction='mean',"
    " float label_smoothing=0.0) -> Tensor",
    _run,
)

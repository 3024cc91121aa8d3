"""The check that every label is a class. It is an operator of its own, since it must see their values."""

from typing import Any

import torch
from torch import Tensor

from pentode import math
from pentode.core.errors import ArgumentError
from pentode.core.torch_private import assert_async
from pentode.formula import Expr
from pentode.kernels import kernel
from pentode.kernels.dispatch import library
from pentode.ops.checks import plain
from pentode.ops.operator import custom_op

IGNORED = -100


def checked_smoothing(title: str, smoothing: float) -> float:
    if not 0 <= (smoothing := plain(f"{title}: label_smoothing", smoothing, float, int)) <= 1:
        raise ArgumentError(f"{title}: label_smoothing must be from 0 to 1, not {smoothing}")
    return float(smoothing)


def _run(labels: Tensor, classes: int, ignored: int, what: str) -> Tensor:
    """How many are not ignored. As in PyTorch, a GPU finds a stray one later, so that the host need not wait."""
    results: tuple[Tensor, Tensor] = _counts(labels, classes, ignored)
    count, strays = results
    message = f"a label must be {what} from 0 to {classes - 1}, or {ignored} to be left out"
    if not labels.is_cpu:
        assert_async(strays.logical_not(), message)
    elif strays:
        raise ArgumentError(message)
    return count


@kernel
def _counts(label: Expr, classes: Expr, ignored: Expr) -> tuple[Expr, Expr]:
    return math.sum(label != ignored), math.sum(((label < 0) | (label >= classes)) & (label != ignored))


def _count_each(_: Any, axes: tuple[int, ...], labels: Tensor, classes: int, ignored: int, what: str) -> Any:
    counts = (labels != ignored).movedim(axes[0], 0)[..., None].flatten(1).sum(1)
    return counts.minimum(counted_labels(labels, classes, ignored, what)), 0  # so that a graph keeps the check


counted_labels = custom_op(
    "counted_labels",
    "(Tensor labels, SymInt classes, int ignored, str what) -> Tensor",
    _run,
    fake=lambda labels, *_: labels.new_empty(()),
)
torch.library.register_vmap("pentode::counted_labels", _count_each, lib=library)

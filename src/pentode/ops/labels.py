"""The check that every label is a class. It is an operator of its own, since it must see their values."""

import torch
from torch import Tensor

from pentode import math
from pentode.core.errors import ArgumentError
from pentode.core.torch_private import assert_async
from pentode.formula import Expr
from pentode.kernels import kernel
from pentode.kernels.dispatch import library
from pentode.ops.operator import custom_op

IGNORED = -100


def _run(labels: Tensor, classes: int, ignored: int, what: str) -> Tensor:
    """As in PyTorch, a GPU finds out later, so that the host need not wait. A graph keeps it for its copy of them."""
    results: tuple[Tensor, Tensor] = _with_strays(labels.contiguous(), classes, ignored)
    copy, strays = results
    message = f"a label must be {what} from 0 to {classes - 1}, or {ignored} to be left out"
    if not labels.is_cpu:
        assert_async(strays == 0, message)
    elif strays:
        raise ArgumentError(message)
    return copy


@kernel
def _with_strays(label: Expr, classes: Expr, ignored: Expr) -> tuple[Expr, Expr]:
    return label, math.sum(((label < 0) | (label >= classes)) & (label != ignored))


checked_labels = custom_op(
    "checked_labels",
    "(Tensor labels, SymInt classes, int ignored, str what) -> Tensor",
    _run,
    fake=lambda labels, *_: labels.new_empty(labels.shape),
)
torch.library.register_vmap(
    "pentode::checked_labels", lambda _, axes, *given: (checked_labels(*given), axes[0]), lib=library
)

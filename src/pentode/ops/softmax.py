"""Softmax and its logarithm, with torch.nn.functional's arguments."""

from functools import partial

import torch
from torch import Tensor

from pentode import math
from pentode.core.errors import ArgumentError
from pentode.core.facts import require_float
from pentode.formula import Expr
from pentode.kernels import Kernel, kernel
from pentode.ops.checks import plain, require_dense, widened_by_autocast
from pentode.ops.operator import composite_op


def softmax(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`. With `dtype`, the input is first cast to that."""
    return _softmax_op(input, _checked_dim("softmax", input, dim, dtype), dtype)


def log_softmax(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """x - logsumexp(x) along `dim`. With `dtype`, the input is first cast to that."""
    return _log_softmax_op(input, _checked_dim("log_softmax", input, dim, dtype), dtype)


def shifted(x: Expr) -> Expr:
    """So that a row's largest is 0, which changes neither a softmax nor its gradient."""
    return x - math.detach(math.max(x, axis=-1))


def probabilities(x: Expr) -> Expr:
    weights = math.exp(shifted(x))
    return weights * (1 / math.sum(weights, axis=-1))


@kernel
def _softmax(x: Expr, dtype: torch.dtype) -> Expr:
    return math.cast(probabilities(math.cast(x, dtype)), dtype)


@kernel
def _log_softmax(x: Expr, dtype: torch.dtype) -> Expr:
    x = shifted(math.cast(x, dtype))
    return math.cast(x - math.log(math.sum(math.exp(x), axis=-1)), dtype)


def _checked_dim(title: str, input: Tensor, dim: int, dtype: torch.dtype | None) -> int:
    require_dense(f"{title}: input", input)
    require_float(f"{title}: {'dtype' if dtype else 'input'}", dtype or input.dtype)
    axis: int = plain(f"{title}: dim", dim, int)
    if not -(rank := max(input.dim(), 1)) <= axis < rank:
        raise ArgumentError(f"{title}: there is no dim {dim} in {list(input.shape)}")
    return axis


def _along(formula: Kernel, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if not input.dim():
        return _along(formula, input[None], 0, dtype)[0]
    is_last = dim % input.dim() == input.dim() - 1
    result: Tensor = formula(input if is_last else input.transpose(dim, -1), dtype or widened_by_autocast(input))
    return (result if is_last else result.transpose(dim, -1)).contiguous()  # as PyTorch's is, which callers `view`


_SCHEMA = "(Tensor input, int dim, ScalarType? dtype=None) -> Tensor"
_softmax_op = composite_op("softmax", _SCHEMA, partial(_along, _softmax))
_log_softmax_op = composite_op("log_softmax", _SCHEMA, partial(_along, _log_softmax))

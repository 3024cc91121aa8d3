"""Softmax and its logarithm, with torch.nn.functional's arguments."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pentode import math
from pentode.core.errors import ArgumentError
from pentode.core.facts import require_float
from pentode.formula import Expr
from pentode.kernels import Kernel, kernel
from pentode.ops.checks import Data, plain, require_dense, widened_by_autocast
from pentode.ops.operator import composite_op


def softmax(input: Data, dim: int, *, dtype: torch.dtype | None = None) -> Data:
    """exp(x) / sum(exp(x)) along `dim`. With `dtype`, the input is first cast to that."""
    if isinstance(input, Expr):
        return _between_casts(probabilities, input, dim, dtype)
    return _softmax_op(input, _checked_dim("softmax", input, dim, dtype), dtype)


def log_softmax(input: Data, dim: int, *, dtype: torch.dtype | None = None) -> Data:
    """x - logsumexp(x) along `dim`. With `dtype`, the input is first cast to that."""
    if isinstance(input, Expr):
        return _between_casts(_log_probabilities, input, dim, dtype)
    return _log_softmax_op(input, _checked_dim("log_softmax", input, dim, dtype), dtype)


def shifted(x: Expr, axis: int = -1) -> Expr:
    """So that a row's largest is 0, which changes neither a softmax nor its gradient."""
    return x - math.detach(math.max(x, axis=axis))


def probabilities(x: Expr, axis: int = -1) -> Expr:
    weights = math.exp(shifted(x, axis))
    return weights * (1 / math.sum(weights, axis=axis))


def _log_probabilities(x: Expr, axis: int) -> Expr:
    x = shifted(x, axis)
    return x - math.log(math.sum(math.exp(x), axis=axis))


def _between_casts(formula: Callable[[Expr, int], Expr], x: Expr, axis: int, dtype: torch.dtype | None) -> Expr:
    return formula(x, axis) if dtype is None else math.cast(formula(math.cast(x, dtype), axis), dtype)


@kernel
def _softmax(x: Expr, dtype: torch.dtype) -> Expr:
    return softmax(x, -1, dtype=dtype)


@kernel
def _log_softmax(x: Expr, dtype: torch.dtype) -> Expr:
    return log_softmax(x, -1, dtype=dtype)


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

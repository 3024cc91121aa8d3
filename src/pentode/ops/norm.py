"""T5's layer norm: no mean is subtracted and no bias is added."""

import math
from typing import Any

import torch
from torch import Tensor

from pentode.backends.twin import layers
from pentode.backends.work import Normalization
from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.core.facts import Cost, Fact, require_float
from pentode.formula import Expr
from pentode.formula.functions import cast, mean, rsqrt, stored_as, sum
from pentode.ir.plan import Norm, Normalize
from pentode.kernels import kernel
from pentode.ops.checks import plain_float32
from pentode.ops.operator import Operator, register


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight along the last axis: in float32, then rounded to `out_dtype` or x's dtype."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        raise ArgumentTypeError("rms_norm takes two tensors and a number")
    eps = plain_float32("rms_norm: eps", eps)
    if out_dtype is not None:
        require_float("rms_norm: out_dtype", out_dtype)
    result: Tensor = _registered(x, weight, eps, out_dtype or x.dtype)
    return result


def _facts(x: Fact, weight: Fact, eps: float, out_dtype: torch.dtype) -> Fact:
    require_float("rms_norm: x", x.dtype)
    require_float("rms_norm: weight", weight.dtype)
    if not x.shape or weight.shape != x.shape[-1:]:
        raise ArgumentError(
            f"rms_norm: weight is {list(weight.shape)}, but must match the last axis of {list(x.shape)}"
        )
    if not eps >= 0:
        raise ArgumentError(f"rms_norm: eps must be at least 0, not {eps}")
    return Fact(out_dtype, x.shape)


def _cost(x: Fact, weight: Fact, eps: float, out_dtype: torch.dtype) -> Cost:
    return Cost(operations=4 * x.count, bytes=x.nbytes + weight.nbytes + x.count * out_dtype.itemsize)


def _twin(x: Tensor, weight: Tensor, eps: float, out_dtype: torch.dtype) -> Tensor:
    return layers.rms_norm(x, Norm(weight, eps)).to(out_dtype)


def _derivative(
    x: Tensor, weight: Tensor, eps: float, out_dtype: torch.dtype, gradient: Tensor
) -> tuple[Tensor | None, ...]:
    matrix = math.prod(x.shape[:-1]), x.shape[-1]
    along_x, along_weight = norm_gradients(x.reshape(matrix), weight, eps, gradient.reshape(matrix))
    return along_x.reshape(x.shape), along_weight, None, None


def norm_gradients(x: Tensor, weight: Tensor, eps: float, pull: Tensor, bypass: Tensor | None = None) -> Any:
    """Of x [rows, columns] and of the weight.

    `bypass` is the gradient of a residual connection round the norm, and joins x's. With it, the norm's result is
    returned too, in the dtype of `pull`, so that a sublayer need not have kept it.
    """
    squares, products = _row_means(x, weight, pull)
    means = squares.unsqueeze(1), products.unsqueeze(1)
    return _norm_backward(x, weight, eps, pull, bypass, *means, x.dtype, weight.dtype, pull.dtype)


@kernel
def _row_means(x: Expr, weight: Expr, pull: Expr) -> tuple[Expr, Expr]:
    return mean(cast(x * x, torch.float32), per=0), mean(cast(x * weight * pull, torch.float32), per=0)


@kernel
def _norm_backward(
    x: Expr,
    weight: Expr,
    eps: Expr,
    pull: Expr,
    bypass: Expr | None,
    squares: Expr,
    products: Expr,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    out_dtype: torch.dtype,
) -> tuple[Expr, ...]:
    factor = rsqrt(squares + eps)
    unit = x * factor
    along_x = (pull * weight - unit * (products * factor)) * factor
    along_weight = sum(stored_as(pull * unit, weight_dtype), per=weight)
    if bypass is None:
        return cast(along_x, x_dtype), along_weight
    return cast(along_x + bypass, x_dtype), along_weight, cast(unit * weight, out_dtype)


def _work(x: Tensor, weight: Tensor, eps: float, out_dtype: torch.dtype, out: Tensor) -> Normalization:
    rows = x.reshape(-1, x.shape[-1])
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return Normalization(rows, weight.contiguous(), out.view(rows.shape), float(eps))


_registered = register(
    Operator(
        name="rms_norm",
        schema="(Tensor x, Tensor weight, float eps, ScalarType out_dtype) -> Tensor",
        facts=_facts,
        cost=_cost,
        twin=_twin,
        derivative=_derivative,
        work=_work,
        step=Normalize,
    )
)

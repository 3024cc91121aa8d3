"""T5's layer norm: no mean is subtracted and no bias is added."""

import math
from typing import Any

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.backends.work import Normalization
from pentode.core.errors import ArgumentError, ArgumentTypeError, DeviceError
from pentode.core.facts import require_float
from pentode.formula import Expr
from pentode.formula.functions import cast, mean, rsqrt, stored_as, sum
from pentode.kernels import kernel
from pentode.kernels.replays import replayed
from pentode.ops.checks import plain_float32
from pentode.ops.operator import custom_op


@replayed
def rms_norm(x: Tensor, weight: Tensor, eps: float, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight along the last axis: in float32, then rounded to `out_dtype` or x's dtype."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        raise ArgumentTypeError("rms_norm takes two tensors and a number")
    eps = plain_float32("rms_norm: eps", eps)
    if out_dtype is not None:
        require_float("rms_norm: out_dtype", out_dtype)
    return _rms_norm(x, weight, eps, out_dtype or x.dtype)


def _allocate(x: Tensor, weight: Tensor, eps: float, out_dtype: torch.dtype) -> Tensor:
    if weight.device != x.device:
        devices = sorted(map(str, (x.device, weight.device)))
        raise DeviceError(f"rms_norm: the tensors must share a device, but are on {devices}")
    require_float("rms_norm: x", x.dtype)
    require_float("rms_norm: weight", weight.dtype)
    if not x.shape or weight.shape != x.shape[-1:]:
        raise ArgumentError(
            f"rms_norm: weight is {list(weight.shape)}, but must match the last axis of {list(x.shape)}"
        )
    if not eps >= 0:
        raise ArgumentError(f"rms_norm: eps must be at least 0, not {eps}")
    return x.new_empty(x.shape, dtype=out_dtype)


@replayed
def _run(x: Tensor, weight: Tensor, eps: float, out_dtype: torch.dtype) -> Tensor:
    out = _allocate(x, weight, eps, out_dtype)
    if out.numel():
        rows = x.reshape(-1, x.shape[-1])
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        backend_for(x.device).perform(Normalization(rows, weight.contiguous(), out.view(rows.shape), float(eps)))
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.eps, _ = inputs
    ctx.save_for_backward(x, weight)


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    return *_run_backward(x, weight, ctx.eps, grad_output), None, None


@replayed
def _run_backward(x: Tensor, weight: Tensor, eps: float, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    matrix = math.prod(x.shape[:-1]), x.shape[-1]
    grad_x, grad_weight = norm_gradients(x.reshape(matrix), weight, eps, grad_output.reshape(matrix))
    return grad_x.reshape(x.shape), grad_weight


def norm_gradients(x: Tensor, weight: Tensor, eps: float, grad_output: Tensor, bypass: Tensor | None = None) -> Any:
    """Of x [rows, columns] and of the weight.

    `bypass` is the gradient of a residual connection round the norm, and joins x's. With it, the norm's result is
    returned too, in the dtype of `grad_output`, so that a sublayer need not have kept it.
    """
    squares, products = _row_means(x, weight, grad_output)
    means = squares.unsqueeze(1), products.unsqueeze(1)
    return _norm_backward(x, weight, eps, grad_output, bypass, *means, x.dtype, weight.dtype, grad_output.dtype)


@kernel
def _row_means(x: Expr, weight: Expr, grad_output: Expr) -> tuple[Expr, Expr]:
    return mean(cast(x * x, torch.float32), per=0), mean(cast(x * weight * grad_output, torch.float32), per=0)


@kernel
def _norm_backward(
    x: Expr,
    weight: Expr,
    eps: Expr,
    grad_output: Expr,
    bypass: Expr | None,
    squares: Expr,
    products: Expr,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    out_dtype: torch.dtype,
) -> tuple[Expr, ...]:
    factor = rsqrt(squares + eps)
    unit = x * factor
    grad_x = (grad_output * weight - unit * (products * factor)) * factor
    grad_weight = sum(stored_as(grad_output * unit, weight_dtype), per=weight)
    if bypass is None:
        return cast(grad_x, x_dtype), grad_weight
    return cast(grad_x + bypass, x_dtype), grad_weight, cast(unit * weight, out_dtype)


_rms_norm = custom_op(
    "rms_norm",
    "(Tensor x, Tensor weight, float eps, ScalarType out_dtype) -> Tensor",
    _run,
    fake=_allocate,
    setup_context=_save,
    backward=_differentiate,
    flops=lambda x, *_, **__: 4 * math.prod(x),
)

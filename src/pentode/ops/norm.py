"""RMSNorm, and layer norm with torch.nn.functional's arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pentode import math
from pentode.core.errors import ArgumentError, DeviceError
from pentode.core.facts import FLOATS, require_float
from pentode.formula import Expr
from pentode.formula.expression import Operand
from pentode.kernels import kernel
from pentode.kernels.replays import replayed
from pentode.ops.checks import (
    Data,
    plain,
    plain_float32,
    require_device,
    require_tensor,
    require_type,
    widened_by_autocast,
)
from pentode.ops.operator import composite_op


@replayed
def rms_norm(x: Data, weight: Data, eps: float, *, out_dtype: torch.dtype | None = None) -> Data:
    """x / sqrt(mean(x^2) + eps) * weight along the last axis: in float32, then rounded to `out_dtype` or x's dtype."""
    if isinstance(x, Expr):
        return _scaled(x, weight, eps) if out_dtype is None else math.cast(_scaled(x, weight, eps), out_dtype)
    require_tensor("rms_norm: x", x, FLOATS)
    require_tensor("rms_norm: weight", weight, FLOATS)
    if weight.device != x.device:
        raise DeviceError(f"rms_norm: the tensors must share a device, but are on {x.device} and {weight.device}")
    if not x.shape or weight.shape != x.shape[-1:]:
        raise ArgumentError(
            f"rms_norm: weight is {list(weight.shape)}, but must match the last axis of {list(x.shape)}"
        )
    if not (eps := plain_float32("rms_norm: eps", eps)) >= 0:
        raise ArgumentError(f"rms_norm: eps must be at least 0, not {eps}")
    if out_dtype is not None:
        require_float("rms_norm: out_dtype", out_dtype)
    return _rms_norm_op(x, weight, eps, out_dtype or x.dtype)


def layer_norm(
    input: Data,
    normalized_shape: Sequence[int],
    weight: Data | None = None,
    bias: Data | None = None,
    eps: float = 1e-5,
) -> Data:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axes, which must be `normalized_shape`."""
    require_type("layer_norm: normalized_shape", normalized_shape, list, tuple)
    if isinstance(input, Expr):
        if len(normalized_shape) != 1:
            raise ArgumentError("layer_norm: a formula reduces along one axis: flatten the others into it first")
        return _standardized(input, weight, bias, eps)
    require_tensor("layer_norm: input", input, FLOATS)
    shape = [plain("layer_norm: each of normalized_shape", size, int) for size in normalized_shape]
    if not shape or list(input.shape[-len(shape) :]) != shape:
        raise ArgumentError(f"layer_norm: input is {list(input.shape)}, which does not end with {shape}")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            require_tensor(f"layer_norm: {name}", tensor, FLOATS, shape)
            require_device(f"layer_norm: {name}", tensor, input)
    return _layer_norm_op(input, shape, weight, bias, plain_float32("layer_norm: eps", eps))


def inverse_rms(x: Expr, eps: Operand) -> Expr:
    return math.rsqrt(math.mean(x * x, axis=-1) + eps)


def _scaled(x: Expr, weight: Expr, eps: Operand) -> Expr:
    return x * inverse_rms(x, eps) * weight


def _standardized(x: Expr, weight: Expr | None, bias: Expr | None, eps: Operand) -> Expr:
    x = x - math.mean(x, axis=-1)
    x = x * inverse_rms(x, eps)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@kernel
def normalized(x: Expr, weight: Expr, eps: Expr, dtype: torch.dtype) -> Expr:
    return math.cast(_scaled(x, weight, eps), dtype)


@kernel
def _layer_norm(x: Expr, weight: Expr | None, bias: Expr | None, eps: Expr, dtype: torch.dtype) -> Expr:
    return math.cast(_standardized(x, weight, bias, eps), dtype)


def _run_rms_norm(x: Tensor, weight: Tensor, eps: float, out_dtype: torch.dtype) -> Tensor:
    result: Tensor = normalized(x, weight, eps, out_dtype)
    return result.contiguous()


def _run_layer_norm(
    input: Tensor, shape: list[int], weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    rows = (x if x is None else x.flatten(-len(shape)) for x in (input, weight, bias))
    result: Tensor = _layer_norm(*rows, eps, widened_by_autocast(input)).contiguous()
    return result if len(shape) == 1 else result.unflatten(-1, shape)


_rms_norm_op = composite_op(
    "rms_norm", "(Tensor x, Tensor weight, float eps, ScalarType out_dtype) -> Tensor", _run_rms_norm
)
_layer_norm_op = composite_op(
    "layer_norm",
    "(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float eps=1e-05) -> Tensor",
    _run_layer_norm,
)

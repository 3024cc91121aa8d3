"""Layer norm, with torch.nn.functional's arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pentode import math
from pentode.core.errors import ArgumentError
from pentode.core.facts import FLOATS
from pentode.formula import Expr
from pentode.kernels import kernel
from pentode.ops.checks import plain, plain_float32, require_device, require_tensor, require_type, widened_by_autocast
from pentode.ops.operator import composite_op


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axes, which must be `normalized_shape`."""
    require_tensor("layer_norm: input", input, FLOATS)
    require_type("layer_norm: normalized_shape", normalized_shape, list, tuple)
    shape = [plain("layer_norm: each of normalized_shape", size, int) for size in normalized_shape]
    if not shape or list(input.shape[-len(shape) :]) != shape:
        raise ArgumentError(f"layer_norm: input is {list(input.shape)}, which does not end with {shape}")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            require_tensor(f"layer_norm: {name}", tensor, FLOATS, shape)
            require_device(f"layer_norm: {name}", tensor, input)
    return _layer_norm_op(input, shape, weight, bias, plain_float32("layer_norm: eps", eps))


@kernel
def _layer_norm(x: Expr, weight: Expr | None, bias: Expr | None, eps: Expr, dtype: torch.dtype) -> Expr:
    x = x - math.mean(x, axis=-1)
    x = x * math.rsqrt(math.mean(x * x, axis=-1) + eps)
    x = x if weight is None else x * weight
    return math.cast(x if bias is None else x + bias, dtype)


def _run(
    input: Tensor, shape: list[int], weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    rows = (x if x is None else x.flatten(-len(shape)) for x in (input, weight, bias))
    result: Tensor = _layer_norm(*rows, eps, widened_by_autocast(input))
    return result if len(shape) == 1 else result.unflatten(-1, shape)


_layer_norm_op = composite_op(
    "layer_norm",
    "(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float eps=1e-05) -> Tensor",
    _run,
)

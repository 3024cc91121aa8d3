"""The backward pass of a sublayer's RMSNorm, with the work around it."""

import torch

from pentode.formula import Expr
from pentode.formula.functions import cast, mean, stored_as, sum
from pentode.kernels import kernel
from pentode.ops.norm import inverse_rms


@kernel
def norm_gradients(
    x: Expr,
    weight: Expr,
    eps: Expr,
    grad_output: Expr,
    bypass: Expr,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    out_dtype: torch.dtype,
) -> tuple[Expr, Expr, Expr]:
    """Those of x and of the weight, and the norm's result, so that the sublayer need not have kept it.

    `bypass` is the gradient of the residual connection round the norm, and joins x's.
    """
    factor, weighted = inverse_rms(x, eps), grad_output * weight
    unit = x * factor
    grad_x = (weighted - unit * (mean(x * weighted, axis=-1) * factor)) * factor
    grad_weight = sum(stored_as(grad_output * unit, weight_dtype), per=weight)
    return cast(grad_x + bypass, x_dtype), grad_weight, cast(unit * weight, out_dtype)

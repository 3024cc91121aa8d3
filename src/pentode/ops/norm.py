"""T5's layer norm: no mean is subtracted and no bias is added."""

import torch
from torch import Tensor

from pentode.backends.plan import Norm, Normalize, Plan
from pentode.backends.twin import layers
from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.core.facts import Cost, Fact, require_float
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
    factor = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    unit, pull = x * factor, gradient.float() * weight
    along_x = (pull - unit * (pull * unit).mean(-1, keepdim=True)) * factor
    return along_x.to(x.dtype), (gradient * unit).sum_to_size(weight.shape).to(weight.dtype), None, None


def _plan(x: Tensor, weight: Tensor, eps: float, out_dtype: torch.dtype, out: Tensor) -> Plan:
    rows = x.reshape(-1, len(weight))
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return [Normalize(rows, Norm(weight.contiguous(), float(eps)), out.view(rows.shape))]


_registered = register(
    Operator(
        name="rms_norm",
        schema="(Tensor x, Tensor weight, float eps, ScalarType out_dtype) -> Tensor",
        facts=_facts,
        cost=_cost,
        twin=_twin,
        derivative=_derivative,
        plan=_plan,
        step=Normalize,
    )
)

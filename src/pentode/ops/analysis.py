"""What an operator would give and cost. Called on meta tensors, it makes all its checks and computes nothing."""

import inspect
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from pentode import ops
from pentode.core.errors import ArgumentError
from pentode.core.facts import Cost, Fact
from pentode.core.torch_private import tree_leaves, tree_map_only
from pentode.kernels import Kernel
from pentode.ops.checks import require_dense
from pentode.ops.packed import PackedTensor

Operator = Callable[..., Any] | str

_NAMES = [name for name in ops.__all__ if name not in ("ggml_gemm_facts", "ggml_gemm_cost")]


def facts(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """The dtype and shape of each result of an operator or a kernel. Tensors may be given as meta tensors or facts."""
    function, given = _bound(op, args, kwargs)
    with torch.no_grad():
        return tree_map_only(Tensor, Fact.of, function(*given.args, **given.kwargs))


def cost(op: Operator, /, *args: Any, **kwargs: Any) -> Cost:
    """The arithmetic operations of the same call, and the fewest bytes that it must read and write."""
    function, given = _bound(op, args, kwargs)
    if isinstance(function, Kernel):
        return function.lower(*given.args, **given.kwargs).cost
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        results = function(*given.args, **given.kwargs)
    given.apply_defaults()
    usual = Cost(counter.get_total_flops(), _bytes(results, given.arguments))
    return _CORRECTIONS[function](usual, **given.arguments) if function in _CORRECTIONS else usual


def _bound(op: Operator, args: Any, kwargs: Any) -> tuple[Callable[..., Any], inspect.BoundArguments]:
    function: Any = getattr(ops, op) if isinstance(op, str) and op in _NAMES else op
    if not isinstance(function, Kernel) and all(function is not getattr(ops, name) for name in _NAMES):
        raise ArgumentError(f"{op!r} is neither an operator of pentode.ops, nor its name, nor a kernel")

    def on_meta(x: Tensor | Fact) -> Tensor:
        if isinstance(x, Fact):
            return torch.empty(x.shape, dtype=x.dtype, device="meta")
        if isinstance(x, PackedTensor):
            return x.to("meta")
        if function is ops.relative_position_bias and not x.is_floating_point():
            return x  # a length
        require_dense("each tensor", x)
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    args, kwargs = tree_map_only((Tensor, Fact), on_meta, (args, kwargs))
    args, kwargs = tree_map_only(np.generic, lambda x: x.item(), (args, kwargs))
    return function, inspect.signature(function).bind(*args, **kwargs)


def _bytes(*values: Any) -> int:
    """Of each tensor's elements. Along an expanded axis there is only one."""
    tensors = [x.to_bytes() if isinstance(x, PackedTensor) else x for x in tree_leaves(values) if isinstance(x, Tensor)]
    sizes = ([n if step else min(n, 1) for n, step in zip(x.shape, x.stride(), strict=True)] for x in tensors)
    return sum(x.itemsize * prod(shape) for x, shape in zip(tensors, sizes, strict=True) if x.is_meta)


def _gemm(usual: Cost, m: int, n: int, k: int, batch_count: int, c: Tensor, **given: Any) -> Cost:
    copies_of_a, copies_of_b = (batch_count if given[stride] else 1 for stride in ("stride_a", "stride_b"))
    factors = k * (m * copies_of_a + n * copies_of_b) if usual.operations else 0
    return Cost(usual.operations, c.itemsize * (factors + m * n * batch_count * (2 if given["beta"] else 1)))


def _copy(usual: Cost, **given: Any) -> Cost:
    """Each element that is written is read from somewhere, and no other is."""
    return Cost(0, 2 * (usual.bytes - _bytes(given)))


# For operators that do not simply read each argument once and write each result, or whose kernels do spare work.
_CORRECTIONS: dict[Callable[..., Any], Callable[..., Cost]] = {
    ops.gemm_strided_batched: _gemm,
    ops.matrix_diag_part: _copy,
    ops.matrix_set_diag: _copy,
    ops.apply_adagrad_da: lambda usual, var, **_: Cost(usual.operations, usual.bytes - var.nbytes),
    ops.apply_adagrad: lambda usual, accum, update_slots, **_: (
        usual if update_slots else Cost(usual.operations, usual.bytes - accum.nbytes)
    ),
    ops.dequantize: lambda usual, input, **_: Cost(input.numel(), usual.bytes),
    ops.quantize_grouped: lambda usual, weight, **_: Cost(2 * weight.numel(), usual.bytes),
}

"""What an operator would give and cost. Called on meta tensors, it makes all its checks and computes nothing."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from pentode import ops
from pentode.core.errors import ArgumentError
from pentode.core.facts import Cost, Fact
from pentode.kernels import Kernel

Operator = Callable[..., Any] | str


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
    return Cost(counter.get_total_flops(), _bytes_moved(function, given.arguments, results))


def _bound(op: Operator, args: Any, kwargs: Any) -> tuple[Callable[..., Any], inspect.BoundArguments]:
    function: Any = getattr(ops, op) if isinstance(op, str) and op in ops.__all__ else op
    if not isinstance(function, Kernel) and all(function is not getattr(ops, name) for name in ops.__all__):
        raise ArgumentError(f"{op!r} is neither an operator of pentode.ops, nor its name, nor a kernel")

    def on_meta(x: Tensor | Fact) -> Tensor:
        if function is ops.relative_position_bias and isinstance(x, Tensor) and not x.is_floating_point():
            return x  # a length
        return torch.empty(x.shape, dtype=x.dtype, device="meta")

    args, kwargs = tree_map_only((Tensor, Fact), on_meta, (args, kwargs))
    return function, inspect.signature(function).bind(*args, **kwargs)


def _bytes_moved(function: Callable[..., Any], given: dict[str, Any], results: Any) -> int:
    if function is ops.gemm_strided_batched:
        m, n, k, batch = (given[name] for name in ("m", "n", "k", "batch_count"))
        copies_of_a, copies_of_b = (batch if given[stride] else 1 for stride in ("stride_a", "stride_b"))
        factors = k * (m * copies_of_a + n * copies_of_b) if given["alpha"] and m * n * batch else 0
        return int(results.itemsize * (factors + m * n * batch * (2 if given["beta"] else 1)))
    if function in (ops.matrix_diag_part, ops.matrix_set_diag):
        return 2 * _bytes(results)  # each element that is written is read from somewhere, and no other is
    unread = ["var"] if function is ops.apply_adagrad_da else []
    return _bytes([results, *(x for name, x in given.items() if name not in unread)])


def _bytes(values: Any) -> int:
    return sum(x.nbytes for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_meta)

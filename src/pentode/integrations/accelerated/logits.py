"""Logits that take no memory until something reads them. A trainer that wants only the loss never does."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.core.errors import ModelError
from pentode.core.torch_private import (
    aten_to_copy,
    disabled_torch_function,
    make_wrapper_subclass,
    no_autocast,
    no_dispatch,
    tree_map_only,
    version_of,
)


def deferred_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """hidden @ weight.T, in the dtype of `hidden`, with its gradient."""
    logits: Tensor = _Defer.apply(hidden, weight)
    return logits


class DeferredLogits(Tensor):
    """Below autograd, every operator is given the values in its place."""

    _compute: Callable[[], Tensor]

    @staticmethod
    def __new__(cls, compute: Callable[[], Tensor], shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
        made = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        made._compute = compute
        return made

    @cached_property
    def _computed(self) -> Tensor:
        with no_autocast(), torch.inference_mode(self.is_inference()):
            values = self._compute()
        del self._compute  # and with it the head's weight
        return values

    __torch_function__ = disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten_to_copy and kwargs.keys() == {"dtype"} and hasattr(args[0], "_compute"):
            # Under mixed precision, a trainer widens every output.
            compute, dtype = args[0]._compute, kwargs["dtype"]
            return cls(lambda: compute().to(dtype), args[0].shape, dtype, args[0].device)
        plain_args, plain_kwargs = tree_map_only(cls, lambda x: x._computed, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if torch.Tag.inplace_view in func.tags:  # such as squeeze_, which must change its own shape too
            with no_dispatch():
                func(*args, **kwargs)
        return args[0] if args and result is plain_args[0] else result


def _hand_over(name: str) -> None:
    setattr(DeferredLogits, name, lambda self, *args, **kwargs: getattr(self._computed, name)(*args, **kwargs))


# These read a tensor's memory without an operator.
for _name in (
    "data_ptr",
    "untyped_storage",
    "numpy",
    "tolist",
    "__dlpack__",
    "__repr__",
    "__reduce_ex__",
    "__deepcopy__",
):
    _hand_over(_name)


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        rows, matrix = hidden.detach(), weight.detach()
        if weight.requires_grad:  # they may be read after an optimizer's step
            matrix = backend_for(weight.device).result(weight.shape, hidden.dtype).copy_(matrix)
        version = None if matrix.is_inference() else version_of(matrix)

        def compute() -> Tensor:
            if not matrix.data_ptr() or (version is not None and version_of(matrix) != version):
                raise ModelError("the frozen head has changed since the call: read its logits before that")
            return rows @ matrix.to(rows.dtype).T

        logits: Tensor = DeferredLogits(compute, (*hidden.shape[:-1], len(weight)), hidden.dtype, hidden.device)
        return logits

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        grad_weight = grad_output.flatten(0, -2).T @ hidden.flatten(0, -2) if ctx.needs_input_grad[1] else None
        return grad_output @ weight.to(grad_output.dtype), grad_weight

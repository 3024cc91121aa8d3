"""Logits that take no memory until something reads them. A trainer that wants only the loss never does."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pentode.backends.select import backend_for


def deferred_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """hidden @ weight.T, in the dtype of `hidden`, with its gradient."""
    logits: Tensor = _Defer.apply(hidden, weight)  # type: ignore[no-untyped-call]
    return logits


class DeferredLogits(Tensor):
    """Below autograd, every operator is given the values in its place."""

    _compute: Callable[[], Tensor]

    @staticmethod
    def __new__(cls, compute: Callable[[], Tensor], shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
        made = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        made._compute = compute
        return made

    @cached_property
    def _computed(self) -> Tensor:
        with torch._C._DisableAutocast(), torch.inference_mode(self.is_inference()):
            values = self._compute()
        del self._compute  # and with it the head's weight
        return values

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.aten._to_copy.default and kwargs.keys() == {"dtype"}:
            # Under mixed precision, a trainer widens every output.
            (x,), dtype = args, kwargs["dtype"]
            return cls(lambda: x._computed.to(dtype, copy=True), x.shape, dtype, x.device)
        plain_args, plain_kwargs = tree_map_only(cls, lambda x: x._computed, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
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
        # A copy, since they may be read after an optimizer's step. It goes when they do.
        matrix = backend_for(weight.device).result(weight.shape, hidden.dtype).copy_(weight)
        rows, shape = hidden.detach(), (*hidden.shape[:-1], len(weight))
        logits: Tensor = DeferredLogits(lambda: rows @ matrix.T, shape, hidden.dtype, hidden.device)
        return logits

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        along_weight = pull.flatten(0, -2).T @ hidden.flatten(0, -2) if ctx.needs_input_grad[1] else None
        return pull @ weight.to(pull.dtype), along_weight

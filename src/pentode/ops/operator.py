"""How an operator becomes `torch.ops.pentode.<name>`. There are two kinds, as PyTorch's dispatcher has two.

A composite operator calls others, which autograd and torch.compile then see. A custom operator has kernels of its own,
so it must tell them its shapes and its derivative. Plain eager calls of either skip the dispatcher, which would cost
more than a small one's work.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from pentode.core.errors import ArgumentError
from pentode.core.torch_private import bare_apply, below_autograd, has_tangent, is_intercepting
from pentode.kernels.call import is_plain, require_memory
from pentode.kernels.dispatch import library

T = TypeVar("T")

COMPOSITES: dict[str, Any] = {}


def composite_op(name: str, schema: str, run: Callable[..., T]) -> Callable[..., T]:
    COMPOSITES[name] = registered = _define(name, schema, run, "CompositeImplicitAutograd")

    def call(*arguments: Any) -> T:
        result: T = registered(*arguments) if is_dynamo_compiling() else run(*arguments)
        return result

    return call


def custom_op(
    name: str,
    schema: str,
    run: Callable[..., T],
    *,
    fake: Callable[..., T],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    flops: Callable[..., int] | None = None,
) -> Callable[..., T]:
    """The keywords are as in `torch.library`. `flops` is given shapes in place of tensors, and `out_shape`."""
    registered = _define(name, schema, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pentode::{name}", fake, lib=library)
    if flops:
        register_flop_formula(registered.overloadpacket)(flops)

    def redispatch(*arguments: Any) -> Any:
        with below_autograd():
            return registered(*arguments)

    run_recorded, redispatch_recorded = run, redispatch
    if setup_context and backward:
        run_recorded = bare_apply(_function(name, run, setup_context, backward))
        redispatch_recorded = _function(name, redispatch, setup_context, backward).apply

    def autograd_kernel(*arguments: Any) -> Any:
        """In place of torch.library.register_autograd's, which drops tangents."""
        if has_tangent(tensors := [x for x in arguments if isinstance(x, Tensor)]):
            raise ArgumentError(f"{name} has no forward-mode derivative, but an argument has a tangent")
        wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        return (redispatch_recorded if wants_gradient else redispatch)(*arguments)

    def call(*arguments: Any) -> Any:
        if is_dynamo_compiling() or is_intercepting():
            return registered(*arguments)
        needs_gradient = False
        for x in arguments:
            if issubclass(type(x), Tensor):  # isinstance is slow to say no
                if not is_plain(x):
                    return registered(*arguments)
                if not x.data_ptr():
                    require_memory(name, [x])
                needs_gradient |= x.requires_grad
        return (run_recorded if needs_gradient and torch.is_grad_enabled() else run)(*arguments)

    library.impl(name, autograd_kernel, "Autograd")
    return call


def _define(name: str, schema: str, run: Callable[..., Any], dispatch_key: str) -> Any:
    library.define(name + schema)
    library.impl(name, run, dispatch_key)
    return getattr(torch.ops.pentode, name).default


def _function(name: str, run: Callable[..., Any], setup: Callable[..., None], backward: Callable[..., Any]) -> Any:
    def forward(ctx: Any, *arguments: Any) -> Any:
        setup(ctx, arguments, results := run(*arguments))
        return results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods)

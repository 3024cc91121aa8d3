"""Operators with kernels of their own, which torch.compile treats as a whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pentode.core.errors import ArgumentError
from pentode.core.torch_private import below_autograd, has_tangent
from pentode.kernels.call import is_watched, require_memory
from pentode.kernels.dispatch import library


class Opaque:
    """`torch.ops.pentode.<name>`, and a way around the dispatcher for plain eager calls, where it would cost the most.

    `allocate` makes the results and `run` returns them filled. `save` and `backward` are an autograd.Function's.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        allocate: Callable[..., Any],
        run: Callable[..., Any],
        save: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        library.define(name + schema)
        library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"pentode::{name}", allocate, lib=library)
        library.impl(name, self._at_autograd, "Autograd")
        self.registered, self._run = getattr(torch.ops.pentode, name).default, run
        self._name = name
        self._recorded = _recording(name, run, save, backward)
        self._recorded_below = _recording(name, self._below_autograd, save, backward)

    def __call__(self, *arguments: Any) -> Any:
        if is_dynamo_compiling() or is_watched(tensors := [x for x in arguments if isinstance(x, Tensor)]):
            return self.registered(*arguments)
        require_memory(self._name, tensors)
        wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        return (self._recorded if wants_gradient else self._run)(*arguments)

    def _at_autograd(self, *arguments: Any) -> Any:
        """In place of torch.library.register_autograd's kernel, which drops tangents."""
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if has_tangent(tensors):
            raise ArgumentError(f"{self._name} has no forward-mode derivative, but an argument has a tangent")
        wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        return (self._recorded_below if wants_gradient else self._below_autograd)(*arguments)

    def _below_autograd(self, *arguments: Any) -> Any:
        with below_autograd():
            return self.registered(*arguments)


def _recording(
    name: str, run: Callable[..., Any], save: Callable[..., None] | None, backward: Callable[..., Any] | None
) -> Callable[..., Any]:
    if not (save and backward):
        return run

    def forward(ctx: Any, *arguments: Any) -> Any:
        save(ctx, arguments, results := run(*arguments))
        return results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    apply: Callable[..., Any] = function.apply
    return apply

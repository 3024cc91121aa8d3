"""Give single modules other methods.

A module gets a subclass that passes for its class, by name and by signature. Unlike a method bound to the instance,
that survives deepcopy, pickle and DataParallel's replicas.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from pentode.core.torch_private import DDP_IGNORES
from pentode.integrations.accelerated import fused, head, layers, packing, stack
from pentode.integrations.accelerated.notices import say_once

# By a class's name after its family's. Each takes the module, the stock method, and that method's arguments by name.
_FORWARDS: dict[str, Callable[..., Any]] = {
    "ForConditionalGeneration": head.forward,
    "Stack": stack.forward,
    "LayerSelfAttention": fused.attention,
    "LayerCrossAttention": fused.attention,
    "LayerFF": fused.feed_forward,
    "Attention": layers.attention,
    "DenseActDense": layers.dense,
    "DenseGatedActDense": layers.dense,
    "LayerNorm": layers.norm,
}
# These must be as transformers wrote them, since between them they pass no dense mask and no dense bias.
ESSENTIAL = "Stack", "Block", "LayerSelfAttention", "LayerCrossAttention", "Attention"
_REPLACED = "forward", "compute_bias", "_relative_position_bucket"
_SOURCES = re.compile(r"transformers\.models\.(u?m)?t5\.modeling_")


def kind_of(cls: type) -> str | None:
    """Such as "Attention", for a class of T5, mT5 or UMT5 or one derived from it."""
    stock = _stock_class(cls)
    return None if stock is None else str(stock.__name__).partition("T5")[2]


def is_as_written(module: Module) -> bool:
    """Whether each method that ours would stand in for is transformers', or ours already."""
    stock, own = _stock_class(type(module)), vars(module)
    for name in (name for name in _REPLACED if hasattr(stock, name)):
        # A device_map's hook calls the method that it found, and does not count.
        method = own.get("_old_forward", module.forward) if name == "forward" else getattr(module, name)
        function = getattr(method, "__func__", method)
        if name in own and function is not getattr(type(module), name):
            return False
        if inspect.unwrap(function) is not inspect.unwrap(getattr(stock, name)):
            return False
    return True


def patch(module: Module) -> None:
    base: Any = type(module)
    if hasattr(base, "_is_accelerated"):
        return
    replaces_forward = kind_of(base) in _FORWARDS
    if replaces_forward and not (replaces_forward := is_as_written(module)):
        say_once(module, f"{type(module).__name__} has a forward method of its own")
    if replaces_forward or hasattr(module, "save_pretrained"):
        module.__class__ = _subclass(base, replaces_forward)
    bound = "_old_forward" if "_old_forward" in vars(module) else "forward"
    if replaces_forward and bound in vars(module):
        vars(module)[bound] = type(module).forward.__get__(module)


def blank(base: type, replaces_forward: bool) -> Any:
    """Pickles name this function, so it must stay where it is."""
    return object.__new__(_subclass(base, replaces_forward))


def _stock_class(cls: type) -> Any:
    found = (base for base in cls.__mro__ if _SOURCES.match(base.__module__) and "_is_accelerated" not in vars(base))
    return next(found, None)


@functools.cache
def _subclass(base: Any, replaces_forward: bool) -> Any:
    members = {
        "_is_accelerated": True,
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "__reduce_ex__": lambda self, protocol: (blank, (base, replaces_forward), self.__getstate__()),
    }
    if replaces_forward:
        members["forward"] = _override(base.forward, _FORWARDS[str(kind_of(base))])
    if hasattr(base, "save_pretrained"):
        members["save_pretrained"] = _override(base.save_pretrained, packing.save_pretrained)
        members[DDP_IGNORES] = property(packing.ignored_by_ddp, packing.ignore_in_ddp)
    return type(base.__name__, (base,), members)


def _override(stock: Any, function: Callable[..., Any]) -> Any:
    _, *names = (p.name for p in inspect.signature(stock).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD)

    @functools.wraps(stock)
    def method(self: Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(names):
            return stock(self, *args, **kwargs)  # which says what is wrong
        return function(self, stock, **dict(zip(names, args, strict=False)), **kwargs)

    vars(method)["is_pentodes"] = True
    return method

"""What calling a module would do, for code that is to do it without the call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Dropout, Linear, Module
from torch.nn.modules.module import _has_any_global_hook

Forward = Callable[..., Any]  # a method in transformers

# By the name of the class that computes it.
_ACTIVATIONS = {
    "ReLU": "relu",
    "GELUActivation": "gelu",
    "NewGELUActivation": "gelu_new",
    "FastGELUActivation": "gelu_fast",
    "GELUTanh": "gelu_pytorch_tanh",
    "SiLU": "silu",
    "SiLUActivation": "silu",
}


def is_bare(module: Module) -> bool:
    """Whether nothing would notice that it was not called."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not (hooks or "forward" in module.__dict__ or _has_any_global_hook())


def is_patched(module: Module) -> bool:
    return hasattr(type(module).forward, "is_pentodes")


def weights_of(layers: Sequence[Any]) -> list[Tensor] | None:
    """If each layer would only multiply by one. A layer of `pentode.qat` multiplies by its weight's rounding."""
    for layer in layers:
        is_linear = type(layer).forward is Linear.forward or hasattr(type(layer), "rounded_weight")
        if not (is_linear and is_bare(layer) and layer._parameters.get("bias", True) is None):
            return None
    return [layer.weight if type(layer).forward is Linear.forward else layer.rounded_weight() for layer in layers]


def product_dtype(weight: Tensor) -> torch.dtype:
    """That of a linear layer's result."""
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else weight.dtype


def activation_of(act: Any) -> str | None:
    return _ACTIVATIONS.get(type(act).__name__) if isinstance(act, Module) and is_bare(act) else None


def rate_of(dropout: Module) -> float | None:
    if type(dropout) is not Dropout or not is_bare(dropout):
        return None
    return float(dropout.p) if dropout.training else 0.0

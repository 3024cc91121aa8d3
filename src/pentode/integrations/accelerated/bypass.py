"""What calling a module would do, for code that is to do it without the call.

This is much of the host's work in a step, so it avoids `Module.__getattr__`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Dropout, Identity, Linear, Module

from pentode.core.torch_private import has_hooks, own_parameters, submodules
from pentode.integrations.accelerated.packing import PackedLinear
from pentode.nn.linear import QuantizedLinear
from pentode.ops.packed import PackedTensor
from pentode.ops.sublayers import forms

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


class FoundLinear(NamedTuple):
    form: forms.Linear
    tensors: list[Tensor]
    dtype: torch.dtype


def is_bare(module: Module) -> bool:
    """Whether nothing would notice that it was not called."""
    return not (has_hooks(module) or "forward" in module.__dict__)


def is_patched(module: Module) -> bool:
    return hasattr(type(module).forward, "is_pentodes")


def weight_of(layer: Any) -> Tensor | None:
    """If the layer would only multiply by it. A layer of `pentode.qat` multiplies by its weight's rounding."""
    if not (is_bare(layer) and (parameters := own_parameters(layer)).get("bias", True) is None):
        return None
    if type(layer).forward in (Linear.forward, PackedLinear.forward, QuantizedLinear.forward):
        weight: Tensor | None = parameters.get("weight")
        return layer.weight if weight is None else weight  # it may be parametrised, or be a replica's
    return layer.rounded_weight() if hasattr(type(layer), "rounded_weight") else None


def linear_of(layer: Any) -> FoundLinear | None:
    """For a layer that only multiplies, or one of PEFT's with a plain LoRA over such a layer."""
    if type(layer).__module__ == "peft.tuners.lora.layer":
        return _adapted(layer)
    if (weight := weight_of(layer)) is None:
        return None
    if not isinstance(weight, PackedTensor):
        return FoundLinear(forms.Linear(weight.shape), [weight], weight.dtype)
    if weight.requires_grad or not layer.training:  # a pass expands it, which pays for a batch and not for a few rows
        return None
    return FoundLinear(forms.Linear(weight._sizes, weight.format), [weight._laid_out], weight.dtype)


def matmul_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """That of a linear layer's result, given that of its weight."""
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else dtype


def activation_of(act: Any) -> str | None:
    return _ACTIVATIONS.get(type(act).__name__) if isinstance(act, Module) and is_bare(act) else None


def rate_of(dropout: Module) -> float | None:
    if type(dropout) not in (Dropout, Identity) or not is_bare(dropout):
        return None
    return float(dropout.p) if dropout.training and isinstance(dropout, Dropout) else 0.0


def _adapted(layer: Any) -> FoundLinear | None:
    if type(layer).__name__ != "Linear" or not is_bare(layer) or layer.disable_adapters or layer.merged:
        return None
    parts = submodules(layer)
    downs, ups, dropouts = (submodules(parts[name]) for name in ("lora_A", "lora_B", "lora_dropout"))
    names, base = [name for name in layer.active_adapters if name in downs], linear_of(parts["base_layer"])
    if base is None or base.form.adapter or len(names) != 1 or names[0] in layer.lora_variant:
        return None
    down, up, rate = weight_of(downs[names[0]]), weight_of(ups[names[0]]), rate_of(dropouts[names[0]])
    if down is None or up is None or rate is None:
        return None
    form = forms.Linear(base.form.shape, base.form.format, forms.Adapter(float(layer.scaling[names[0]]), rate))
    return FoundLinear(form, [*base.tensors, down, up], base.dtype)

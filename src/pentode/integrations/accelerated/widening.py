"""Under float16, a sublayer's last linear layer computes in float32, as in the runtime.

Flan-T5's feed-forward layers return values of 200,000, and float16 ends at 65,504. Their float32 result also makes the
residual stream float32, and the norm brings it back into range for the other layers.
"""

from contextlib import nullcontext
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from pentode.core.facts import FLOATS
from pentode.integrations.accelerated.bypass import weight_of
from pentode.ops.packed import PackedTensor


def call_in_float32(layer: Any, x: Tensor) -> Any:
    """With its hooks and its adapters. Its parameters keep their dtype."""
    x = x.float()
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        if not any(map(_is_half, layer.parameters())):
            return layer(x)
        # torch.compile cannot enter a mode inside a checkpoint, so a plain layer does without.
        if _is_half(weight := weight_of(layer)):
            return linear(x, weight.float())
        with _WidenedMatmuls(x):
            return layer(x)


class WidenedAttention:
    """An attention layer, as transformers' own `forward` is to see it."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def o(self, context: Tensor) -> Any:
        return call_in_float32(self._layer.o, context)


class _WidenedMatmuls(TorchFunctionMode):
    """Autocast to float32, which PyTorch has only for GPUs."""

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear:
            args = [x.float() if _is_half(x) else x for x in args]
        result = func(*args, **(kwargs or {}))
        # PEFT casts the input to its adapter's dtype.
        return self._x if func is Tensor.to and args[0] is self._x and _is_half(result) else result


def _is_half(x: object) -> TypeGuard[Tensor]:
    """A packed weight follows its input's dtype."""
    return isinstance(x, Tensor) and not isinstance(x, PackedTensor) and x.dtype in FLOATS and x.dtype != torch.float32

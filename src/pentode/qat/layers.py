"""Layers that keep a float weight, and compute with its rounding. A stock layer becomes one by a change of class."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pentode.core.facts import FLOATS
from pentode.ops.ggml import ggml_dequantize, ggml_quantize


class _Round(torch.autograd.Function):
    """The values of the blocks that the file's own encoder makes. The gradient passes straight through."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, format: str) -> Tensor:
        blocks = ggml_quantize(weight if weight.dtype in FLOATS else weight.float(), format)
        values = ggml_dequantize(blocks, format)
        # Compiled by PyTorch 2.11, a function that ends with a cast that does nothing gets a gradient of zero.
        return values if values.dtype == weight.dtype else values.to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Rounded(torch.nn.Module):
    format: str  # a name, so that the layer can be copied and pickled
    weight: Tensor

    def rounded_weight(self) -> Tensor:
        """What the layer computes with, in its weight's dtype. It is differentiable."""
        return self._rounded(self.weight)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"

    def _rounded(self, rows: Tensor) -> Tensor:
        values: Tensor = _Round.apply(rows, self.format)
        return values


class RoundedLinear(Rounded, torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.rounded_weight(), self.bias)


class RoundedEmbedding(Rounded, torch.nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return self._rounded(super().forward(input))  # no block spans two rows, so the rest need no rounding

"""All of a sublayer but its tensors. With their shapes, a form decides every launch."""

from typing import NamedTuple

import torch

from pentode.ops.attention import Settings


class Adapter(NamedTuple):
    """LoRA: scale * dropout(x) @ down.T @ up.T joins a layer's result."""

    scale: float
    dropout: float


class Linear(NamedTuple):
    """Its tensors are its weight, then `down` and `up` if it has an adapter."""

    shape: tuple[int, ...]
    format: str | None = None  # with one, the weight is a PackedTensor's bytes
    adapter: Adapter | None = None


class Residual(NamedTuple):
    """x + dropout(f(norm(x))), and f's linear layers. The last of those may compute in another dtype."""

    epsilon: float
    dropout: float
    linears: tuple[Linear, ...]
    dtype: torch.dtype
    last_dtype: torch.dtype

    @property
    def dropouts(self) -> int:
        return bool(self.dropout) + sum(1 for linear in self.linears if linear.adapter and linear.adapter.dropout)


class Attention(NamedTuple):
    residual: Residual  # with q, k, v and o
    settings: Settings
    heads: int


class FeedForward(NamedTuple):
    residual: Residual  # with the activation's layer, that of the values which it gates if it does, and the last
    activation: str
    dropout: float

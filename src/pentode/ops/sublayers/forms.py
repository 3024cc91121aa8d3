"""All of a sublayer but its tensors. With their shapes, a form decides every launch."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from pentode.core.facts import dtype_name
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

    @property
    def tensors(self) -> int:
        return 3 if self.adapter else 1


class Residual(NamedTuple):
    """x + dropout(f(norm(x))), and f's linear layers. The last of those may compute in another dtype."""

    epsilon: float
    dropout: float
    linears: tuple[Linear, ...]
    dtype: torch.dtype
    last_dtype: torch.dtype

    @property
    def dtypes(self) -> list[torch.dtype]:
        """That each layer computes in."""
        return [*[self.dtype] * (len(self.linears) - 1), self.last_dtype]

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


Form = Attention | FeedForward


def text_of(form: tuple[Any, ...]) -> str:
    return json.dumps(form, default=dtype_name, separators=(",", ":"))


@lru_cache(256)
def parse(text: str) -> Form:
    (epsilon, dropout, layers, *dtypes), second, third = json.loads(text)
    linears = tuple(Linear(tuple(shape), format, adapter and Adapter(*adapter)) for shape, format, adapter in layers)
    residual = Residual(epsilon, dropout, linears, *(getattr(torch, name) for name in dtypes))
    if isinstance(second, str):
        return FeedForward(residual, second, third)
    return Attention(residual, Settings(*second), third)

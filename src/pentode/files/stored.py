"""A tensor as a file holds it. It becomes floats only when they are asked for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pentode.formats.decoders import GGML_DECODERS


@dataclass(frozen=True)
class Blocks:
    data: Tensor  # uint8 [..., bytes]
    kind: str  # GGML's name for them

    dtype = torch.float32

    @property
    def shape(self) -> tuple[int, ...]:
        return GGML_DECODERS[self.kind].decoded_shape(self.data.shape)


@dataclass(frozen=True)
class Float8:
    data: Tensor
    scale: float

    dtype = torch.float32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape


Stored = Tensor | Blocks | Float8


def kind_of(stored: Stored) -> str:
    return stored.kind if isinstance(stored, Blocks) else "float"


def floats(stored: Stored, rows: int | None = None) -> Tensor:
    """Its values, or those of its first rows."""
    if isinstance(stored, Tensor):
        return stored[:rows]
    if isinstance(stored, Float8):
        return stored.data[:rows].float().mul_(stored.scale)
    from pentode.ops.ggml import ggml_dequantize  # which most loads need not wait for

    return ggml_dequantize(stored.data[:rows], stored.kind)


def are_equal(a: Stored, b: Stored) -> bool:
    return a is b or (
        a.shape == b.shape and torch.equal(floats(a, 1), floats(b, 1)) and torch.equal(floats(a), floats(b))
    )

"""What is known of a tensor without reading it, and what an operator costs."""

from dataclasses import dataclass
from math import prod

import torch

from pentode.core.errors import ArgumentTypeError

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Fact:
    """A dtype and a shape. Under `torch.compile` the sizes may be symbolic."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Fact":
        return cls(tensor.dtype, tuple(tensor.shape))

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize


@dataclass(frozen=True)
class Cost:
    """Arithmetic operations (a multiply-add is two), and the fewest bytes that must move."""

    operations: int
    bytes: int


def require_float(what: str, dtype: object) -> None:
    if dtype not in FLOATS:
        raise ArgumentTypeError(f"{what} must be float32, float16 or bfloat16, not {dtype}")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

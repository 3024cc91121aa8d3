"""How to read a block format: where its fields lie, and the formula that makes a value of them.

Every backend makes its kernel from this description. It works on strips of 16 values, and a field belongs either to
each value or to the whole strip.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import torch

from pentode.formula import Expr, Formula
from pentode.formula.tracing import TensorType, trace

STRIP = 16


@dataclass(frozen=True)
class Number:
    """A float16 that serves the whole block."""

    offset: int


@dataclass(frozen=True)
class Bits:
    """Unsigned integers. The first `run` are in the lowest bits of so many bytes, the next `run` in the bits above."""

    offset: int
    width: int = 8
    run: int = STRIP
    shared_by: int = 1  # values

    def place(self, index: Any) -> tuple[Any, Any]:
        """The byte and the shift for the value at `index` in the block."""
        number, per_byte = index // self.shared_by, 8 // self.width
        run = number // self.run
        return run // per_byte * self.run + number % self.run + self.offset, run % per_byte * self.width

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1


@dataclass(frozen=True)
class Part:
    """Which part of the block a value is in, counting from 0."""

    shared_by: int


Field = Number | Bits | Part


@dataclass(frozen=True)
class Decoder:
    values: int
    block_bytes: int
    fields: tuple[Field, ...]
    formula: Formula

    @property
    def name(self) -> str:
        return self.formula.name

    def decoded_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Of the values in bytes of this shape."""
        return *shape[:-1], shape[-1] // self.block_bytes * self.values


def decoder(values: int, block_bytes: int) -> Callable[[Callable[..., Expr]], Decoder]:
    """Declare a function as a decoder. Each parameter is annotated with its field."""

    def declare(function: Callable[..., Expr]) -> Decoder:
        fields = tuple(get_args(p.annotation)[1] for p in inspect.signature(function).parameters.values())
        types = [TensorType(torch.float32 if isinstance(field, Number) else torch.int32) for field in fields]
        return Decoder(values, block_bytes, fields, trace(function, types).formula)

    return declare

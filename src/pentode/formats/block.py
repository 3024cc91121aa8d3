"""A block format, as a description from which every backend makes its decoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pentode.formats.fields import Bits, Coefficient, Integers

BLOCK = 32
SMALLEST_GROUP = 16


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BlockFormat:
    """A value is `scale * code + minimum`. A row is stored as superblocks, each of one or more blocks of 32."""

    name: str
    values: int = BLOCK  # in a superblock
    block_bytes: int  # likewise
    group: int = BLOCK  # values that share their scale and their minimum: 16 or 32
    codes: Integers
    scale: Coefficient
    minimum: Coefficient | None = None  # in place of a zero point
    scale_dtype: torch.dtype = torch.float16  # and the minimum's
    code_dtype: torch.dtype | None = None  # if the codes are the bits of 8-bit floats

    def __repr__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return self.codes.width

    @property
    def blocks(self) -> int:
        return self.values // BLOCK

    @property
    def groups(self) -> int:
        """In a block."""
        return BLOCK // self.group

    @property
    def coefficients(self) -> tuple[Coefficient, ...]:
        return (self.scale, self.minimum) if self.minimum else (self.scale,)

    @property
    def float_bytes(self) -> int:
        """In a superblock."""
        return len(self.coefficients) * self.scale_dtype.itemsize

    @property
    def factor_count(self) -> int:
        """In a block."""
        return self.groups * sum(coefficient.factors is not None for coefficient in self.coefficients)

    def values_in(self, nbytes: int) -> int:
        return nbytes // self.block_bytes * self.values

    def bytes_for(self, values: int) -> int:
        return values // self.values * self.block_bytes

    def decoded_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Of the values in bytes of this shape."""
        return *shape[:-1], self.values_in(shape[-1])

    def evaluate(self, codes: Any, read_float: Callable[[int], Any], read_factors: Callable[[Bits], Any]) -> Any:
        """The values, in any backend's arithmetic. It is in GGML's order, so they match to the bit."""

        def read(coefficient: Coefficient) -> Any:
            number = read_float(coefficient.offset)
            return number * coefficient.factors.assemble(read_factors) if coefficient.factors else number

        scaled = read(self.scale) * codes
        if not self.minimum:
            return scaled
        return scaled - read(self.minimum) if self.minimum.is_negated else scaled + read(self.minimum)

    def decode(self, data: Tensor) -> Tensor:
        """The reference decoder: uint8 [..., bytes] -> float32 [..., values]."""
        superblocks, index = data.unflatten(-1, (-1, self.block_bytes)), torch.arange(self.values, device=data.device)
        floats: Tensor = superblocks.view(self.scale_dtype)

        def read_bits(bits: Bits, index: Tensor) -> Tensor:
            byte, shift = bits.place(index)
            numbers: Tensor = superblocks[..., byte] >> shift.to(torch.uint8) & bits.mask
            return numbers.short()

        def read_float(offset: int) -> Tensor:
            return floats[..., offset // floats.itemsize, None].float()

        codes = self.codes.assemble(lambda bits: read_bits(bits, index))
        if self.code_dtype:
            codes = codes.to(torch.uint8).view(self.code_dtype).float()
        values: Tensor = self.evaluate(codes, read_float, lambda bits: read_bits(bits, index // self.group))
        return values.flatten(-2)

"""A block format that Pentode writes: 32 small integers and the scale they share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

BLOCK = 32


@dataclass(frozen=True)
class BlockFormat:
    """A block's canonical bytes are its scale, then its packed codes. A value is `scale * code`."""

    name: str
    bits: int
    # float32 [..., 32] -> (float32 scales [..., 1], int8 codes [..., 32])
    round: Callable[[Tensor], tuple[Tensor, Tensor]] = field(repr=False)
    # int8 [..., 32] -> uint8 [..., code_bytes], and back
    pack: Callable[[Tensor], Tensor] = field(repr=False)
    unpack: Callable[[Tensor], Tensor] = field(repr=False)
    scale_dtype: torch.dtype = torch.float16
    has_sum: bool = False  # of the block's values, after the scale. It is written for others, and never read.

    @property
    def header_bytes(self) -> int:
        return self.scale_dtype.itemsize * (1 + self.has_sum)

    @property
    def code_bytes(self) -> int:
        return BLOCK * self.bits // 8

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.code_bytes

    def values_in(self, nbytes: int) -> int:
        return nbytes // self.block_bytes * BLOCK

    def bytes_for(self, values: int) -> int:
        return values // BLOCK * self.block_bytes

    def encode(self, values: Tensor) -> Tensor:
        """Float [..., K] -> uint8 [..., K / 32 * block_bytes], byte for byte as GGML writes them."""
        scales, codes = self.round(values.float().contiguous().unflatten(-1, (-1, BLOCK)))
        header = torch.cat([scales, scales * codes.sum(-1, keepdim=True)], -1) if self.has_sum else scales
        return self.join(header.to(self.scale_dtype), self.pack(codes))

    def decode(self, data: Tensor) -> Tensor:
        scales, packed = self.split(data)
        return (scales.float() * self.unpack(packed)).flatten(-2)

    def split(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the scales [..., blocks, 1] and the packed codes [..., blocks, code_bytes]."""
        blocks = data.unflatten(-1, (-1, self.block_bytes))
        return blocks.view(self.scale_dtype)[..., :1], blocks[..., self.header_bytes :]

    def join(self, header: Tensor, packed: Tensor) -> Tensor:
        return torch.cat([as_pairs(header), packed.view(torch.int16)], -1).flatten(-2).view(torch.uint8)


def as_pairs(x: Tensor) -> Tensor:
    """Its bytes, two to an element. `contiguous` could leave an axis of size 1 with a stride that bars the view."""
    return x.clone(memory_format=torch.contiguous_format).view(torch.int16)


def divide(x: Tensor, divisor: float) -> Tensor:
    # Given a Python number, CUDA multiplies by its reciprocal, which rounds differently.
    return x / x.new_full((), divisor)


def reciprocal_or_zero(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, 1 / scales)

"""A GGML block format: 32 small integers and the float16 scale they share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

BLOCK = 32
SCALE_BYTES = 2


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

    @property
    def code_bytes(self) -> int:
        return BLOCK * self.bits // 8

    @property
    def block_bytes(self) -> int:
        return SCALE_BYTES + self.code_bytes

    def values_in(self, nbytes: int) -> int:
        return nbytes // self.block_bytes * BLOCK

    def encode(self, values: Tensor) -> Tensor:
        """Float [..., K] -> uint8 [..., K / 32 * block_bytes], byte for byte as GGML writes them."""
        scales, codes = self.round(values.float().unflatten(-1, (-1, BLOCK)))
        return self.join(scales[..., 0].half(), self.pack(codes))

    def decode(self, data: Tensor) -> Tensor:
        scales, packed = self.split(data)
        return (scales.float()[..., None] * self.unpack(packed)).flatten(-2)

    def split(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the float16 scales [..., blocks] and the packed codes [..., blocks, code_bytes]."""
        blocks = data.unflatten(-1, (-1, self.block_bytes))
        return blocks.view(torch.float16)[..., 0], blocks[..., SCALE_BYTES:]

    def join(self, scales: Tensor, packed: Tensor) -> Tensor:
        return (
            torch.cat([scales[..., None].view(torch.int16), packed.view(torch.int16)], -1).flatten(-2).view(torch.uint8)
        )


def divide(x: Tensor, divisor: float) -> Tensor:
    # Given a Python number, CUDA multiplies by its reciprocal, which rounds differently.
    return x / x.new_full((), divisor)


def reciprocal_or_zero(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, 1 / scales)

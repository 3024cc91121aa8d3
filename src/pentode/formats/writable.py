"""A block format that Pentode also writes: 32 small integers and the scale they share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pentode.formats.block import BLOCK, BlockFormat


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WritableFormat(BlockFormat):
    """A block's bytes are its scale, then its packed codes."""

    # float32 [..., 32] -> (float32 scales [..., 1], int8 codes [..., 32])
    round: Callable[[Tensor], tuple[Tensor, Tensor]]
    pack: Callable[[Tensor], Tensor]  # int8 [..., 32] -> uint8 [..., code_bytes]
    has_sum: bool = False  # of the block's values, after the scale. It is written for others, and never read.

    @property
    def code_bytes(self) -> int:
        return BLOCK * self.bits // 8

    @property
    def header_bytes(self) -> int:
        return self.block_bytes - self.code_bytes

    def encode(self, values: Tensor) -> Tensor:
        """Float [..., K] -> uint8 [..., K / 32 * block_bytes], byte for byte as GGML writes them."""
        scales, codes = self.round(values.float().contiguous().unflatten(-1, (-1, BLOCK)))
        header = torch.cat([scales, scales * codes.sum(-1, keepdim=True)], -1) if self.has_sum else scales
        return self.join(header.to(self.scale_dtype), self.pack(codes))

    def split(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the scales [..., blocks, 1] and the packed codes [..., blocks, code_bytes]."""
        blocks = data.unflatten(-1, (-1, self.block_bytes))
        return blocks.view(self.scale_dtype)[..., :1], blocks[..., self.header_bytes :]

    def join(self, header: Tensor, packed: Tensor) -> Tensor:
        # `contiguous` could leave an axis of size 1 with a stride that bars the view.
        pairs = header.clone(memory_format=torch.contiguous_format).view(torch.int16)
        return torch.cat([pairs, packed.view(torch.int16)], -1).flatten(-2).view(torch.uint8)


def divide(x: Tensor, divisor: float) -> Tensor:
    # Given a Python number, CUDA multiplies by its reciprocal, which rounds differently.
    return x / x.new_full((), divisor)


def reciprocal_or_zero(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, 1 / scales)

"""T5's learnt bias for attention scores."""

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError
from pentode.ops.checks import plain
from pentode.ops.position import check_buckets, plain_settings, relative_position_bias


class RelativePositionBias(torch.nn.Module):
    """A table `weight` of [buckets, heads], as in the `relative_attention_bias` of a T5 checkpoint.

    Calling it gives the dense bias. `ops.relative_attention` takes the table itself, and never makes that.
    """

    def __init__(
        self,
        num_heads: int,
        num_buckets: int = 32,
        max_distance: int = 128,
        is_bidirectional: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        num_heads = plain("RelativePositionBias: num_heads", num_heads, int)
        num_buckets = plain("RelativePositionBias: num_buckets", num_buckets, int)
        max_distance, is_bidirectional = plain_settings("RelativePositionBias", max_distance, is_bidirectional)
        check_buckets("RelativePositionBias", num_buckets, max_distance, is_bidirectional)
        if num_heads < 1:
            raise ArgumentError(f"RelativePositionBias: num_heads must be above 0, not {num_heads}")
        self.max_distance, self.is_bidirectional = max_distance, is_bidirectional
        self.weight = torch.nn.Parameter(torch.empty(num_buckets, num_heads, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.normal_(self.weight, std=0.02)

    def forward(self, query_length: int, key_length: int | None = None, query_offset: int = 0) -> Tensor:
        """[1, heads, queries, keys]"""
        return relative_position_bias(
            self.weight, query_length, key_length, self.max_distance, self.is_bidirectional, query_offset
        )

    def extra_repr(self) -> str:
        buckets, heads = self.weight.shape
        return f"{heads}, {buckets}, max_distance={self.max_distance}, is_bidirectional={self.is_bidirectional}"

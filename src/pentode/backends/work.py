"""What an operator asks of a backend when it is not a formula. Unlike a plan's steps, each comes with new tensors.

A distance is a query's position less a key's. Every tensor's last axis is dense.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pentode.formats import BlockFormat, WritableFormat
from pentode.ir.plan import Linear, Matrix

# Dropout keeps a weight if a hash of its query's and its key's random words reaches a threshold. So the mask takes
# linear memory, and every backend and both passes agree on it. The multipliers: the golden ratio and MurmurHash3's.
MIXERS = 0x9E3779B1 - 2**32, 0x85EBCA6B - 2**32


def dropout_threshold(rate: float) -> int:
    return min(round(rate * 2**32) - 2**31, 2**31 - 1)


def dropout_boost(rate: float) -> float:
    """For the values that are kept."""
    return 1 / (1 - rate) if rate < 1 else 0.0


class Attention(NamedTuple):
    """out = dropout(softmax(scale * queries @ keys.T + bias)) @ values. With no key to see, it is zero.

    It is to the `Attend` step as FlashAttention's batched call is to its varlen one, and their kernels share one loop
    over the keys. A step's lengths lie on the device, so that a graph can replay it. Here they are shapes, and a head
    has a stride, so that PyTorch's tensors need no copy.
    """

    queries: Tensor  # [batch, heads, length, head size], as are keys, values and out
    keys: Tensor
    values: Tensor
    out: Tensor
    logsumexp: Tensor  # float32 [batch, heads, queries]: of each softmax's denominator, or infinity if that is 0
    line: Tensor | None  # [heads, 2 * reach + 1], as `bias_line` makes it but of any float dtype
    key_mask: Tensor | None  # float32 [batch, keys]: 0, or minus infinity to hide the key
    noise: Tensor | None  # int32 [batch, heads, queries + keys]
    causal: bool
    query_offset: int
    scale: float
    dropout: float
    skips_hidden: bool = False  # a key that the mask hides may hold NaN. On a GPU, its loads then wait for the mask's.

    @property
    def threshold(self) -> int:
        return dropout_threshold(self.dropout)

    @property
    def boost(self) -> float:
        return dropout_boost(self.dropout)


class Gradients(NamedTuple):
    """Of an `Attention`'s tensors: that of `out` is given, and the others are written."""

    out: Tensor
    queries: Tensor
    keys: Tensor
    values: Tensor
    bias: Tensor | None  # the sums from `Backend.empty_bias_gradient`, if it is wanted


class AttentionBackward(NamedTuple):
    forward: Attention
    gradients: Gradients


class BiasGradient(NamedTuple):
    sums: Tensor  # float32 [any, heads, any, n], to be added up along the first and third axes
    distances: tuple[range, ...]  # of those n sums, run after run. A distance may recur.


class DenseBias(NamedTuple):
    """out[head, i, j] = table[buckets[reach + clamp(i + query_offset - j, -reach, reach)], head]"""

    table: Tensor  # with any strides
    buckets: Tensor  # int32 [2 * reach + 1]
    out: Tensor
    query_offset: int

    def spread(self) -> Tensor:
        """[heads, queries + keys - 1], in which row i of `out` starts at queries - 1 - i."""
        _, queries, keys = self.out.shape
        return along_keys(self.table.T[:, self.buckets], queries, keys, self.query_offset)


class Encoding(NamedTuple):
    values: Tensor  # float [blocks, 32], contiguous
    out: Tensor  # uint8 [blocks, block bytes], contiguous
    format: WritableFormat


class Decoding(NamedTuple):
    data: Tensor  # uint8 [blocks, block bytes], contiguous and at an even address
    out: Tensor  # float32 [blocks, values], contiguous
    format: BlockFormat


class BlockMatmul(NamedTuple):
    """out[i] = a[i] @ b[i // (len(a) // len(b))].T, on canonical blocks whose addresses are even."""

    a: Tensor  # Q8_1 [batch, M, bytes]
    b: Tensor  # Q4_0 [a divisor of the batch, N, bytes]
    out: Tensor  # float32 [batch, M, N], contiguous


class PackedMatmul(NamedTuple):
    """out = x @ weights.T, rounded as a `Linear` step in x's dtype may be."""

    x: Tensor  # [M, K], each row on a 16-byte boundary
    weights: Tensor  # a `Matrix`'s data
    out: Tensor  # [M, N], contiguous
    format: BlockFormat

    @property
    def step(self) -> Linear:
        matrix = Matrix(self.out.shape[1], self.x.shape[1], self.format, self.weights)
        return Linear(self.x, matrix, self.out, precision=self.x.dtype)


class Expansion(NamedTuple):
    """out = weights[first : first + len(out)]"""

    weights: Tensor  # a `Matrix`'s data
    out: Tensor  # float, contiguous
    format: BlockFormat
    rows: int
    first: int

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.rows, self.out.shape[1], self.format, self.weights)


MatrixWork = Encoding | Decoding | BlockMatmul | PackedMatmul | Expansion
Work = MatrixWork | Attention | AttentionBackward | DenseBias  # none has an empty tensor


def along_keys(line: Tensor, queries: int, keys: int, query_offset: int) -> Tensor:
    """A line's value at each distance that occurs, from the largest down."""
    reach = line.shape[1] // 2
    distances = torch.arange(query_offset + queries - 1, query_offset - keys, -1, device=line.device)
    return line.index_select(1, reach + distances.clamp(-reach, reach))

"""A tensor as a file holds it. It becomes floats only when they are asked for."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pentode.core.errors import ModelError
from pentode.core.sizes import ceil_div
from pentode.formats import BLOCK, BlockFormat, Format
from pentode.formats.float8 import FLOAT8_FORMATS, float8_blocks
from pentode.runtime.files.pages import MappedFiles

_SLAB = 2**20  # values


@dataclass(frozen=True)
class Blocks:
    data: Tensor  # uint8 [..., bytes]
    format: BlockFormat

    dtype = torch.float32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.format.decoded_shape(self.data.shape)


@dataclass(frozen=True)
class Float8:
    data: Tensor
    scale: float

    dtype = torch.float32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape


@dataclass(frozen=True)
class Merged:
    """A matrix and a LoRA: `base + up @ down`. With DoRA's magnitudes, each row is then scaled to that length."""

    base: "Stored"
    up: Tensor  # float32 [rows, rank], with the LoRA's scale in it
    down: Tensor  # float32 [rank, columns]
    magnitudes: Tensor | None = None  # float32 [rows]

    dtype = torch.float32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape


Stored = Tensor | Blocks | Float8 | Merged


def format_of(stored: Stored) -> Format:
    """The one that holds a matrix without loss or waste."""
    if isinstance(stored, Float8) and stored.shape[-1] % BLOCK == 0:
        return FLOAT8_FORMATS[stored.data.dtype]
    return stored.format if isinstance(stored, Blocks) else stored.dtype


def blocks_of(stored: Stored) -> Tensor:
    """The canonical bytes of a matrix whose `format_of` is in blocks."""
    return float8_blocks(stored.data, stored.scale) if isinstance(stored, Float8) else data_of(stored)


def floats(stored: Stored, rows: slice = slice(None)) -> Tensor:
    if isinstance(stored, Tensor):
        return stored[rows]
    if isinstance(stored, Float8):
        return stored.data[rows].float().mul_(stored.scale)
    if isinstance(stored, Merged):
        return _merged(stored, rows)
    from pentode.ops.ggml import ggml_dequantize  # which most loads need not wait for

    return ggml_dequantize(stored.data[rows], stored.format.name)


def _merged(stored: Merged, rows: slice) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # a training script may load a model inside it
        values = torch.addmm(floats(stored.base, rows).float(), stored.up[rows], stored.down)
    if stored.magnitudes is None:
        return values
    return values.mul_((stored.magnitudes[rows] / values.norm(dim=1))[:, None])


def slabs(stored: Stored, files: MappedFiles | None = None, height: int | None = None) -> Iterator[Tensor]:
    """A matrix's values, a few rows at a time. Given the mapped `files`, it holds only the pages of the latest."""
    count, columns = stored.shape
    height = height or ceil_div(_SLAB, columns)
    for rows in (slice(first, first + height) for first in range(0, count, height)):
        yield floats(stored, rows)
        if files:
            files.page_out(data_of(stored)[rows])


def data_of(stored: Stored) -> Tensor:
    """What lies in the checkpoint's own file."""
    if isinstance(stored, Merged):
        return data_of(stored.base)
    return stored if isinstance(stored, Tensor) else stored.data


def require_finite(values: Tensor, name: str) -> Tensor:
    if not all(bound.isfinite() for bound in values.aminmax()):
        raise ModelError(f"{name} holds NaN, infinity or values too large for its format: the weights are damaged")
    return values


def are_equal(a: Stored, b: Stored) -> bool:
    if a is b or a.shape != b.shape or len(a.shape) != 2 or 0 in a.shape:
        return a.shape == b.shape  # the rest are refused for their shapes
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype and a.is_cpu and a.is_set_to(b):
        return True  # a pickle keeps tied weights as views of one
    files = MappedFiles()
    return all(map(torch.equal, slabs(a, files), slabs(b, files)))

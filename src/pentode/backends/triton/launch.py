"""A kernel launch as plain data, and the scratch memory that a plan's launches share."""

from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tiled:
    """A matrix as an argument for Hopper's TMA, which moves it in boxes and swizzles their rows."""

    tensor: Tensor
    box_rows: int
    box_bytes: int  # 32, 64 or 128


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # by parameter name; those in capitals are compiled in
    warps: int = 4
    stages: int = 1
    is_exact: bool = False  # no operations are fused, and no subnormal is flushed to zero
    reached: tuple[Tensor, ...] = ()  # through addresses that an argument holds, so they must outlive the launch

    @property
    def tensors(self) -> list[Tensor]:
        """In the order of the kernel's parameters."""
        names = getattr(self.kernel, "arg_names", self.arguments)
        given = (self.arguments.get(name) for name in names)
        return [x.tensor if isinstance(x, Tiled) else x for x in given if isinstance(x, Tensor | Tiled)]


def rows_of(**tensors: Tensor | None) -> dict[str, Any]:
    """Arguments `name` and `name_stride` for each tensor in turn."""
    pairs = (((name, x), (f"{name}_stride", 0 if x is None else x.stride(0))) for name, x in tensors.items())
    return dict(chain.from_iterable(pairs))


class Scratch:
    """Launches run one after another, so those that ask for a buffer by the same name can share it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def __call__(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        held = self._buffers.get((name, dtype))
        if held is None or len(held) < prod(shape):
            held = self._buffers[name, dtype] = torch.empty(prod(shape), dtype=dtype, device=self._device)
        return held[: prod(shape)].view(shape)

"""A case: an operator, its inputs, and the same operator as a user would write it in PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pentode import ops


@dataclass(frozen=True)
class Setting:
    """Where a case runs, and how large it is. Every size follows from the width."""

    device: torch.device
    dtype: torch.dtype
    width: int

    def normal(self, *shape: int, deviation: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device).normal_(0, deviation)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(low, high, shape, dtype=dtype, device=self.device)


class Inputs(NamedTuple):
    ours: Sequence[Any]
    plain: Sequence[Any] | None = None  # where PyTorch needs the same values in another form
    unquantized: Sequence[Any] | None = None  # PyTorch's, from before they were rounded

    @property
    def for_pytorch(self) -> Sequence[Any]:
        return self.plain or self.ours


@dataclass(frozen=True)
class Case:
    name: str  # the operator's, and after a dot whatever tells its cases apart
    plain: Callable[..., Any]
    inputs: Callable[[Setting], Inputs]
    in_place: bool = False
    matmul: Literal["dense", "packed"] | None = None  # the weights, if it multiplies matrices
    in_graph: bool = False  # on a GPU, where a call may take less time than Python needs to launch it
    slack: float = 0.0  # error that the operator's definition allows, beyond rounding

    @property
    def operator(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(ops, self.name.partition(".")[0])
        return function

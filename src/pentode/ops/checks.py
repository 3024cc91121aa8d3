"""Checks of arguments. `what` names the operator and the argument."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.core.facts import dtype_name


def require_dense(what: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{what} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided:
        raise ArgumentTypeError(f"{what} must be a dense tensor")


def require_tensor(what: str, value: Any, dtypes: Sequence[torch.dtype], shape: Sequence[int] | None = None) -> None:
    require_dense(what, value)
    if value.dtype not in dtypes:
        raise ArgumentTypeError(f"{what} must be {' or '.join(map(dtype_name, dtypes))}, not {dtype_name(value.dtype)}")
    if shape is not None and value.shape != tuple(shape):
        raise ArgumentError(f"{what} must have the shape {list(shape)}, not {list(value.shape)}")


def require_device(what: str, value: Tensor, main: Tensor) -> None:
    if value.device != main.device:
        raise ArgumentError(f"{what} must be on {main.device}, like the other tensors, not on {value.device}")


def require_type(what: str, value: object, *kinds: type) -> None:
    accepted = (*kinds, torch.SymInt) if int in kinds else kinds
    if not isinstance(value, accepted) or (isinstance(value, bool) and bool not in kinds):
        names = " or ".join(kind.__name__ for kind in kinds)
        raise ArgumentTypeError(f"{what} must be {names}, not {type(value).__name__}")

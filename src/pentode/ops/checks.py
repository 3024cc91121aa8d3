"""Checks of arguments. `what` names the operator and the argument."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.core.facts import dtype_name
from pentode.formula import Expr

Data = TypeVar("Data", Tensor, Expr)  # of an operator that a formula may call too

_TINIEST, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def require_dense(what: str, value: object) -> None:
    if not isinstance(value, Tensor):
        if isinstance(value, Expr):
            cure = "call the operator on the kernel's result, or write it with pentode.math"
            raise ArgumentTypeError(f"{what} must be a tensor, and not a value inside a formula: {cure}")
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


def plain(what: str, value: Any, *kinds: type) -> Any:
    """A value of one of these types. A NumPy scalar becomes Python's, whose integers cannot wrap in a later check."""
    if type(value) in kinds:
        return value
    value = value.item() if isinstance(value, np.generic) else value
    require_type(what, value, *kinds)
    return value


def plain_float32(what: str, value: Any) -> float:
    """A number that float32 holds at its full precision. Infinity and NaN are among them."""
    number = plain(what, value, float, int)
    if 0 < abs(number) < _TINIEST or _LARGEST < abs(number) < math.inf:
        raise ArgumentError(f"{what} is outside float32's range: a magnitude must be 0, or from 1.2e-38 to 3.4e38")
    return float(number)


def widened_by_autocast(x: Tensor, devices: Sequence[str] = ("cuda",)) -> torch.dtype:
    """The dtype of a result that PyTorch's autocast keeps in float32 on those kinds of device."""
    return torch.float32 if x.device.type in devices and torch.is_autocast_enabled(x.device.type) else x.dtype

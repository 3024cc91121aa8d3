"""Operators that combine a list of tensors into one."""

import operator
from collections.abc import Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError
from pentode.core.facts import FLOATS
from pentode.formula import Expr
from pentode.formula.expression import KINDS, WIDE
from pentode.formula.functions import cast, maximum
from pentode.kernels import kernel
from pentode.ops.declare import ANY, register_composite, require_device, require_tensor, require_type, unless_compiling

_MODES = ("product", "sum", "maximum")
_MOST_FOR_ELTWISE = 120
_AT_ONCE = 32  # longer lists take several kernels, so that few are ever compiled


def addn(data: Sequence[Tensor]) -> Tensor:
    """The sum of float tensors of one shape, rounded once."""
    _require_list("addn", data)
    return unless_compiling(_registered_addn, _addn, list(data))


def accumulate_nv2(data: Sequence[Tensor]) -> Tensor:
    """As addn, for integers too, which wrap."""
    _require_list("accumulate_nv2", data)
    return unless_compiling(_registered_accumulate, _accumulate, list(data))


def eltwise(data: Sequence[Tensor], mode: int = 1, coeff: Sequence[float] = ()) -> Tensor:
    """The product (mode 0), the sum weighted by coeff (1) or the maximum (2) of up to 120 tensors of one shape."""
    _require_list("eltwise", data)
    require_type("eltwise: mode", mode, int)
    require_type("eltwise: coeff", coeff, list, tuple)
    for weight in coeff:
        require_type("eltwise: each of coeff", weight, float, int)
    return unless_compiling(_registered_eltwise, _eltwise, list(data), mode, [float(weight) for weight in coeff])


@kernel
def fold(*operands: Expr, mode: str, is_weighted: bool, dtype: torch.dtype) -> Expr:
    """Any weights follow the tensors."""
    half = len(operands) // 2
    terms = map(operator.mul, operands[:half], operands[half:]) if is_weighted else operands
    return cast(reduce({"product": operator.mul, "sum": operator.add, "maximum": maximum}[mode], terms), dtype)


def _fold(
    title: str, dtypes: Sequence[torch.dtype], data: list[Tensor], mode: str = "sum", weights: Sequence[float] = ()
) -> Tensor:
    if not data:
        raise ArgumentError(f"{title}: data needs at least one tensor")
    first = data[0]
    dtype, shape, device = first.dtype, first.shape, first.device
    for index, tensor in enumerate(data):
        if tensor.dtype != dtype or tensor.shape != shape or tensor.device != device or dtype not in dtypes:
            require_tensor(f"{title}: data[{index}]", tensor, [dtype] if index else dtypes, shape)
            require_device(f"{title}: data[{index}]", tensor, first)
    options = {"mode": mode, "is_weighted": bool(weights)}
    while len(data) > _AT_ONCE:
        carried = fold(*data[:_AT_ONCE], *weights[:_AT_ONCE], **options, dtype=WIDE[KINDS[dtype]])
        data, weights = [carried, *data[_AT_ONCE:]], [1.0, *weights[_AT_ONCE:]] if weights else ()
    total: Tensor = fold(*data, *weights, **options, dtype=dtype)
    return total


def _eltwise(data: list[Tensor], mode: int = 1, coeff: Sequence[float] = ()) -> Tensor:
    if len(data) > _MOST_FOR_ELTWISE:
        raise ArgumentError(f"eltwise takes at most {_MOST_FOR_ELTWISE} tensors, not {len(data)}")
    if not 0 <= mode < len(_MODES):
        raise ArgumentError(f"eltwise: mode must be 0 (product), 1 (sum) or 2 (maximum), not {mode}")
    if coeff and len(coeff) != len(data):
        raise ArgumentError(f"eltwise: coeff has {len(coeff)} numbers for {len(data)} tensors")
    return _fold("eltwise", FLOATS, data, _MODES[mode], coeff if _MODES[mode] == "sum" else ())


def _require_list(title: str, data: Sequence[Tensor]) -> None:
    require_type(f"{title}: data", data, list, tuple)
    for tensor in data:
        if not isinstance(tensor, Tensor):
            require_type(f"{title}: each of data", tensor, Tensor)


_addn, _accumulate = partial(_fold, "addn", FLOATS), partial(_fold, "accumulate_nv2", ANY)
_registered_addn = register_composite("addn", "(Tensor[] data) -> Tensor", _addn)
_registered_accumulate = register_composite("accumulate_nv2", "(Tensor[] data) -> Tensor", _accumulate)
_registered_eltwise = register_composite("eltwise", "(Tensor[] data, int mode=1, float[] coeff=[]) -> Tensor", _eltwise)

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
from pentode.kernels.kernel import Arguments, Kernel
from pentode.ops.checks import plain, require_device, require_tensor, require_type
from pentode.ops.declare import ANY
from pentode.ops.operator import composite_op

_MODES = ("product", "sum", "maximum")
_MOST_FOR_ELTWISE = 120
_AT_ONCE = 32  # longer lists take several kernels, so that few are ever compiled


def addn(data: Sequence[Tensor]) -> Tensor:
    """The sum of float tensors of one shape, rounded once."""
    _require_list("addn", data)
    return _addn_op(list(data))


def accumulate_nv2(data: Sequence[Tensor]) -> Tensor:
    """As addn, for integers too, which wrap."""
    _require_list("accumulate_nv2", data)
    return _accumulate_op(list(data))


def eltwise(data: Sequence[Tensor], mode: int = 1, coeff: Sequence[float] = ()) -> Tensor:
    """The product (mode 0), the sum weighted by coeff (1) or the maximum (2) of up to 120 tensors of one shape."""
    _require_list("eltwise", data)
    mode = plain("eltwise: mode", mode, int)
    require_type("eltwise: coeff", coeff, list, tuple)
    weights = [float(plain("eltwise: each of coeff", weight, float, int)) for weight in coeff]
    return _eltwise_op(list(data), mode, weights)


def fold(*operands: Expr, mode: str, is_weighted: bool, dtype: torch.dtype, checked_as: str | None) -> Expr:
    """Any weights follow the tensors."""
    half = len(operands) // 2
    terms = map(operator.mul, operands[:half], operands[half:]) if is_weighted else operands
    return cast(reduce({"product": operator.mul, "sum": operator.add, "maximum": maximum}[mode], terms), dtype)


class _FoldKernel(Kernel):
    """Checks its tensors as it plans, and so only once for each layout."""

    def _checked(self, arguments: Arguments) -> Arguments:
        if title := arguments[-1]:
            _require_alike(title, [x for x in arguments if isinstance(x, Tensor)])
        return arguments


_kernel = _FoldKernel(fold)


def _fold(title: str, data: list[Tensor], mode: str = "sum", weights: Sequence[float] = ()) -> Tensor:
    if not data:
        raise ArgumentError(f"{title}: data needs at least one tensor")
    dtype, is_weighted, is_long = data[0].dtype, bool(weights), len(data) > _AT_ONCE
    if is_long:
        _require_alike(title, data)
    while len(data) > _AT_ONCE:
        carried = _kernel._call((*data[:_AT_ONCE], *weights[:_AT_ONCE], mode, is_weighted, WIDE[KINDS[dtype]], None))
        data, weights = [carried, *data[_AT_ONCE:]], [1.0, *weights[_AT_ONCE:]] if weights else ()
    total: Tensor = _kernel._call((*data, *weights, mode, is_weighted, dtype, None if is_long else title))
    return total


def _require_alike(title: str, data: list[Tensor]) -> None:
    require_tensor(f"{title}: data[0]", data[0], ANY if title == "accumulate_nv2" else FLOATS)
    for index, tensor in enumerate(data):
        require_tensor(f"{title}: data[{index}]", tensor, [data[0].dtype], data[0].shape)
        require_device(f"{title}: data[{index}]", tensor, data[0])


def _eltwise(data: list[Tensor], mode: int = 1, coeff: Sequence[float] = ()) -> Tensor:
    if len(data) > _MOST_FOR_ELTWISE:
        raise ArgumentError(f"eltwise takes at most {_MOST_FOR_ELTWISE} tensors, not {len(data)}")
    if not 0 <= mode < len(_MODES):
        raise ArgumentError(f"eltwise: mode must be 0 (product), 1 (sum) or 2 (maximum), not {mode}")
    if coeff and len(coeff) != len(data):
        raise ArgumentError(f"eltwise: coeff has {len(coeff)} numbers for {len(data)} tensors")
    return _fold("eltwise", data, _MODES[mode], coeff if _MODES[mode] == "sum" else ())


def _require_list(title: str, data: Sequence[Tensor]) -> None:
    if type(data) is not list:
        require_type(f"{title}: data", data, list, tuple)
    for tensor in data:
        if type(tensor) is not Tensor:
            require_type(f"{title}: each of data", tensor, Tensor)


_addn, _accumulate = partial(_fold, "addn"), partial(_fold, "accumulate_nv2")
_addn_op = composite_op("addn", "(Tensor[] data) -> Tensor", _addn)
_accumulate_op = composite_op("accumulate_nv2", "(Tensor[] data) -> Tensor", _accumulate)
_eltwise_op = composite_op("eltwise", "(Tensor[] data, int mode=1, float[] coeff=[]) -> Tensor", _eltwise)

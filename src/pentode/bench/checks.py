"""An operator's result against plain PyTorch's in float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from pentode.bench.case import Case, Inputs

_MOST_TOLERANCE = 0.05  # however badly PyTorch does


def check(case: Case, inputs: Inputs) -> tuple[float, float, dict[str, float]]:
    """The error, its tolerance, and what quantisation lost. The inputs are left as they were."""

    def outcome(function: Callable[..., Any], arguments: Sequence[Any]) -> list[Any]:
        if not case.in_place:
            return tree_leaves(function(*arguments))
        function(*(arguments := cloned(arguments)))
        return tensors_in(arguments)

    plain = inputs.plain or inputs.ours
    ours, eager = outcome(case.operator, inputs.ours), outcome(case.plain, plain)
    exact = outcome(case.plain, _widened(plain))
    epsilon = max((torch.finfo(x.dtype).eps for x in tensors_in(eager) if x.is_floating_point()), default=0)
    tolerance = min(2 * _error(eager, exact) + 4 * epsilon + case.slack, _MOST_TOLERANCE)
    error, quality = _error(ours, exact), {}
    if inputs.unquantized and math.isfinite(error):
        original = case.plain(*(x.float() for x in inputs.unquantized))
        quality["cosine"] = float(torch.cosine_similarity(ours[0].double().flatten(), original.double().flatten(), 0))
    return error, tolerance, quality


def tensors_in(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def cloned(arguments: Sequence[Any]) -> Any:
    return tree_map_only(Tensor, lambda x: x.clone(), arguments)


def _widened(arguments: Sequence[Any]) -> Any:
    return tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x, arguments)


def _error(results: list[Any], exact: list[Any]) -> float:
    return max(map(_worst, results, exact)) if len(results) == len(exact) else math.inf


def _worst(got: Any, wanted: Any) -> float:
    """The largest difference over the largest value, so that one wrong element shows among millions."""
    if not isinstance(wanted, Tensor):
        return 0 if got == wanted else math.inf
    if got.numel() != wanted.numel() or got.shape not in (wanted.shape, (wanted.numel(),)):  # BLAS's buffers are flat
        return math.inf
    wanted = wanted.double()
    low, high = got.reshape(wanted.shape).to(torch.float64, copy=True).sub_(wanted).aminmax()
    difference, size = float(high.maximum(-low)), float(max(map(torch.abs, wanted.aminmax())))
    return math.inf if math.isnan(difference) else difference / (size or 1)

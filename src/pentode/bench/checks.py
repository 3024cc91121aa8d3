"""An operator's result against plain PyTorch's in float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pentode.bench.case import Case, Inputs
from pentode.core.torch_private import tree_leaves, tree_map_only

_MOST_TOLERANCE = 0.05  # however badly PyTorch does


class Reference:
    """The exact result of a case, and the tolerance that PyTorch's own error earns. It changes no input."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        self._case = case
        widened = tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs.for_pytorch)
        self._exact, eager = self._outcome(case.plain, widened), self._outcome(case.plain, inputs.for_pytorch)
        epsilon = max((torch.finfo(x.dtype).eps for x in eager if x.is_floating_point()), default=0)
        self.tolerance = min(2 * self._distance(eager) + 4 * epsilon + case.slack, _MOST_TOLERANCE)

    def error(self, function: Callable[..., Any], arguments: Sequence[Any]) -> float:
        return self._distance(self._outcome(function, arguments))

    def _outcome(self, function: Callable[..., Any], arguments: Sequence[Any]) -> list[Tensor]:
        if not self._case.in_place:
            return tensors_in(function(*arguments))
        function(*(arguments := cloned(arguments)))
        return tensors_in(arguments)

    def _distance(self, results: list[Tensor]) -> float:
        return max(map(_worst, results, self._exact)) if len(results) == len(self._exact) else math.inf


def quality(case: Case, inputs: Inputs) -> dict[str, float]:
    """How near a matmul of quantized values is to that of the values that they were rounded from."""
    if not inputs.unquantized:
        return {}
    pair = case.operator(*inputs.ours), case.plain(*(x.float() for x in inputs.unquantized))
    rounded, original = (x.double().flatten() for x in pair)
    return {"cosine": float(torch.cosine_similarity(rounded, original, 0))}


def tensors_in(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def cloned(arguments: Sequence[Any]) -> Any:
    return tree_map_only(Tensor, lambda x: x.clone(), arguments)


def _worst(got: Tensor, wanted: Tensor) -> float:
    """The largest difference over the largest value, so that one wrong element shows among millions."""
    if got.shape not in (wanted.shape, (wanted.numel(),)):  # BLAS's buffers are flat
        return math.inf
    wanted = wanted.double()
    difference = float(got.reshape(wanted.shape).to(torch.float64, copy=True).sub_(wanted).abs_().max())
    return math.inf if math.isnan(difference) else difference / (float(wanted.abs().max()) or 1)

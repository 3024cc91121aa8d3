"""What rounding one matrix should aim at, from its inputs in the original model and in the one rounded so far."""

from typing import NamedTuple

import torch
from torch import Tensor

from pentode.core.errors import ModelError

# Each is added to the Hessian's diagonal: a share of every entry, and a share of their mean. They are far above GPTQ's
# usual 0.01, since the prompts that matter will be unlike those seen. Correcting the weights overfits most readily.
_ROUNDING_DAMPING = 0.2, 0.05
_CORRECTION_DAMPING = 0.7, 0.3
_OUTLIER = 2  # a token counts half when its squared drift is this many times the median
_TINY = 1e-20


class Residual(NamedTuple):
    """Of a matmul that is added to the residual stream."""

    drift: Tensor  # the original's stream less the rounded model's, before the matmul
    exact: Tensor  # the original's, after it


class Objective(NamedTuple):
    weights: Tensor  # corrected, to undo what they can of the earlier layers' errors
    hessian: Tensor


def objective_of(weights: Tensor, exact: Tensor, rounded: Tensor, residual: Residual | None) -> Objective:
    """`exact` and `rounded` are the two models' inputs to the matrix, a token a row."""
    drift = exact - rounded
    importance = _importance(exact, drift, residual)
    weighted = (rounded * importance).T
    hessian, wanted = weighted @ rounded, torch.linalg.multi_dot([weighted, drift, weights.T])
    del weighted, drift
    if residual:
        wanted.addmm_(rounded.T, residual.drift * importance)
    if not (hessian.isfinite().all() and wanted.isfinite().all()):
        raise ModelError("the model's activations overflow on the calibration prompts: the weights are damaged")
    correction = torch.cholesky_solve(wanted, torch.linalg.cholesky(_damped(hessian, *_CORRECTION_DAMPING)))
    return Objective(weights + correction.T, _damped(hessian, *_ROUNDING_DAMPING))


def _importance(exact: Tensor, drift: Tensor, residual: Residual | None) -> Tensor:
    """Of each token's squared error: [tokens, 1]."""
    size: Tensor | float = 1.0
    strayed = _energy(drift) / _energy(exact)
    if residual:
        # The stream is only read through a norm. Unweighted, the few tokens where it is huge would be all that counts.
        size = _energy(residual.exact)
        strayed += _energy(residual.drift) / size
    # Now and then a token takes another path altogether, which no linear correction should chase.
    return 1 / (size * (1 + strayed / (_OUTLIER * strayed.median() + _TINY)))


def _energy(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True).square_().add_(_TINY)  # type: ignore[no-any-return]


def _damped(hessian: Tensor, of_each: float, of_mean: float) -> Tensor:
    damped, diagonal = hessian.clone(), hessian.diagonal()
    damped.diagonal().add_(of_each * diagonal + of_mean * diagonal.mean() + _TINY)
    return damped

"""Error-compensating rounding (GPTQ) of one matrix into plain blocks.

Columns are rounded in turn, and those still to come make up for the error as far as their inputs are correlated.
"""

import torch
from torch import Tensor

from pentode.formats import BLOCK, WritableFormat
from pentode.formats.writable import reciprocal_or_zero

_BATCH = 64  # columns whose feedback from all earlier ones is one matmul
_SWEEPS = 2  # of refinement. The first takes about 5% off the squared error.
_SEARCHED_VALUES = 2**18  # at a time
# How many steps inside or outside an end of the codes a block's largest value is tried.
_PAST_LOWEST, _PAST_HIGHEST = (-0.9, -0.6, -0.3, 0, 0.3, 0.6, 0.9, 1.2), (0, 0.4)


def compensated_blocks(weights: Tensor, hessian: Tensor, quant: WritableFormat) -> Tensor:
    """Canonical bytes whose error E makes trace(E @ hessian @ E.T) small. `hessian` is positive definite."""
    importance = (hessian.diagonal() / hessian.diagonal().max()).view(-1, BLOCK)
    runs = weights.unflatten(1, (-1, BLOCK)).split(max(_SEARCHED_VALUES // weights.shape[1], 1))
    # From here on, a column of the matrix is a row of each tensor, so that it lies in one piece.
    scales = torch.cat([_searched_scales(blocks, importance, quant) for blocks in runs])[..., 0].T.contiguous()
    codes = _codes(weights.T, scales, hessian, quant)
    _refine(weights.T, scales, codes, hessian, quant)
    packed = quant.pack(codes.to(torch.int8).T.contiguous().unflatten(1, (-1, BLOCK)))
    return quant.join(scales.T[..., None].to(quant.scale_dtype), packed)


def _searched_scales(blocks: Tensor, importance: Tensor, quant: WritableFormat) -> Tensor:
    lowest, highest = _code_range(quant)
    extremes = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    best, least = torch.zeros_like(extremes), torch.full_like(extremes, torch.inf)
    for code in [lowest - past for past in _PAST_LOWEST] + [highest + past for past in _PAST_HIGHEST]:
        scales = (extremes / code).to(quant.scale_dtype).float()
        rounded = (blocks * reciprocal_or_zero(scales)).round_().clamp_(lowest, highest).mul_(scales)
        errors = rounded.sub_(blocks).square_().mul_(importance).sum(-1, keepdim=True)
        best, least = torch.where(errors < least, scales, best), torch.fmin(errors, least)
    return best


def _codes(weights: Tensor, scales: Tensor, hessian: Tensor, quant: WritableFormat) -> Tensor:
    # The strongest inputs go first, while most columns are left to make up for them. Factoring in the opposite order
    # gives the feedback without the inverse that GPTQ takes.
    backwards = hessian.diagonal().argsort(stable=True)
    factor = torch.linalg.cholesky(hessian[backwards[:, None], backwards])
    feedback, order = (factor / factor.diagonal()).flip(0, 1).T.contiguous(), backwards.flip(0)

    exact, bounds = weights[order].contiguous(), _code_range(quant)
    inverses, block_of = reciprocal_or_zero(scales), (order // BLOCK).tolist()
    errors, codes = torch.empty_like(exact), exact.clone()
    for first in range(0, len(order), _BATCH):
        batch = slice(first, first + _BATCH)
        for column, code in enumerate(codes[batch].addmm_(feedback[batch, :first], errors[:first]), first):
            code.addmv_(errors[first:column].T, feedback[column, first:column])
            code.mul_(inverses[block_of[column]]).round_().clamp_(*bounds)
            torch.addcmul(exact[column], code, scales[block_of[column]], value=-1, out=errors[column])
    return codes[order.argsort()]


def _refine(weights: Tensor, scales: Tensor, codes: Tensor, hessian: Tensor, quant: WritableFormat) -> None:
    """Coordinate descent, in place: each scale and each code in turn takes its best value, given all the others."""
    errors, bounds = (codes * -scales.repeat_interleave(BLOCK, 0)).add_(weights), _code_range(quant)
    for index in [*range(len(scales))] * _SWEEPS:
        block = slice(index * BLOCK, (index + 1) * BLOCK)
        own, scale, within, slopes = codes[block], scales[index], hessian[block, block], hessian[block] @ errors
        projected = within @ own
        best = scale + (slopes * own).sum(0) * reciprocal_or_zero((projected * own).sum(0))
        best = best.to(quant.scale_dtype).nan_to_num().float()  # or the largest scale, if it overflows
        slopes.addcmul_(projected, scale - best)
        inverse = reciprocal_or_zero(scale.copy_(best))

        # In steps of the scale: where each code would be if it need not be whole, and how the others move that.
        coupling = within / within.diagonal()[:, None]
        aims = (slopes / within.diagonal()[:, None]).mul_(inverse).add_(own).addmm_(coupling.fill_diagonal_(0), own)
        for code, aim, others in zip(own, aims, coupling, strict=True):
            code.copy_(aim.addmv_(own.T, others, alpha=-1).round_().clamp_(*bounds))
        errors[block] = weights[block] - own * scale


def _code_range(quant: WritableFormat) -> tuple[int, int]:
    highest = (1 << quant.bits - 1) - 1
    return max(-highest - 1, -127), highest  # the 8-bit matmuls negate codes, so -128 is never written

"""A head's copy in 4 bits, for a `Screen`."""

from typing import NamedTuple

import torch
from torch import Tensor

from pentode.backends.base import Backend
from pentode.formats import Q4_0
from pentode.ir.plan import Matrix, Norm

_SAMPLED_TOKENS = 2048  # the first, which are the commonest


class CoarseHead(NamedTuple):
    matrix: Matrix
    norm: Norm
    means: Tensor


def coarse_head(backend: Backend, head: Matrix, norm: Norm) -> CoarseHead:
    """Its columns are standardized before they are rounded, and the norm takes their deviations.

    A few of the decoder's outputs are a hundred times the rest, and meet columns that hardly vary. Rounded like their
    neighbours, those would make the logits' error seven times as large in flan-t5-small.
    """
    blocks = backend.empty(head.rows, Q4_0.bytes_for(head.columns), dtype=torch.uint8)
    for rows, values in backend.slabs(head, torch.float32):
        if rows.start == 0:
            # In float64, so that the order of the sums, which follows the number of threads, is lost in rounding.
            sample = values[:_SAMPLED_TOKENS].double()
            means = sample.mean(0).float()
            deviations = sample.sub_(means).square_().mean(0).sqrt().float()
            deviations.masked_fill_(deviations == 0, 1)
        blocks[rows] = backend.encode(values.sub_(means).mul_(deviations.reciprocal()), Q4_0)
    bias = None if norm.bias is None else norm.bias * deviations
    return CoarseHead(backend.lay_out(blocks, Q4_0), Norm(norm.weight * deviations, norm.epsilon, bias), means)

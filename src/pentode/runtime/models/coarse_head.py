"""A head's copy in 4 bits, for a `Screen`."""

from itertools import chain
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
    slabs = (values for _, values in backend.slabs(head, torch.float32))
    first = next(slabs)
    # In float64, so that the order of the sums, which follows the number of threads, is lost in rounding.
    sample = first[:_SAMPLED_TOKENS].double()
    means = sample.mean(0).float()
    deviations = sample.sub_(means).square_().mean(0).sqrt().float()
    deviations.masked_fill_(deviations == 0, 1)
    blocks = (backend.encode(x.sub_(means).mul_(deviations.reciprocal()), Q4_0) for x in chain([first], slabs))
    scaled = Norm(norm.weight * deviations, norm.epsilon, None if norm.bias is None else norm.bias * deviations)
    return CoarseHead(backend.lay_out_slabs(blocks, head.rows, Q4_0), scaled, means)

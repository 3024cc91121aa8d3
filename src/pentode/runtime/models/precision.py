"""Which matrices of a quantized model need more bits than the rest. It is told from the weights alone."""

import logging
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from pentode.formats import BLOCK, Q8_0, WritableFormat
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.names import BY_TOKEN, CROSS_ATTENTION, FEED_FORWARD, SELF_ATTENTION, Sublayer, bias_of

log = logging.getLogger("pentode")

_OUTLIER = 8  # a column's gain and bias together, over the median gain. In bart-large-cnn, 11 of 60 norms pass it.


class Outliers(NamedTuple):
    """The matrices that a LayerNorm's outlier column makes sensitive.

    At the first positions of BART's decoder, such a column is 400 times the others. It multiplies the rounding error
    of its readers' weights, and an 8-bit block of the input that holds it loses its other values.
    """

    readers: frozenset[str] = frozenset()
    # The decoder's first self-attention decides by a narrow margin which positions get it. A wrong one has a KL of 5.
    deciders: frozenset[str] = frozenset()


_NONE = Outliers()


def quantized_format(
    name: str, columns: int, quant: WritableFormat, outliers: Outliers = _NONE
) -> WritableFormat | None:
    """Of one matrix in a model that is quantized to `quant`. None if it must stay dense."""
    if columns % BLOCK:
        _warn_unquantized(columns)
        return None
    # The head is the sensitive tensor: alone in Q4_0 it costs twice the KL of the whole body.
    return Q8_0 if name in BY_TOKEN or name in outliers.readers or name in outliers.deciders else quant


def outliers_of(checkpoint: Checkpoint) -> Outliers:
    if not checkpoint.config.family.has_layer_norm:
        return _NONE
    roles = {SELF_ATTENTION: "qkv", CROSS_ATTENTION: "q", FEED_FORWARD: checkpoint.feed_forward_inputs}
    norms = {sublayer: x for stack in checkpoint.stacks for sublayer, x in checkpoint.norms(stack).of_inputs.items()}
    readers = {sublayer for sublayer, norm in norms.items() if norm and _has_outlier(checkpoint, norm)}
    if checkpoint.config.family.is_post_norm:
        # The norm's result is the residual, so the next sublayer gets the column too. Only a decoder minds.
        readers |= {after for x, after in pairwise(norms) if x in readers and x.stack == "decoder"}
    first, name = Sublayer("decoder", 0, SELF_ATTENTION), checkpoint.naming.weight
    return Outliers(
        frozenset(name(sublayer, role) for sublayer in readers for role in roles[sublayer.kind]),
        frozenset(name(first, role) for role in "qkvo" if any(x.stack == "decoder" for x in readers)),
    )


def _has_outlier(checkpoint: Checkpoint, norm: str) -> bool:
    gains, biases = (checkpoint.table(name).abs() for name in (norm, bias_of(norm)))
    return bool((gains + biases).max() > _OUTLIER * gains.median())


@cache
def _warn_unquantized(columns: int) -> None:
    log.warning("Matrices with %d columns stay unquantized: a row must be whole blocks of %d", columns, BLOCK)

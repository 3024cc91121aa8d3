"""Which matrices of a quantized model need more bits than the rest. It is told from the weights alone."""

import logging
from collections.abc import Collection
from functools import cache

from pentode.formats import BLOCK, Q8_0, WritableFormat
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.names import BY_TOKEN, CROSS_ATTENTION, FEED_FORWARD, SELF_ATTENTION, bias_of

log = logging.getLogger("pentode")

# A column's gain and bias together, over the median gain. In bart-large-cnn, five of the decoder's 36 norms pass it.
_OUTLIER = 8


def quantized_format(
    name: str, columns: int, quant: WritableFormat, with_outliers: Collection[str] = ()
) -> WritableFormat | None:
    """Of one matrix in a model that is quantized to `quant`. None if it must stay dense."""
    if columns % BLOCK:
        _warn_unquantized(columns)
        return None
    # The head is the sensitive tensor: alone in Q4_0 it costs twice the KL of the whole body.
    return Q8_0 if name in BY_TOKEN or name in with_outliers else quant


def with_outliers(checkpoint: Checkpoint) -> frozenset[str]:
    """The decoder's matrices that read a LayerNorm with an outlier column.

    At BART's first positions, such a column is 400 times the others. It multiplies the rounding error of its weights,
    and an 8-bit block of the input that holds it loses its other values.
    """
    if not (checkpoint.config.family.has_layer_norm and checkpoint.has_decoder):
        return frozenset()
    readers = {SELF_ATTENTION: "qkv", CROSS_ATTENTION: "q", FEED_FORWARD: checkpoint.feed_forward_inputs}
    return frozenset(
        checkpoint.naming.weight(sublayer, role)
        for sublayer, norm in checkpoint.norms("decoder").of_inputs.items()
        if norm and _has_outlier(checkpoint, norm)
        for role in readers[sublayer.kind]
    )


def _has_outlier(checkpoint: Checkpoint, norm: str) -> bool:
    gains, biases = (checkpoint.table(name).abs() for name in (norm, bias_of(norm)))
    return bool((gains + biases).max() > _OUTLIER * gains.median())


@cache
def _warn_unquantized(columns: int) -> None:
    log.warning("Matrices with %d columns stay unquantized: a row must be whole blocks of %d", columns, BLOCK)

"""From a stock model to one that computes with rounded weights."""

from typing import TypeVar

from torch.nn import Linear, Module

from pentode.core.errors import ModelError
from pentode.formats import BLOCK, FORMATS, named_format
from pentode.qat.layers import Rounded, RoundedEmbedding, RoundedLinear
from pentode.qat.naming import matrix_layers
from pentode.runtime.in_memory import unwrapped
from pentode.runtime.models.precision import quantized_format

M = TypeVar("M", bound=Module)


def prepare(model: M, quant: str) -> M:
    """Make a transformers T5, mT5 or UMT5 compute with the weights that a GGUF in `quant` would hold. In place.

    The parameters and the `state_dict` stay as they are. A second call changes the format, and takes in new layers.
    """
    block_format = named_format(quant, FORMATS, "prepare")
    chosen = [
        (layer, stored_as)
        for name, layer in matrix_layers(unwrapped(model))
        if (stored_as := quantized_format(name, layer.weight.shape[1], block_format))
    ]
    if not chosen:
        raise ModelError(f"no matrix of this model can be quantized: none has rows of whole blocks of {BLOCK}")
    for layer, stored_as in chosen:
        if not isinstance(layer, Rounded):
            layer.__class__ = RoundedLinear if isinstance(layer, Linear) else RoundedEmbedding
        assert isinstance(layer, Rounded)
        layer.format = stored_as.name
    return model

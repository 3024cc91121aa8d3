"""From a prepared model to a GGUF."""

import logging
import os

from torch import Tensor
from torch.nn import Module

from pentode.core.errors import ModelError
from pentode.formats import FORMATS, WritableFormat
from pentode.qat.layers import Rounded
from pentode.qat.naming import matrix_layers
from pentode.qat.ranks import on_first_rank
from pentode.runtime.files.tokenizer import open_tokenizer
from pentode.runtime.in_memory import assets_of, checkpoint_of, own_tokenizer, unwrapped
from pentode.runtime.models.precision import quantized_format
from pentode.runtime.quantize.convert import write_quantized
from pentode.runtime.saving import gguf_path

log = logging.getLogger("pentode")


def export(model: Module, path: str | os.PathLike[str], *, tokenizer: object = None) -> None:
    """Write the codes and scales that a prepared model computes with, as a GGUF. The model is left as it is.

    `tokenizer` is a tokenizer, a folder or a hub id; the default is that of the checkpoint that the model came from.
    Among many processes only rank 0 writes, but under FSDP2 all must call this.
    """
    model = unwrapped(model)
    quant = _prepared_format(model)

    def write(weights: dict[str, Tensor]) -> None:
        target, checkpoint = gguf_path(path), checkpoint_of(model, weights)
        text_codec = own_tokenizer(model) if tokenizer is None else open_tokenizer(tokenizer)
        if text_codec is None:
            log.warning("Writing no tokenizer, so the file will take ids and not text: give export one as tokenizer=")
        if checkpoint.config.scales_output is False:
            checkpoint.warn_if_headless()
        write_quantized(target, checkpoint, assets_of(model, text_codec), quant, {}, lambda: None)

    on_first_rank(model, write)


def _prepared_format(model: Module) -> WritableFormat:
    """The one in which the file would round every matrix as its layer does."""
    layers = matrix_layers(model)
    used = [FORMATS[layer.format] if isinstance(layer, Rounded) else None for _, layer in layers]
    if not any(used):
        raise ModelError('the model is not prepared: call pentode.qat.prepare(model, "q4_0") before training it')
    for quant in FORMATS.values():
        if used == [quantized_format(name, layer.weight.shape[1], quant) for name, layer in layers]:
            return quant
    raise ModelError("layers have been replaced since the model was prepared: call pentode.qat.prepare again")

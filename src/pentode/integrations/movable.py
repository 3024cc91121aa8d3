"""An encoder whose weights can change device and dtype, which a Model's cannot."""

import logging
import os

import torch

from pentode.backends.select import backend_for
from pentode.formats import FORMATS, named_format
from pentode.model.load import model_of
from pentode.model.model import Model
from pentode.model.opening import open_checkpoint
from pentode.t5.checkpoint import Checkpoint

log = logging.getLogger("pentode")


class MovableEncoder:
    """It holds at most one copy of the weights, and makes each from the checkpoint.

    The checkpoint stays mapped. Opening it again by name could find another file, or none.
    """

    def __init__(self, source: str | os.PathLike[str], quant: str | None) -> None:
        self._quant = None if quant is None else named_format(quant, FORMATS)
        whole, self._tokenizer = open_checkpoint(source)
        tensors = {name: tensor for name, tensor in whole.tensors.items() if not name.startswith("decoder.")}
        self.checkpoint = Checkpoint(whole.config, tensors, whole.where, whole.release)
        self._model: Model | None = None
        self._place: tuple[torch.device, torch.dtype] | None = None
        self._loads = 0

    def model_at(self, device: torch.device, dtype: torch.dtype) -> Model:
        self.free_unless_at(device, dtype)
        if self._model is None:
            self._loads += 1
            if self._quant and self._loads == 2:
                log.warning(
                    "Each move quantises %s again, which is slow: write a GGUF with `pentode quantize` and load that",
                    self.checkpoint.where,
                )
            self._model = model_of(self.checkpoint, self._tokenizer, backend_for(device), self._quant, dtype)
            self._place = device, dtype
        return self._model

    def free_unless_at(self, device: torch.device, dtype: torch.dtype) -> None:
        if self._place != (device, dtype):
            self._model = self._place = None

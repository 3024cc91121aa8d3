"""An encoder whose weights can change device and dtype, which a Model's cannot."""

import logging
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from pentode.backends.select import backend_for, resolve_device
from pentode.core.errors import ModelError
from pentode.core.facts import require_float
from pentode.formats import WritableFormat
from pentode.runtime.files.stored import data_of
from pentode.runtime.load import model_of
from pentode.runtime.model import Model
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.opening import Opened

log = logging.getLogger("pentode")


class MovableEncoder(torch.nn.Module):
    """It holds at most one copy of the weights, and makes each from the checkpoint.

    PyTorch, transformers and accelerate find and change a module's device and dtype through its parameters. So it has
    one, `placement`, and the weights follow that. The checkpoint stays mapped: opening it again by name could find
    another file, or none.
    """

    def __init__(self, opened: Opened, quant: WritableFormat | None, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self._quant = quant
        whole, self._assets = opened
        tensors = {name: tensor for name, tensor in whole.tensors.items() if not name.startswith("decoder.")}
        self.checkpoint = Checkpoint(whole.config, tensors, whole.where, whole.release)
        self.placement = torch.nn.Parameter(torch.zeros(1, device=device, dtype=dtype), requires_grad=False)
        self._model: Model | None = None
        self._place: tuple[torch.device, torch.dtype] | None = None
        self._loads, self._sample = 0, _sample_of(self.checkpoint)
        self.model()

    def model(self) -> Model:
        self._free_if_moved()
        if self._model is None:
            if self._loads and _sample_of(self.checkpoint) != self._sample:
                raise ModelError(f"{self.checkpoint.where} was overwritten while its encoder lived: load it again")
            self._loads += 1
            if self._quant and self._loads == 2:
                log.warning(
                    "Each move quantizes %s again, which is slow: write a GGUF with `pentode quantize` and load that",
                    self.checkpoint.where,
                )
            device, dtype = self._place = self.placement.device, self.placement.dtype
            # Sequential offloading leaves the parameter on the meta device.
            backend = backend_for(resolve_device("cpu" if device.type == "meta" else device))
            self._model = model_of(self.checkpoint, self._assets, backend, self._quant, dtype)
        return self._model

    def forward(self, ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        return self.model().encode(ids, attention_mask)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        finally:
            # The hooks of sequential and group offloading move the parameter around `forward`, without calling `to`.
            self._free_if_moved()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move and cast comes through here: `to`, `cuda`, `half` and the rest."""
        require_float("T5Encoder's dtype", fn(self.placement).dtype)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._free_if_moved()
        # Offloading parks the encoder on the CPU after every image and never runs it there, so that waits for a call.
        if self.placement.device.type not in ("cpu", "meta"):
            self.model()
        return self

    def _free_if_moved(self) -> None:
        if self._place != (self.placement.device, self.placement.dtype):
            self._model = self._place = None


def _sample_of(checkpoint: Checkpoint) -> list[bytes]:
    """The start of each tensor. A mapping shows whatever is written into its file."""
    starts = (data_of(stored).flatten()[:64] for stored in checkpoint.tensors.values())
    return [start.contiguous().view(torch.uint8).numpy().tobytes() for start in starts]

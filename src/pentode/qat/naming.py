"""A transformers model as a checkpoint: its config, its tensors' names and the layers that hold its matrices."""

from typing import Any

import torch
from torch.nn import Embedding, Linear

from pentode.core.errors import ModelError
from pentode.qat.layers import Rounded
from pentode.runtime.in_memory import WRAPPED, title
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.config import parse_config
from pentode.runtime.models.families.t5 import T5, require_t5
from pentode.runtime.models.names import EMBEDDING, EMBEDDING_ALIASES


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPED)


def matrix_layers(model: Any) -> list[tuple[str, Linear | Embedding]]:
    """Each with its matrix's name in a checkpoint. A model that no GGUF could hold is refused, from its shapes."""
    if any(hasattr(module, "base_layer") or hasattr(module, "modules_to_save") for module in model.modules()):
        raise ModelError("a GGUF has no place for PEFT's adapters: merge them first, with merge_and_unload()")
    config, layers = parse_config(model.config.to_dict(), {}, title(model)), []
    require_t5(config, "pentode.qat", title(model))
    for path, layer in model.named_modules():
        name = _name_in_file(f"{path}.weight")
        if isinstance(layer, Linear | Embedding) and not T5.names.is_table(name):
            _require_plain(name, layer)
            layers.append((name, layer))
    shapes = {_name_in_file(name): torch.empty(x.shape, device="meta") for name, x in model.named_parameters()}
    Checkpoint(config, shapes, title(model))
    return layers


def _name_in_file(name: str) -> str:
    return EMBEDDING if plain_name(name) in EMBEDDING_ALIASES else plain_name(name)


def _require_plain(name: str, layer: Linear | Embedding) -> None:
    if isinstance(layer, Rounded):
        return
    if type(layer) not in (Linear, Embedding) or not layer.weight.is_floating_point():
        cure = "train a float model, and prepare it before anything wraps or shards single layers"
        raise ModelError(f"{name} is in a {type(layer).__name__}, which cannot be rounded: {cure}")
    if "forward" in vars(layer):
        raise ModelError(f"the layer of {name} has had its forward replaced: load the model without a device_map")

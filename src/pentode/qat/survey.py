"""A transformers model as a checkpoint: its config, its tensors' names and the layers that hold its matrices."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel, Embedding, Linear, Module
from torch.nn.parallel import DistributedDataParallel

from pentode.core.errors import ArgumentTypeError, ModelError
from pentode.qat.layers import Rounded
from pentode.t5.checkpoint import EMBEDDING, EMBEDDING_ALIASES, Checkpoint, is_table
from pentode.t5.config import parse_config

_WRAPPED = "_orig_mod", "_checkpoint_wrapped_module"  # where torch.compile and checkpoint_wrapper keep a module


def unwrapped(model: object) -> Module:
    while isinstance(model, DataParallel | DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = getattr(model, "_orig_mod", None) or model.module  # type: ignore[attr-defined]
    if not (isinstance(model, Module) and hasattr(getattr(model, "config", None), "to_dict")):
        raise ArgumentTypeError(f"the model must be a T5, mT5 or UMT5 of transformers, not {type(model).__name__}")
    return model


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def checkpoint_of(model: Any, tensors: Mapping[str, Tensor]) -> Checkpoint:
    generation, where = getattr(model, "generation_config", None), f"this {type(model).__name__}"
    config = parse_config(model.config.to_dict(), generation.to_diff_dict() if generation else {}, where)
    return Checkpoint(config, tensors, where)


def matrix_layers(model: Module) -> list[tuple[str, Linear | Embedding]]:
    """Each with its matrix's name in a checkpoint. A model that no GGUF could hold is refused, from its shapes."""
    if any(hasattr(module, "base_layer") or hasattr(module, "modules_to_save") for module in model.modules()):
        raise ModelError("a GGUF has no place for PEFT's adapters: merge them first, with merge_and_unload()")
    parse_config(model.config.to_dict(), {}, f"this {type(model).__name__}")  # type: ignore[operator, union-attr]
    layers = []
    for path, layer in model.named_modules():
        name = plain_name(f"{path}.weight")
        if isinstance(layer, Linear | Embedding) and not is_table(name):
            _require_plain(name, layer)
            layers.append((EMBEDDING if name in EMBEDDING_ALIASES else name, layer))
    outline = {plain_name(name): torch.empty(x.shape, device="meta") for name, x in model.named_parameters()}
    checkpoint_of(model, {EMBEDDING if name in EMBEDDING_ALIASES else name: x for name, x in outline.items()})
    return layers


def _require_plain(name: str, layer: Linear | Embedding) -> None:
    if isinstance(layer, Rounded):
        return
    if type(layer) not in (Linear, Embedding) or not layer.weight.is_floating_point():
        cure = "prepare the float model, before anything packs, parametrises or shards single layers"
        raise ModelError(f"{name} is in a {type(layer).__name__}, which cannot be rounded: {cure}")
    if "forward" in vars(layer):
        raise ModelError(f"the layer of {name} has had its forward replaced: load the model without a device_map")

"""A transformers or PEFT model as a checkpoint: a copy of the weights that its forward pass would use."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from pentode.core.errors import ArgumentTypeError, ModelError, ModelNotFoundError
from pentode.core.torch_private import CHECKPOINTED_MODULE, COMPILED_MODULE, submodules
from pentode.formats import GGML_FORMATS
from pentode.runtime.files.assets import Assets
from pentode.runtime.files.locate import locate
from pentode.runtime.files.peft_adapter import MERGE_IN_PEFT, Lora
from pentode.runtime.files.stored import Blocks, Stored
from pentode.runtime.files.tokenizer import Tokenizer, find_tokenizer
from pentode.runtime.generation_config import settings_in
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.config import parse_config
from pentode.runtime.models.names import LOGITS_BIAS

WRAPPED = COMPILED_MODULE, CHECKPOINTED_MODULE


def open_in_memory(model: Any, tokenizer: Tokenizer | None) -> tuple[Checkpoint, Assets]:
    model = unwrapped(model)
    if hasattr(model, "get_base_model"):
        if (kind := model.active_peft_config.peft_type) != "LORA":
            raise ModelError(f"{title(model)} has an adapter of the type {kind.value}, and Pentode merges only LORA")
        model = unwrapped(model.get_base_model())
    parse_config(model.config.to_dict(), {}, title(model))  # to refuse another kind of model before it is copied
    if not hasattr(getattr(model, "base_model", model), "encoder"):  # a lone stack, or a SentenceTransformer
        raise ArgumentTypeError(f"{title(model)} is no whole model or T5EncoderModel: give one, or the folder it saves")
    with torch.no_grad():
        checkpoint = checkpoint_of(model, dict(_Weights().of(model, "")))
    return checkpoint, assets_of(model, tokenizer or own_tokenizer(model))


def unwrapped(model: Any) -> Any:
    if isinstance(model, DataParallel | DistributedDataParallel):
        return unwrapped(model.module)
    if isinstance(model, Module) and COMPILED_MODULE in submodules(model):
        return unwrapped(submodules(model)[COMPILED_MODULE])
    if not (isinstance(model, Module) and hasattr(getattr(model, "config", None), "to_dict")):
        raise ArgumentTypeError(f"the model must be one of transformers', not {type(model).__name__}")
    return model


def checkpoint_of(model: Any, tensors: Mapping[str, Stored]) -> Checkpoint:
    return Checkpoint(
        parse_config(model.config.to_dict(), _generation_config(model), title(model)), tensors, title(model)
    )


def assets_of(model: Any, tokenizer: Tokenizer | None) -> Assets:
    return Assets(tokenizer, settings_in(_generation_config(model)))


def own_tokenizer(model: Any) -> Tokenizer | None:
    """That of the checkpoint that the model was loaded from, unless the model has gained tokens since."""
    with suppress(ModelNotFoundError):
        folder = locate(getattr(model, "name_or_path", "")).folder
        tokenizer, rows = find_tokenizer(folder), model.config.vocab_size
        # T5 has spare rows, so resizing its embedding for a few added tokens makes it smaller.
        if tokenizer and (rows == folder.settings("config.json").get("vocab_size", rows) or tokenizer.covers(rows)):
            return tokenizer
    return None


def title(model: Module) -> str:
    return f"this {type(model).__name__}"


def _generation_config(model: Any) -> dict[str, Any]:
    return model.generation_config.to_diff_dict() if getattr(model, "generation_config", None) else {}


class _Weights:
    """Copies them to the host, since the model may train on while its copy answers."""

    def __init__(self) -> None:
        self._copies: dict[int, Stored] = {}  # by the parameter's id, so that tied ones stay one

    def of(self, module: Any, path: str) -> Iterator[tuple[str, Stored]]:
        if hasattr(module, "original_module"):
            yield from self.of(_chosen_copy(module, path), path)
        elif hasattr(module, "base_layer"):
            own = dict(self.of(module.base_layer, path))
            yield from (own | {f"{path}weight": _adapted(module, own, path)}).items()
        elif hasattr(module, "rounded_weight"):  # as pentode.qat prepares a layer
            yield f"{path}weight", module.rounded_weight().cpu()
        else:
            buffers = [(name, x) for name, x in module.named_buffers(recurse=False) if name == LOGITS_BIAS]
            for name, parameter in (*module.named_parameters(recurse=False), *buffers):
                yield path + name, self._copy(parameter, path + name)
            for name, child in module.named_children():
                yield from self.of(child, path if name in WRAPPED else f"{path}{name}.")

    def _copy(self, parameter: Any, name: str) -> Stored:
        if parameter.is_meta or hasattr(parameter, "placements"):
            raise ModelError(f"{name} is offloaded, sharded or on the meta device: save the model, and load its folder")
        if id(parameter) not in self._copies:
            self._copies[id(parameter)] = _on_host(parameter.detach())
        return self._copies[id(parameter)]


def _adapted(layer: Any, base: Mapping[str, Stored], path: str) -> Stored:
    if not hasattr(layer, "lora_A") or hasattr(layer, "lora_E"):
        raise ModelError(f"{path[:-1]} is in a {type(layer).__module__} layer, which is not a LoRA: {MERGE_IN_PEFT}")
    weight = base[f"{path}weight"]
    if layer.merged or layer.disable_adapters:
        if layer.merged and layer.disable_adapters:
            raise ModelError(f"{path[:-1]} has a merged adapter that is disabled: call unmerge_adapter first")
        return weight
    names = [name for name in layer.active_adapters if name in layer.lora_A or name in layer.lora_embedding_A]
    for name in names:
        weight = _lora(layer, name, path, is_alone=len(names) == 1).merged_into(weight, f"{path}weight")
    return weight


def _on_host(weight: Any) -> Stored:
    from pentode.ops.packed import PackedTensor  # which other loads need not wait for

    if not isinstance(weight, PackedTensor):
        return Tensor.to(weight, "cpu", copy=True)
    if weight.format in GGML_FORMATS:
        return Blocks(weight.to_bytes().to("cpu", copy=True), GGML_FORMATS[weight.format])
    return weight.dequantize().cpu()


def _chosen_copy(wrapper: Any, path: str) -> Module:
    """Of PEFT's modules_to_save."""
    if "modules_to_save" not in submodules(wrapper):
        raise ModelError(
            f"{path[:-1]} is in PEFT's {type(wrapper).__name__}, which Pentode cannot merge: {MERGE_IN_PEFT}"
        )
    copies = [wrapper.modules_to_save[name] for name in wrapper.active_adapters if name in wrapper.modules_to_save]
    chosen: Module = copies[0] if copies and not wrapper.disable_adapters else wrapper.original_module
    return chosen


def _lora(layer: Any, name: str, path: str, is_alone: bool) -> Lora:
    variant = layer.lora_variant.get(name)
    is_dora = type(variant).__name__.startswith("Dora")
    if (variant and not (is_dora and is_alone)) or layer.lora_bias.get(name):
        what = type(variant).__name__ + " beside another adapter" * is_dora if variant else "lora_bias"
        raise ModelError(f"{path[:-1]} has a LoRA with {what}, which Pentode cannot merge: {MERGE_IN_PEFT}")
    magnitudes = layer.lora_magnitude_vector[name].weight if is_dora else None
    if name in layer.lora_embedding_A:
        return Lora(layer.lora_embedding_A[name], layer.lora_embedding_B[name], layer.scaling[name], magnitudes, True)
    return Lora(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name], magnitudes)

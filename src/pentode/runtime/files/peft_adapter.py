"""A LoRA adapter, as PEFT saves it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pentode.core.errors import ModelError, first_line, some_of
from pentode.runtime.files.source import Source, read_json
from pentode.runtime.files.stored import Merged, Stored, floats
from pentode.runtime.files.tensors import Tensors, find_weights, read_tensors

CONFIG = "adapter_config.json"
MERGE_IN_PEFT = "merge it with PEFT's merge_and_unload, and load the result"

_APPLIED = {"peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights", "modules_to_save"}
# These matter only to training, or the tensors show what they did. Any other field that is set is refused.
_IMPLIED = {
    *("r", "rank_pattern", "use_dora", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "fan_in_fan_out", "lora_dropout", "inference_mode", "task_type", "auto_mapping"),
    *("base_model_name_or_path", "revision", "peft_version", "runtime_config", "eva_config", "qalora_group_size"),
    *("megatron_config", "megatron_core", "merge_weights"),
}
_PLAIN_STARTS = None, True, False, "gaussian", "eva", "orthogonal"  # the others, such as PiSSA, rewrite the base model
_KEY = re.compile(
    r"(base_model\.model\.)?(?P<module>.+?)(\.(?P<base>base_layer|original_module)|\.modules_to_save)?"
    r"(\.(?P<part>lora_\w+)(\.weight)?|\.(?P<kind>weight|bias))"
)


@dataclass(frozen=True)
class Lora:
    """Of one layer, with the shapes that PEFT gives it. An embedding's is for its transpose."""

    a: Tensor
    b: Tensor
    scale: float
    magnitudes: Tensor | None = None
    is_for_embedding: bool = False

    def merged_into(self, base: Stored, name: str) -> Stored:
        down, up = (factor.detach().cpu().float() for factor in (self.a, self.b))
        magnitudes = None if self.magnitudes is None else self.magnitudes.detach().cpu().float().flatten()
        if self.is_for_embedding:
            base = floats(base).T
        fits = down.dim() == up.dim() == 2 and up.shape[1] == len(down) and (len(up), down.shape[1]) == base.shape
        if not fits or (magnitudes is not None and len(magnitudes) != len(up)):
            raise ModelError(
                f"the LoRA of {name} is {list(up.shape)} by {list(down.shape)}, and the matrix is {list(base.shape)}: "
                "the adapter is for another model"
            )
        merged = Merged(base, up * self.scale, down, magnitudes)
        return floats(merged).T.contiguous() if self.is_for_embedding else merged


@dataclass(frozen=True)
class Adapter:
    """Its tables are by the name of the weight that an entry changes."""

    where: str
    loras: dict[str, Lora]
    copies: dict[str, Tensor]  # of modules_to_save: each stands in for one module's weight, and for none tied to it
    base_weights: dict[str, Tensor]  # PEFT saves the base model's own embedding and head if they may have been resized


def read_adapter(source: Source) -> Adapter:
    config = read_json(source.require(CONFIG))
    _require_plain_lora(config, source.name)
    if not (path := find_weights(source, "adapter_model", "adapter_model")):
        raise source.lacks("adapter_model.safetensors or adapter_model.bin")
    parts: dict[str, Tensors] = {}
    copies, base_weights, strays = Tensors(), Tensors(), []
    for key, tensor in read_tensors(source, path).items():
        if not (found := _KEY.fullmatch(key)):
            strays.append(key)
        elif found["part"]:
            parts.setdefault(found["module"], {})[found["part"]] = tensor
        else:
            is_copy = any(f"{saved}." in f"{found['module']}." for saved in config.get("modules_to_save") or ())
            (copies if is_copy and not found["base"] else base_weights)[f"{found['module']}.{found['kind']}"] = tensor
    if strays or not (parts or copies):
        raise ModelError(f"{path} holds {some_of(strays) or 'no LoRA'}, which Pentode cannot merge: {MERGE_IN_PEFT}")
    loras = {f"{module}.weight": _lora(module, held, config, source.name) for module, held in parts.items()}
    return Adapter(source.name, loras, copies, base_weights)


def _require_plain_lora(config: Mapping[str, Any], where: str) -> None:
    if config.get("peft_type") != "LORA":
        raise ModelError(
            f"{where} holds an adapter of the type {config.get('peft_type')}, and Pentode merges only LORA"
        )
    refused = [name for name, value in config.items() if value and name not in _APPLIED | _IMPLIED]
    if config.get("init_lora_weights") not in _PLAIN_STARTS:
        refused.insert(0, f"init_lora_weights={config['init_lora_weights']!r}")
    if refused:
        raise ModelError(f"{where} holds a LoRA with {some_of(refused)}, which Pentode cannot merge: {MERGE_IN_PEFT}")
    if not isinstance(config.get("modules_to_save") or [], list):
        raise ModelError(f"{where}: modules_to_save must be a list of names")


def _lora(module: str, parts: dict[str, Tensor], config: Mapping[str, Any], where: str) -> Lora:
    is_for_embedding = "lora_embedding_A" in parts
    a, b = ("lora_embedding_A", "lora_embedding_B") if is_for_embedding else ("lora_A", "lora_B")
    wanted = {a, b, "lora_magnitude_vector"} if config.get("use_dora") else {a, b}
    if parts.keys() != wanted or not parts[a].numel() or parts[a].dim() != 2:
        raise ModelError(f"{where} has {', '.join(sorted(parts))} for {module}, and needs {', '.join(sorted(wanted))}")
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        rank = len(parts[a])
        scale = next(alphas, config.get("lora_alpha", 8)) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (AttributeError, TypeError, re.error) as error:
        raise ModelError(f"{where}: lora_alpha or alpha_pattern is not valid ({first_line(error)})") from None
    return Lora(parts[a], parts[b], scale, parts.get("lora_magnitude_vector"), is_for_embedding)

"""The files of a sentence-transformers model, gathered into one value that a GGUF can carry.

They are judged only when vectors are asked for, so a module that Pentode lacks does not keep the encoder from loading.
"""

import base64
import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from pentode.core.errors import ModelError
from pentode.runtime.files.source import Source, damaged, read_json
from pentode.runtime.files.tensors import read_tensors

_LIBRARY = "sentence_transformers."
_WITH_WEIGHTS = "Dense", "LayerNorm"
_MODEL_SETTINGS = "prompts", "default_prompt_name", "truncate_dim", "model_type"


class Module(NamedTuple):
    kind: str  # the class's name if it is the library's own, and otherwise its whole path
    config: dict[str, Any]
    weights: dict[str, Tensor]


@dataclass(frozen=True)
class SentenceModules:
    modules: list[Module]  # in the order that they run, from the transformer on
    settings: dict[str, Any]  # from config_sentence_transformers.json

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()

    def to_json(self) -> str:
        modules = [
            (kind, config, base64.b64encode(safetensors.torch.save(weights)).decode())
            for kind, config, weights in self.modules
        ]
        return json.dumps({"modules": modules, "settings": self.settings}, sort_keys=True)

    @classmethod
    def from_json(cls, text: str, where: str) -> "SentenceModules":
        try:
            stored = json.loads(text)
            modules = [
                Module(str(kind), dict(config), safetensors.torch.load(base64.b64decode(weights)))
                for kind, config, weights in stored["modules"]
            ]
            return cls(modules, dict(stored["settings"]))
        except Exception as error:  # damage raises whatever it leads to
            raise damaged(where, error) from None


def transformer_folder(source: Source) -> Source:
    """Early releases of the library gave it one of its own."""
    return next((folder for _, folder in _listed(source)), source)


def read_sentence_modules(source: Source) -> SentenceModules | None:
    if not (listed := _listed(source)):
        return None
    settings = source.settings("config_sentence_transformers.json")
    return SentenceModules(
        [_module(*entry) for entry in listed], {name: settings.get(name) for name in _MODEL_SETTINGS}
    )


def _listed(source: Source) -> list[tuple[str, Source]]:
    entries = read_json(path, list) if (path := source.find("modules.json")) else []
    if not all(
        isinstance(x, dict) and isinstance(x.get("type"), str) and isinstance(x.get("path"), str) for x in entries
    ):
        raise ModelError(f"{path} needs a type and a path for each module")
    return [(_kind(entry["type"]), source.subfolder(entry["path"])) for entry in entries]


def _kind(path: str) -> str:
    return path.rpartition(".")[2] if path.startswith(_LIBRARY) else path


def _module(kind: str, folder: Source) -> Module:
    if kind == "Transformer":
        config = folder.settings("sentence_bert_config.json")
        if config.get("max_seq_length") is None:
            config["max_seq_length"] = folder.settings("tokenizer_config.json").get("model_max_length")
        return Module(kind, config, {})
    if kind in _WITH_WEIGHTS:
        weights = {name: x.clone().contiguous() for name, x in read_tensors(folder).items()}  # the file may be replaced
        return Module(kind, read_json(folder.require("config.json")), weights)
    return Module(
        kind, read_json(folder.require("config.json")) if kind == "Pooling" else folder.settings("config.json"), {}
    )

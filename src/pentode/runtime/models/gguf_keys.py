"""The metadata that every GGUF of Pentode's has, whatever its architecture."""

import json
from collections.abc import Mapping
from typing import Any

from pentode.runtime.files.assets import Assets
from pentode.runtime.files.gguf import Gguf
from pentode.runtime.files.gguf_writer import Metadata, Pending
from pentode.runtime.files.sentence_modules import SentenceModules
from pentode.runtime.files.source import damaged
from pentode.runtime.files.tokenizer import Tokenizer
from pentode.runtime.models.spec import Config

# From version 1, the scale of a T5's tied head is part of the decoder's last norm, where llama.cpp applies it too.
VERSION_KEY, VERSION = "pentode.version", 1
GENERATION_KEY, _SENTENCE_MODULES_KEY = "pentode.generation_config", "pentode.sentence_modules"  # both JSON

# A file is named after the first that it holds.
_FILE_TYPES = {"q3_k": 12, "q4_0": 2, "q4_1": 3, "q4_k": 15, "q5_k": 17, "q5_0": 8, "q5_1": 9, "q6_k": 18, "q8_0": 7}
_FILE_TYPES |= {"bf16": 32, "f16": 1, "f32": 0}


def format_keys(tensors: Mapping[str, Pending]) -> Metadata:
    kinds = {pending.kind for pending in tensors.values()}
    file_type = next(number for kind, number in _FILE_TYPES.items() if kind in kinds)
    return {"general.file_type": file_type, "general.quantization_version": 2}


def tokenizer_keys(tokenizer: Tokenizer | None, config: Config) -> Metadata:
    keys: Metadata = {"tokenizer.ggml.model": "none", "tokenizer.ggml.eos_token_id": config.end_tokens[0]}
    if 0 <= config.pad_token < config.vocabulary:
        keys["tokenizer.ggml.padding_token_id"] = config.pad_token
    return keys | tokenizer.gguf_keys(config.vocabulary) if tokenizer else keys


def json_key(key: str, content: Mapping[str, Any]) -> Metadata:
    return {key: json.dumps(content, sort_keys=True, default=repr)}


def sentence_keys(assets: Assets) -> Metadata:
    return {_SENTENCE_MODULES_KEY: assets.sentence_modules.to_json()} if assets.sentence_modules else {}


def json_in(file: Gguf, key: str, where: str) -> dict[str, Any]:
    try:
        return dict(json.loads(file.metadata.get(key, "{}")))
    except (ValueError, TypeError, RecursionError) as error:
        raise damaged(where, error) from None


def sentence_modules_in(file: Gguf, where: str) -> SentenceModules | None:
    text = file.metadata.get(_SENTENCE_MODULES_KEY)
    return None if text is None else SentenceModules.from_json(text, where)

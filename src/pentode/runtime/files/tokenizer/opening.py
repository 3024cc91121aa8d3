"""Finds a tokenizer: in a checkpoint's files, in one file, or in an object of transformers or tokenizers."""

import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from torch import Tensor

from pentode.core.errors import ArgumentTypeError, ModelError
from pentode.runtime.files.gguf import is_gguf, read_gguf
from pentode.runtime.files.locate import locate
from pentode.runtime.files.source import Folder, Source, read_bytes, read_json
from pentode.runtime.files.tokenizer.config import TokenizerConfig
from pentode.runtime.files.tokenizer.families import (
    MARIAN,
    SOURCE_SPM,
    TARGET_SPM,
    Family,
    converted_parts,
    family_of,
    m2m100_parts,
    marian_parts,
    ordered_parts,
)
from pentode.runtime.files.tokenizer.from_gguf import gguf_parts, has_tokenizer
from pentode.runtime.files.tokenizer.from_json import json_parts
from pentode.runtime.files.tokenizer.pipeline import byt5_parts, roberta_parts
from pentode.runtime.files.tokenizer.spiece import T5_CLASSES, USUAL_SENTINELS, t5_parts
from pentode.runtime.files.tokenizer.spiece_model import ModelProto, parsed_model
from pentode.runtime.files.tokenizer.tokenizer import Tokenizer, blaming

FILENAMES = "tokenizer.json, SentencePiece model or vocab.json with merges.txt"
_NEVER_ALONE = "vocab.json", "merges.txt", "target_vocab.json", SOURCE_SPM, TARGET_SPM
_BYT5 = "ByT5Tokenizer"
# Without a tokenizer.json, the class decides what a vocabulary's file means. These name none in particular.
_ANY_CLASS = "", "PreTrainedTokenizer", "TokenizersBackend"
# A transformers tokenizer's attributes that save_pretrained may leave out.
_ATTRIBUTES = "clean_up_tokenization_spaces", "truncation_side", "split_special_tokens", "src_lang", "tgt_lang"


def open_tokenizer(given: object) -> Tokenizer:
    """From a hub id, a folder, the file itself, or a tokenizer of transformers or of the tokenizers library."""
    if not isinstance(given, str | os.PathLike):
        return _from_object(given)
    source, path, _ = locate(given)
    return _from_file(path, source) if path else _from_folder(source)


def find_tokenizer(source: Source) -> Tokenizer | None:
    return _from_source(source, TokenizerConfig.read(source))


def embedded_tokenizer(spiece: Tensor, path: Path) -> Tokenizer:
    with blaming(path):
        model = parsed_model(spiece.numpy().tobytes())
        return Tokenizer(t5_parts(model, TokenizerConfig(path), {}, USUAL_SENTINELS), path)


def gguf_tokenizer(metadata: Mapping[str, Any], path: Path) -> Tokenizer | None:
    """It is built only if text is used: UMT5's is large, and a diffusion pipeline brings its own."""
    return Tokenizer(partial(gguf_parts, metadata, path), path) if has_tokenizer(metadata) else None


def _from_source(source: Source, config: TokenizerConfig) -> Tokenizer | None:
    if config.tokenizer_class == _BYT5:  # which has no vocabulary, so any file of one is a stray
        return _from_bytes(config)
    if family := family_of(source, config):
        return _of_family(family, source, config)
    if path := source.find("tokenizer.json"):
        return _from_json(path, source, config)
    if path := source.find("spiece.model"):
        return _from_spiece(path, config)
    if (path := source.find("vocab.json")) and (merges := source.find("merges.txt")):
        _require_class(config, "RobertaTokenizer", "BartTokenizer")
        with blaming(where := f"{path} or {merges.name}"):
            return Tokenizer(roberta_parts(path, merges, config), where)
    if source.settings("config.json").get("tokenizer_class") == _BYT5:
        return _from_bytes(config)
    return None


def _of_family(family: Family, source: Source, config: TokenizerConfig) -> Tokenizer | None:
    def original() -> ModelProto | None:
        path = source.find(family.filename)
        return family.order(_read_spiece(path), config) if path and family.order else None

    if not family.order and (path := source.find(family.filename)):
        model, vocabulary = _read_spiece(path), read_json(source.require("vocab.json"))
        with blaming(path):
            if family is not MARIAN:
                return Tokenizer(m2m100_parts(model, vocabulary, config), path)
            is_separate = config.get("separate_vocabs", False)
            own = read_json(source.require("target_vocab.json")) if is_separate else vocabulary
            models = model, _read_spiece(source.require(TARGET_SPM))
            return Tokenizer(marian_parts(models, (vocabulary, own), config), path)
    if path := source.find("tokenizer.json"):
        with blaming(path):
            return Tokenizer(converted_parts(family, read_json(path), config, original), path)
    with blaming(where := f"{family.filename} of {config.where}"):
        return Tokenizer(ordered_parts(family, model, config), where) if (model := original()) else None


def _from_folder(source: Source) -> Tokenizer:
    if (tokenizer := find_tokenizer(source)) is None:
        raise source.lacks(FILENAMES)
    return tokenizer


def _from_file(path: Path, beside: Source) -> Tokenizer:
    if is_gguf(path):
        if (tokenizer := gguf_tokenizer(read_gguf(path).metadata, path)) is None:
            raise ModelError(f"{path} holds no tokenizer that Pentode reads")
        return tokenizer
    config = TokenizerConfig.read(beside)
    family = family_of(beside, config)
    if path.name in _NEVER_ALONE or (family and path.name in ("tokenizer.json", family.filename)):
        return _from_folder(beside)
    return _from_spiece(path, config) if path.suffix.lower() == ".model" else _from_json(path, beside, config)


def _from_object(given: Any) -> Tokenizer:
    where = type(given).__name__
    if isinstance(given, tokenizers.Tokenizer):
        return Tokenizer(json_parts(json.loads(given.to_str()), TokenizerConfig(where)), where)
    if hasattr(given, "get_vocab"):
        with tempfile.TemporaryDirectory() as name:
            given.save_pretrained(name)
            saved = TokenizerConfig.read(folder := Folder(Path(name)))
            values = {**saved.values, **{key: x for key in _ATTRIBUTES if (x := getattr(given, key, None)) is not None}}
            if tokenizer := _from_source(folder, replace(saved, where=where, values=values)):
                return tokenizer
        raise ModelError(f"a {where} saves no {FILENAMES}, so Pentode cannot read it")
    raise ArgumentTypeError(f"tokenizer must be a tokenizer, a folder or a hub id, not {where}")


def _from_json(path: Path, beside: Source, config: TokenizerConfig) -> Tokenizer:
    def original() -> ModelProto | None:
        return _read_spiece(found) if (found := beside.find("spiece.model")) else None

    with blaming(path):
        return Tokenizer(json_parts(read_json(path), config, original), path)


def _from_spiece(path: Path, config: TokenizerConfig) -> Tokenizer:
    _require_class(config, *T5_CLASSES)
    with blaming(path):
        return Tokenizer(t5_parts(_read_spiece(path), config, {}, config.extra_ids(USUAL_SENTINELS)), path)


def _from_bytes(config: TokenizerConfig) -> Tokenizer:
    with blaming(config.where):
        return Tokenizer(byt5_parts(config), config.where)


def _read_spiece(path: Path) -> ModelProto:
    with blaming(path):
        return parsed_model(read_bytes(path))


def _require_class(config: TokenizerConfig, *known: str) -> None:
    if config.tokenizer_class not in _ANY_CLASS + known:
        raise config.error(f"Pentode reads the tokenizer_class {config.tokenizer_class} only from a tokenizer.json")

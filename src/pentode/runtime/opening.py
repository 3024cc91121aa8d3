"""From a checkpoint's name, in any of its forms, to its checked tensors and all else that decides its answers."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch.nn import Module

from pentode.core.errors import ArgumentError, ModelError, ModelNotFoundError, some_of
from pentode.runtime.files import peft_adapter
from pentode.runtime.files.assets import Assets
from pentode.runtime.files.float8 import with_scales
from pentode.runtime.files.gguf import is_gguf, read_gguf
from pentode.runtime.files.locate import Location, Name, locate
from pentode.runtime.files.sentence_modules import read_sentence_modules, transformer_folder
from pentode.runtime.files.source import Source, read_json
from pentode.runtime.files.tensors import find_weights, read_file, read_tensors
from pentode.runtime.files.tokenizer import (
    Tokenizer,
    embedded_tokenizer,
    find_tokenizer,
    gguf_tokenizer,
    open_tokenizer,
)
from pentode.runtime.generation_config import require_settings, settings_in
from pentode.runtime.in_memory import open_in_memory
from pentode.runtime.models.adapted import adapted
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.config import parse_config, with_special_ids
from pentode.runtime.models.families.t5 import T5
from pentode.runtime.models.families.t5.lone_encoder import SPIECE, lone_encoder
from pentode.runtime.models.gguf import gguf_checkpoint
from pentode.runtime.models.gguf_keys import GENERATION_KEY, json_in, sentence_modules_in

SAVED_ENCODER = "encoder.gguf"  # in the folder of a pipeline's T5Encoder
_GENERATION_CONFIG = "generation_config.json"
_ENCODER_CLASSES = "T5EncoderModel", "MT5EncoderModel", "UMT5EncoderModel", "T5Encoder"


class Opened(NamedTuple):
    checkpoint: Checkpoint
    assets: Assets


def open_checkpoint(
    source: Name | Module,
    tokenizer: object = None,
    *,
    revision: str | None = None,
    adapter: Name | None = None,
    generation_config: Mapping[str, Any] | None = None,
) -> Opened:
    """The arguments are those of `load`. A part of the checkpoint that one of them replaces is not read."""
    if generation_config is not None:
        require_settings(generation_config)
    given = None if tokenizer is None else open_tokenizer(tokenizer)
    adapter_folder = None if adapter is None else _adapter_folder(locate(adapter))
    if isinstance(source, Module):
        if revision is not None:
            raise ArgumentError("a revision is for a model on the hub, and this one is in memory")
        opened = _with_adapter(Opened(*open_in_memory(source, given)), adapter_folder, given)
    else:
        opened = _open_located(locate(source, revision), adapter_folder, given)
    return (
        opened if generation_config is None else _with_generation_config(opened, generation_config, "generation_config")
    )


def base_of(adapter: Source) -> Location:
    """The model that an adapter's folder names."""
    config = adapter.settings(peft_adapter.CONFIG)
    name, cure = config.get("base_model_name_or_path"), "load the base model, with this as its adapter"
    if not (name and isinstance(name, str)):
        raise ModelError(f"the adapter {adapter.name} does not name its base model: {cure}")
    try:
        return locate(name, None if Path(name).exists() else config.get("revision"))
    except ModelNotFoundError as error:
        raise ModelNotFoundError(f"the adapter {adapter.name} is for {name}, but {error}. Or {cure}.") from None


def _adapter_folder(location: Location) -> Source:
    if location.file and not location.file.name.startswith("adapter_"):
        raise ArgumentError(f"an adapter is a folder with an {peft_adapter.CONFIG}, and {location.file} is a file")
    location.folder.require(peft_adapter.CONFIG)
    return location.folder


def _open_located(location: Location, adapter: Source | None, tokenizer: Tokenizer | None) -> Opened:
    folder, file, _ = location
    if file and file.name.startswith("adapter_"):
        location, file = Location(folder), None
    if (not file or _has_config(location)) and folder.find(peft_adapter.CONFIG):
        adapter = adapter or folder
        if not (file or (folder.find("config.json") and find_weights(folder))):
            location = base_of(folder)
    elif not file and (inner := _parts_of(folder)[0]).find(peft_adapter.CONFIG):  # beside a pipeline's encoder
        adapter = adapter or inner
    tokenizer = tokenizer or (find_tokenizer(adapter) if adapter else None)
    return _with_adapter(_open_base(location, tokenizer), adapter, tokenizer)


def _open_base(location: Location, tokenizer: Tokenizer | None) -> Opened:
    source, file, _ = location
    if file and not _has_config(location):
        return _open_gguf(file, tokenizer) if is_gguf(file) else _open_lone_encoder(file, tokenizer)
    # The small files come first, so that a wrong model is refused before its weights are downloaded.
    files, tokenizer_files = (source, source) if file else _parts_of(source)
    fields = files.settings("config.json")
    generation = files.settings(_GENERATION_CONFIG) if files.find(_GENERATION_CONFIG) else fields
    config = parse_config(fields, generation, files.name) if files.find("config.json") else None
    assets = Assets(
        tokenizer or find_tokenizer(tokenizer_files), settings_in(generation), read_sentence_modules(source)
    )
    if not (config and (weights := file or _named_weights(files, fields) or find_weights(files))):
        lacking = "weights: expected model.safetensors, pytorch_model.bin or shards" if config else "config.json"
        checkpoint, own = _open_gguf(_only_gguf(files, lacking), assets.tokenizer, fields)
        opened = Opened(checkpoint, replace(own, sentence_modules=assets.sentence_modules or own.sentence_modules))
        has_settings = assets.generation or files.find(_GENERATION_CONFIG)
        return _with_generation_config(opened, generation, files.name) if has_settings else opened
    checkpoint = Checkpoint(config, with_scales(read_tensors(files, weights), files.name), files.name)
    if config.family is T5 and config.scales_output is False:
        checkpoint.warn_if_headless()
    return Opened(checkpoint, assets)


def _with_adapter(base: Opened, folder: Source | None, tokenizer: Tokenizer | None) -> Opened:
    """Whatever else lies in the adapter's folder takes the place of the base model's own."""
    if folder is None:
        return base
    checkpoint = adapted(base.checkpoint, peft_adapter.read_adapter(folder))
    inherited, rows = base.assets.tokenizer, checkpoint.config.vocabulary
    if inherited and rows != base.checkpoint.config.vocabulary and not inherited.covers(rows):
        inherited = None  # it would split the tokens that the fine-tune added
    tokenizer = tokenizer or find_tokenizer(folder) or inherited
    opened = Opened(
        checkpoint,
        Assets(tokenizer, base.assets.generation, read_sentence_modules(folder) or base.assets.sentence_modules),
    )
    if not folder.find(_GENERATION_CONFIG):
        return opened
    return _with_generation_config(opened, folder.settings(_GENERATION_CONFIG), folder.name)


def _with_generation_config(opened: Opened, settings: Mapping[str, Any], where: str) -> Opened:
    opened.checkpoint.config = with_special_ids(opened.checkpoint.config, settings, where)
    return opened._replace(assets=replace(opened.assets, generation=settings_in(settings)))


def _open_gguf(path: Path, tokenizer: Tokenizer | None, config: Mapping[str, Any] | None = None) -> Opened:
    file, where = read_gguf(path), str(path)
    checkpoint, settings = gguf_checkpoint(file, where, config), settings_in(json_in(file, GENERATION_KEY, where))
    tokenizer = tokenizer or gguf_tokenizer(file.metadata, path)
    return Opened(checkpoint, Assets(tokenizer, settings, sentence_modules_in(file, where)))


def _open_lone_encoder(path: Path, tokenizer: Tokenizer | None) -> Opened:
    tensors = read_file(path)
    checkpoint, own = lone_encoder(tensors, str(path)), [x for name, x in tensors.items() if name.endswith(SPIECE)]
    return Opened(checkpoint, Assets(tokenizer or (embedded_tokenizer(own[0], path) if len(own) == 1 else None)))


def _has_config(location: Location) -> bool:
    """As model.fp16.safetensors has. Under another name, a file may lie among other models' files."""
    folder, file, _ = location
    is_usual = file is not None and file.name.startswith(("model.", "pytorch_model.")) and not is_gguf(file)
    return is_usual and folder.find("config.json") is not None


def _named_weights(files: Source, config: Mapping[str, Any]) -> Path | None:
    if (name := config.get("transformers_weights")) is None:
        return None
    parent, _, filename = str(name).rpartition("/")
    return files.subfolder(parent).require(filename)


def _only_gguf(files: Source, lacking: str) -> Path:
    names = (
        [SAVED_ENCODER] if files.find(SAVED_ENCODER) else [x for x in files.filenames() if x.lower().endswith(".gguf")]
    )
    if len(names) > 1:
        raise ModelError(
            f"{files.name} has {len(names)} GGUF files. Name one, as in {files.name}/{names[0]}: {some_of(names, 40)}"
        )
    if not names:
        raise files.lacks(lacking)
    return files.require(names[0])


def _parts_of(source: Source) -> tuple[Source, Source]:
    """Where the model and its tokenizer are. A diffusers pipeline has a folder for each."""
    if not (index := source.find("model_index.json")):
        return (files := transformer_folder(source)), files
    classes = {name: part[-1] for name, part in read_json(index).items() if isinstance(part, list) and part}
    folders = [name for name, kind in classes.items() if kind in _ENCODER_CLASSES and name.isidentifier()]
    if len(folders) != 1:
        raise ModelError(f"the pipeline {source.name} has {len(folders)} T5 encoders: give the folder of one")
    return source.subfolder(folders[0]), source.subfolder(folders[0].replace("text_encoder", "tokenizer"))

"""From a checkpoint's name, in any of its forms, to its checked tensors and its tokenizer."""

import os
from pathlib import Path

from pentode.core.errors import ModelError
from pentode.files.float8 import with_scales
from pentode.files.gguf import is_gguf, read_gguf
from pentode.files.source import Source, Subfolder, local_file, open_source, read_json
from pentode.files.tensors import read_file, read_tensors
from pentode.files.tokenizer import Tokenizer, embedded_tokenizer, find_tokenizer, gguf_tokenizer, open_tokenizer
from pentode.t5.checkpoint import Checkpoint
from pentode.t5.config import parse_config
from pentode.t5.from_gguf import gguf_checkpoint
from pentode.t5.lone_encoder import SPIECE, lone_encoder

SAVED_ENCODER = "encoder.gguf"  # in the folder of a pipeline's T5Encoder
_ENCODER_CLASSES = "T5EncoderModel", "MT5EncoderModel", "UMT5EncoderModel", "T5Encoder"


def open_checkpoint(
    name: str | os.PathLike[str], tokenizer_name: str | os.PathLike[str] | None = None
) -> tuple[Checkpoint, Tokenizer | None]:
    """Its own tokenizer is read only if none is named."""
    tokenizer = None if tokenizer_name is None else open_tokenizer(tokenizer_name)
    path = local_file(name)
    if path and is_gguf(path):
        return _open_gguf(path, tokenizer)
    if path and not _has_config(path):
        return _open_lone_encoder(path, tokenizer)
    # The small files come first, so that a wrong model is refused before its weights are downloaded.
    files, tokenizer_files = _parts_of(open_source(path.parent if path else name))
    if not files.find("config.json") and (saved := files.find(SAVED_ENCODER)):
        return _open_gguf(saved, tokenizer or find_tokenizer(tokenizer_files))
    config_path, generation_path = files.require("config.json"), files.find("generation_config.json")
    config = parse_config(read_json(config_path), read_json(generation_path) if generation_path else {}, files.name)
    tokenizer = tokenizer or find_tokenizer(tokenizer_files)
    tensors = with_scales(read_file(path) if path else read_tensors(files), files.name)
    checkpoint = Checkpoint(config, tensors, files.name)
    if config.scales_output is False:
        checkpoint.warn_if_headless()
    return checkpoint, tokenizer


def _open_gguf(path: Path, tokenizer: Tokenizer | None) -> tuple[Checkpoint, Tokenizer | None]:
    file = read_gguf(path)
    return gguf_checkpoint(file, str(path)), tokenizer or gguf_tokenizer(file.metadata, path)


def _has_config(path: Path) -> bool:
    """As model.fp16.safetensors has. Under another name, it may lie among other models' files."""
    return path.name.startswith(("model.", "pytorch_model.")) and path.with_name("config.json").exists()


def _open_lone_encoder(path: Path, tokenizer: Tokenizer | None) -> tuple[Checkpoint, Tokenizer | None]:
    tensors = read_file(path)
    checkpoint, own = lone_encoder(tensors, str(path)), [x for name, x in tensors.items() if name.endswith(SPIECE)]
    return checkpoint, tokenizer or (embedded_tokenizer(own[0], path) if len(own) == 1 else None)


def _parts_of(source: Source) -> tuple[Source, Source]:
    """Where the model and its tokenizer are. A diffusers pipeline has a folder for each."""
    may_be_pipeline = source.is_here("model_index.json") or not source.find("config.json")
    if not (may_be_pipeline and (index := source.find("model_index.json"))):
        return source, source
    classes = {name: part[-1] for name, part in read_json(index).items() if isinstance(part, list) and part}
    folders = [name for name, kind in classes.items() if kind in _ENCODER_CLASSES and name.isidentifier()]
    if len(folders) != 1:
        raise ModelError(f"the pipeline {source.name} has {len(folders)} T5 encoders: give the folder of one")
    return Subfolder(source, folders[0]), Subfolder(source, folders[0].replace("text_encoder", "tokenizer"))

"""A model as a GGUF. A T5 has llama.cpp's architecture, and the families that llama.cpp lacks share one of Pentode's.

In that one, tensors keep their checkpoint's names and the config is its JSON, so a new family adds nothing here.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pentode.core.errors import ModelError
from pentode.runtime.files.assets import Assets
from pentode.runtime.files.gguf import Gguf
from pentode.runtime.files.gguf_writer import Pending, write_gguf
from pentode.runtime.models import gguf_keys as keys
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.config import parse_config
from pentode.runtime.models.families.t5 import T5
from pentode.runtime.models.families.t5.from_gguf import t5_checkpoint
from pentode.runtime.models.families.t5.gguf_names import ENCODER, WHOLE
from pentode.runtime.models.families.t5.to_gguf import write_t5
from pentode.runtime.models.gguf_keys import GENERATION_KEY, VERSION, VERSION_KEY
from pentode.runtime.models.spec import Config

_ARCHITECTURE, _CONFIG_KEY = "pentode", "pentode.config"
_ARCHITECTURES = WHOLE, ENCODER, _ARCHITECTURE


def write_model(path: Path, config: Config, tensors: Mapping[str, Pending], assets: Assets) -> None:
    """The tensors have a checkpoint's names, and its tables are as `Checkpoint.table` gives them."""
    if config.family is T5:
        write_t5(path, config, tensors, assets)
        return
    ids = {"decoder_start_token_id": config.start_token, "eos_token_id": config.end_tokens}
    metadata = {
        **keys.format_keys(tensors),
        VERSION_KEY: VERSION,
        # A head that repeats the embedding is left out, whatever the checkpoint said.
        **keys.json_key(_CONFIG_KEY, config.as_fields() | {"tie_word_embeddings": True}),
        **keys.json_key(GENERATION_KEY, {**assets.generation, **ids, "pad_token_id": config.pad_token}),
        **keys.tokenizer_keys(assets.tokenizer, config),
        **keys.sentence_keys(assets),
    }
    write_gguf(path, _ARCHITECTURE, metadata, tensors)


def gguf_checkpoint(file: Gguf, where: str, beside: Mapping[str, Any] | None = None) -> Checkpoint:
    """Only a file that names no architecture needs the config.json `beside` it."""
    architecture = file.metadata.get("general.architecture")
    if architecture is not None and str(architecture) not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise ModelError(f"{where} has the architecture {str(architecture)[:40]!r}: Pentode runs {known}")
    if str(file.metadata.get("split.count", 0)) not in ("0", "1"):
        raise ModelError(f"{where} is one part of a split GGUF: join the parts with llama-gguf-split --merge")
    if (version := str(file.metadata.get(VERSION_KEY, VERSION))) != str(VERSION):
        raise ModelError(f"{where} has {VERSION_KEY} {version[:20]}, and this release reads {VERSION}: upgrade Pentode")
    if architecture != _ARCHITECTURE:
        return t5_checkpoint(file, where, beside)
    config = parse_config(keys.json_in(file, _CONFIG_KEY, where), keys.json_in(file, GENERATION_KEY, where), where)
    return Checkpoint(config, file.tensors, where, file.release)

"""A T5 as llama.cpp writes it, and the facts that it leaves out."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from pentode.core.errors import ModelError
from pentode.runtime.files.gguf import Gguf
from pentode.runtime.files.sentence_modules import SentenceModules
from pentode.runtime.files.source import damaged
from pentode.runtime.files.stored import Stored, are_equal, floats, format_of
from pentode.runtime.models.t5 import checkpoint as names
from pentode.runtime.models.t5.checkpoint import Checkpoint
from pentode.runtime.models.t5.config import parse_config
from pentode.runtime.models.t5.gguf_names import (
    ENCODER,
    FIRST_GATE,
    GENERATION_KEY,
    KEYS,
    SENTENCE_MODULES_KEY,
    VERSION,
    VERSION_KEY,
    WHOLE,
    checkpoint_name,
)
from pentode.runtime.models.t5.inferred import inferred_fields
from pentode.runtime.models.t5.lone_encoder import from_wan, t5_among


def gguf_checkpoint(file: Gguf, where: str, beside: Mapping[str, Any] | None = None) -> Checkpoint:
    """A file that names no architecture has its source's tensor names, as stable-diffusion.cpp's and candle's do.

    Only such a file needs the config.json `beside` it.
    """
    architecture = file.metadata.get("general.architecture")
    if architecture is not None and str(architecture) not in (WHOLE, ENCODER):
        raise ModelError(f"{where} has the architecture {str(architecture)[:40]!r}: Pentode runs {WHOLE} and {ENCODER}")
    if str(file.metadata.get("split.count", 0)) not in ("0", "1"):
        raise ModelError(f"{where} is one part of a split GGUF: join the parts with llama-gguf-split --merge")
    if (version := str(file.metadata.get(VERSION_KEY, VERSION))) != str(VERSION):
        raise ModelError(f"{where} has {VERSION_KEY} {version[:20]}, and this release reads {VERSION}: upgrade Pentode")
    if architecture is None:
        tensors = names.renamed(t5_among(file.tensors, where), from_wan, where)
    else:
        tensors = names.renamed(file.tensors, partial(checkpoint_name, is_gated=FIRST_GATE in file.tensors), where)
    is_ours = VERSION_KEY in file.metadata
    stated = ((field, file.metadata.get(key.format(architecture))) for key, field in KEYS.items())
    fields: dict[str, Any] = inferred_fields(tensors, where) | {field: x for field, x in stated if x is not None}
    fields |= {"scale_decoder_outputs": False} if is_ours else {"tie_word_embeddings": _is_tied(tensors)}
    config = parse_config(beside if beside and not architecture else fields, gguf_generation_config(file, where), where)
    checkpoint = Checkpoint(config, tensors, where, file.release)
    checkpoint.may_hold_output_scale = is_ours
    if checkpoint.is_gated and not is_ours:
        checkpoint.warn_if_headless()
    return checkpoint


def gguf_generation_config(file: Gguf, where: str) -> dict[str, Any]:
    try:
        return dict(json.loads(file.metadata.get(GENERATION_KEY, "{}")))
    except (ValueError, TypeError, RecursionError) as error:
        raise damaged(where, error) from None


def gguf_sentence_modules(file: Gguf, where: str) -> SentenceModules | None:
    text = file.metadata.get(SENTENCE_MODULES_KEY)
    return None if text is None else SentenceModules.from_json(text, where)


def _is_tied(tensors: Mapping[str, Stored]) -> bool:
    """A tied head has its input scaled. It is absent, or a copy of the embedding that may be in another format."""
    head = tensors.get(names.HEAD)
    embedding = next((tensors[name] for name in (names.EMBEDDING, *names.EMBEDDING_ALIASES) if name in tensors), None)
    if head is None or embedding is None or head.shape != embedding.shape:
        return True
    if format_of(head) == format_of(embedding):
        return are_equal(head, embedding)
    of_head, of_embedding = (floats(x, slice(64)).float() for x in (head, embedding))
    return bool((of_head - of_embedding).norm() < 0.2 * of_embedding.norm())  # Q3_K is off by 0.15

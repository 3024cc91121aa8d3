"""A T5 as llama.cpp writes it, and the facts that it leaves out."""

from collections.abc import Mapping
from typing import Any

from pentode.core.errors import ModelError
from pentode.files.gguf import Gguf
from pentode.files.stored import Stored, are_equal, floats, format_of
from pentode.t5 import checkpoint as names
from pentode.t5.checkpoint import Checkpoint
from pentode.t5.config import parse_config
from pentode.t5.gguf_names import ENCODER, FIRST_GATE, KEYS, VERSION, VERSION_KEY, WHOLE, checkpoint_name
from pentode.t5.inferred import inferred_fields


def gguf_checkpoint(file: Gguf, where: str) -> Checkpoint:
    if (architecture := str(file.metadata.get("general.architecture"))) not in (WHOLE, ENCODER):
        raise ModelError(f"{where} has the architecture {architecture[:40]!r}: Pentode runs {WHOLE} and {ENCODER}")
    if str(file.metadata.get("split.count", 0)) not in ("0", "1"):
        raise ModelError(f"{where} is one part of a split GGUF: join the parts with llama-gguf-split --merge")
    if (version := str(file.metadata.get(VERSION_KEY, VERSION))) != str(VERSION):
        raise ModelError(f"{where} has {VERSION_KEY} {version[:20]}, and this release reads {VERSION}: upgrade Pentode")
    is_gated, is_ours = FIRST_GATE in file.tensors, VERSION_KEY in file.metadata
    tensors = names.renamed(file.tensors, lambda name: checkpoint_name(name, is_gated), where)
    stated = ((field, file.metadata.get(key.format(architecture))) for key, field in KEYS.items())
    fields: dict[str, Any] = inferred_fields(tensors, where) | {field: x for field, x in stated if x is not None}
    fields |= {"scale_decoder_outputs": False} if is_ours else {"tie_word_embeddings": _is_tied(tensors)}
    checkpoint = Checkpoint(parse_config(fields, {}, where), tensors, where, file.release)
    if is_gated and not is_ours:
        checkpoint.warn_if_headless()
    return checkpoint


def _is_tied(tensors: Mapping[str, Stored]) -> bool:
    """A tied head has its input scaled. It is absent, or a copy of the embedding that may be in another format."""
    head, embedding = tensors.get(names.HEAD), tensors.get(names.EMBEDDING)
    if head is None or embedding is None or head.shape != embedding.shape:
        return True
    if format_of(head) == format_of(embedding):
        return are_equal(head, embedding)
    of_head, of_embedding = (floats(x, slice(64)).float() for x in (head, embedding))
    return bool((of_head - of_embedding).norm() < 0.2 * of_embedding.norm())  # Q3_K is off by 0.15

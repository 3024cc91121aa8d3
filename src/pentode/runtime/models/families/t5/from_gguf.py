"""A T5 as llama.cpp writes it, and the facts that it leaves out."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from pentode.runtime.files.gguf import Gguf
from pentode.runtime.files.stored import Stored, are_equal, floats, format_of
from pentode.runtime.models import names
from pentode.runtime.models.checkpoint import Checkpoint, renamed
from pentode.runtime.models.config import parse_config
from pentode.runtime.models.families.t5.gguf_names import FIRST_GATE, KEYS, checkpoint_name
from pentode.runtime.models.families.t5.inferred import inferred_fields
from pentode.runtime.models.families.t5.lone_encoder import from_wan, t5_among
from pentode.runtime.models.gguf_keys import GENERATION_KEY, VERSION_KEY, json_in


def t5_checkpoint(file: Gguf, where: str, beside: Mapping[str, Any] | None) -> Checkpoint:
    """A file that names no architecture has its source's tensor names, as stable-diffusion.cpp's and candle's do."""
    architecture = file.metadata.get("general.architecture")
    if architecture is None:
        tensors = renamed(t5_among(file.tensors, where), from_wan, where)
    else:
        tensors = renamed(file.tensors, partial(checkpoint_name, is_gated=FIRST_GATE in file.tensors), where)
    is_ours = VERSION_KEY in file.metadata
    stated = ((field, file.metadata.get(key.format(architecture))) for key, field in KEYS.items())
    fields: dict[str, Any] = inferred_fields(tensors, where) | {field: x for field, x in stated if x is not None}
    fields |= {"scale_decoder_outputs": False} if is_ours else {"tie_word_embeddings": _is_tied(tensors)}
    generation = json_in(file, GENERATION_KEY, where)
    config = parse_config(beside if beside and not architecture else fields, generation, where)
    checkpoint = Checkpoint(config, tensors, where, file.release)
    checkpoint.may_hold_output_scale = is_ours
    if checkpoint.is_gated and not is_ours:
        checkpoint.warn_if_headless()
    return checkpoint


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

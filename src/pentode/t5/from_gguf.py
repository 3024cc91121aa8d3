"""A T5 as llama.cpp writes it, and the facts that it leaves out."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from pentode.core.errors import ModelError
from pentode.files.gguf import Gguf
from pentode.files.stored import Stored, are_equal, floats, kind_of
from pentode.t5 import checkpoint as names
from pentode.t5.checkpoint import CROSS_ATTENTION, FEED_FORWARD, SELF_ATTENTION, Checkpoint, Sublayer
from pentode.t5.config import parse_config
from pentode.t5.inferred import inferred_fields

log = logging.getLogger("pentode")

_ARCHITECTURES = "t5", "t5encoder"
_STACKS = {"enc": "encoder", "dec": "decoder"}
_KINDS = {"attn": SELF_ATTENTION, "cross_attn": CROSS_ATTENTION, "ffn": FEED_FORWARD}
_ROLES = {"rel_b": "relative_attention_bias", "gate": "wi_0", "down": "wo"}
_OUTSIDE_LAYERS = {"token_embd.weight": names.EMBEDDING, "output.weight": names.HEAD} | {
    f"{short}.output_norm.weight": names.final_norm(stack) for short, stack in _STACKS.items()
}
_IN_LAYER = re.compile(r"(enc|dec)\.blk\.(\d{1,4})\.(attn|ffn|cross_attn)_(\w+)\.weight", re.ASCII)
# config.json's fields, and their keys. {} is the architecture.
_KEYS = {
    "num_layers": "{}.block_count",
    "num_decoder_layers": "{}.decoder_block_count",
    "num_heads": "{}.attention.head_count",
    "layer_norm_epsilon": "{}.attention.layer_norm_rms_epsilon",
    "decoder_start_token_id": "{}.decoder_start_token_id",
    "eos_token_id": "tokenizer.ggml.eos_token_id",
    "pad_token_id": "tokenizer.ggml.padding_token_id",
}


def gguf_checkpoint(file: Gguf, where: str) -> Checkpoint:
    if (architecture := str(file.metadata.get("general.architecture"))) not in _ARCHITECTURES:
        raise ModelError(f"{where} has the architecture {architecture[:40]!r}: Pentode runs t5 and t5encoder")
    if str(file.metadata.get("split.count", 0)) not in ("0", "1"):
        raise ModelError(f"{where} is one part of a split GGUF: join the parts with llama-gguf-split --merge")
    is_gated = "enc.blk.0.ffn_gate.weight" in file.tensors
    tensors = names.renamed(file.tensors, lambda name: _name_of(name, is_gated), where)
    if is_gated and names.final_norm("decoder") in tensors and names.HEAD not in tensors:
        log.warning("Using the embedding as the head. If this is a Flan, v1.1 or mT5 model, its output.weight is lost")
    stated: dict[str, Any] = {field: file.metadata.get(key.format(architecture)) for field, key in _KEYS.items()}
    fields = inferred_fields(tensors, where) | {field: value for field, value in stated.items() if value is not None}
    return Checkpoint(parse_config(fields | {"tie_word_embeddings": _is_tied(tensors)}, {}, where), tensors, where)


def _name_of(name: str, is_gated: bool) -> str:
    """One that is not known stays as it is, to be refused."""
    if not (parts := _IN_LAYER.fullmatch(name)) or (parts[1], parts[3]) == ("enc", "cross_attn"):
        return _OUTSIDE_LAYERS.get(name, name)
    sublayer, role = Sublayer(_STACKS[parts[1]], int(parts[2]), _KINDS[parts[3]]), parts[4]
    if role == "up":
        return sublayer.matrix("wi_1" if is_gated else "wi")
    return sublayer.norm if role == "norm" else sublayer.matrix(_ROLES.get(role, role))


def _is_tied(tensors: Mapping[str, Stored]) -> bool:
    """A tied head has its input scaled. It is absent, or a copy of the embedding that may be in another format."""
    head, embedding = tensors.get(names.HEAD), tensors.get(names.EMBEDDING)
    if head is None or embedding is None or head.shape != embedding.shape:
        return True
    if kind_of(head) == kind_of(embedding):
        return are_equal(head, embedding)
    of_head, of_embedding = floats(head, 64).float(), floats(embedding, 64).float()
    return bool((of_head - of_embedding).norm() < 0.2 * of_embedding.norm())  # Q3_K is off by 0.15

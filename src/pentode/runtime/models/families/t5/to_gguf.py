"""A T5 as llama.cpp reads it, with extra keys for the facts that it would lose."""

import logging
from collections.abc import Mapping
from pathlib import Path

from pentode.formula import activations
from pentode.runtime.files.assets import Assets
from pentode.runtime.files.gguf_writer import Metadata, Pending, write_gguf
from pentode.runtime.models import gguf_keys as keys
from pentode.runtime.models.families.t5.family import NAMES, USUAL_MAX_DISTANCE, require_t5
from pentode.runtime.models.families.t5.gguf_names import ENCODER, FIRST_GATE, WHOLE, gguf_name
from pentode.runtime.models.names import DECODER_EMBEDDING, weight_of
from pentode.runtime.models.spec import Config

log = logging.getLogger("pentode")

_TRAINED_LENGTH = 512


def write_t5(path: Path, config: Config, tensors: Mapping[str, Pending], assets: Assets) -> None:
    """The tensors have a checkpoint's names, and a tied head's scale is already in the last norm."""
    architecture = WHOLE if weight_of(NAMES.final_norm, "decoder") in tensors else ENCODER
    buckets, max_distance = require_t5(config, "llama.cpp", str(path))
    renamed = {gguf_name(name): pending for name, pending in tensors.items()}
    metadata: Metadata = {
        **keys.format_keys(tensors),
        **{f"{architecture}.{key}": value for key, value in _sizes(config, buckets, architecture).items()},
        **keys.tokenizer_keys(assets.tokenizer, config),
        keys.VERSION_KEY: keys.VERSION,
        "pentode.activation": config.activation,
        "pentode.max_distance": max_distance,
        "pentode.pad_token_id": config.pad_token,
        **keys.json_key(keys.GENERATION_KEY, {**assets.generation, "eos_token_id": config.end_tokens}),
    }
    if config.labels:
        metadata |= {
            f"{WHOLE}.classifier.output_labels": [*config.labels],
            "pentode.problem_type": config.problem_type or "",
        }
    write_gguf(path, architecture, metadata | keys.sentence_keys(assets), renamed)
    assumed = activations.gelu_tanh if FIRST_GATE in renamed else activations.relu
    if activations.ACTIVATIONS[config.activation] is not assumed or max_distance != USUAL_MAX_DISTANCE:
        log.warning("Only Pentode runs %s rightly: llama.cpp assumes another activation or maximum distance", path)
    if config.labels or DECODER_EMBEDDING in tensors:
        extra = "a T5's classification head" if config.labels else "the decoder's own embedding"
        log.warning("Only Pentode opens %s: llama.cpp has no place for %s", path, extra)


def _sizes(config: Config, buckets: int, architecture: str) -> Metadata:
    of_decoder = {"decoder_block_count": config.decoder.depth, "decoder_start_token_id": config.start_token}
    return {
        "context_length": _TRAINED_LENGTH,
        "vocab_size": config.vocabulary,
        "embedding_length": config.width,
        "feed_forward_length": config.encoder.feed_forward_width,
        "block_count": config.encoder.depth,
        "attention.head_count": config.encoder.heads,
        "attention.key_length": config.encoder.head_size,
        "attention.value_length": config.encoder.head_size,
        "attention.relative_buckets_count": buckets,
        "attention.layer_norm_rms_epsilon": config.epsilon,
        **(of_decoder if architecture == WHOLE else {"attention.causal": False}),  # or llama-embedding assumes it is
    }

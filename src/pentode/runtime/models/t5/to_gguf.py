"""A T5 as llama.cpp reads it, with extra keys for the facts that it would lose."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from pentode.formula import activations
from pentode.runtime.files.assets import Assets
from pentode.runtime.files.gguf_writer import Metadata, Pending, write_gguf
from pentode.runtime.files.tokenizer import Tokenizer
from pentode.runtime.models.t5.checkpoint import DECODER_EMBEDDING, final_norm
from pentode.runtime.models.t5.config import USUAL_MAX_DISTANCE, Config
from pentode.runtime.models.t5.gguf_names import (
    ENCODER,
    FIRST_GATE,
    GENERATION_KEY,
    SENTENCE_MODULES_KEY,
    VERSION,
    VERSION_KEY,
    WHOLE,
    gguf_name,
)

log = logging.getLogger("pentode")

# A file is named after the first that it holds.
_FILE_TYPES = {"q3_k": 12, "q4_0": 2, "q4_1": 3, "q4_k": 15, "q5_k": 17, "q5_0": 8, "q5_1": 9, "q6_k": 18, "q8_0": 7}
_FILE_TYPES |= {"bf16": 32, "f16": 1, "f32": 0}
_TRAINED_LENGTH = 512


def write_t5(path: Path, config: Config, tensors: Mapping[str, Pending], assets: Assets) -> None:
    """The tensors have a checkpoint's names, and a tied head's scale is already in the last norm."""
    architecture = WHOLE if final_norm("decoder") in tensors else ENCODER
    renamed = {gguf_name(name): pending for name, pending in tensors.items()}
    kinds = {pending.kind for pending in tensors.values()}
    metadata: Metadata = {
        "general.file_type": next(number for kind, number in _FILE_TYPES.items() if kind in kinds),
        "general.quantization_version": 2,
        **{f"{architecture}.{key}": value for key, value in _sizes(config, architecture).items()},
        **_tokenizer_keys(assets.tokenizer, config),
        VERSION_KEY: VERSION,
        "pentode.activation": config.activation,
        "pentode.max_distance": config.max_distance,
        "pentode.pad_token_id": config.pad_token,
        GENERATION_KEY: json.dumps(
            {**assets.generation, "eos_token_id": config.end_tokens}, sort_keys=True, default=repr
        ),
    }
    if config.labels:
        metadata |= {
            f"{WHOLE}.classifier.output_labels": [*config.labels],
            "pentode.problem_type": config.problem_type or "",
        }
    if assets.sentence_modules:
        metadata[SENTENCE_MODULES_KEY] = assets.sentence_modules.to_json()
    write_gguf(path, architecture, metadata, renamed)
    assumed = activations.gelu_tanh if FIRST_GATE in renamed else activations.relu
    if activations.ACTIVATIONS[config.activation] is not assumed or config.max_distance != USUAL_MAX_DISTANCE:
        log.warning("Only Pentode runs %s rightly: llama.cpp assumes another activation or maximum distance", path)
    if config.labels or DECODER_EMBEDDING in tensors:
        extra = "a T5's classification head" if config.labels else "the decoder's own embedding"
        log.warning("Only Pentode opens %s: llama.cpp has no place for %s", path, extra)


def _sizes(config: Config, architecture: str) -> Metadata:
    of_decoder = {"decoder_block_count": config.decoder_layers, "decoder_start_token_id": config.start_token}
    return {
        "context_length": _TRAINED_LENGTH,
        "vocab_size": config.vocabulary,
        "embedding_length": config.width,
        "feed_forward_length": config.feed_forward_width,
        "block_count": config.encoder_layers,
        "attention.head_count": config.heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.relative_buckets_count": config.buckets,
        "attention.layer_norm_rms_epsilon": config.epsilon,
        **(of_decoder if architecture == WHOLE else {"attention.causal": False}),  # or llama-embedding assumes it is
    }


def _tokenizer_keys(tokenizer: Tokenizer | None, config: Config) -> Metadata:
    keys: Metadata = {"tokenizer.ggml.model": "none", "tokenizer.ggml.eos_token_id": config.end_tokens[0]}
    if 0 <= config.pad_token < config.vocabulary:
        keys["tokenizer.ggml.padding_token_id"] = config.pad_token
    return keys | tokenizer.gguf_keys(config.vocabulary) if tokenizer else keys

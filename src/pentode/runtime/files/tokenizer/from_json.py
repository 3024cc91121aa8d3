"""A tokenizer's parts, from a tokenizer.json: SentencePiece if that is all it was made from, or else as written."""

from collections.abc import Callable

from pentode.runtime.files.tokenizer.backend import Parts
from pentode.runtime.files.tokenizer.config import TokenizerConfig
from pentode.runtime.files.tokenizer.conversion import (
    Json,
    has_converted_steps,
    has_converted_vocabulary,
    is_conversion_of,
    recovered_model,
    written_tokens,
)
from pentode.runtime.files.tokenizer.pipeline import start_and_end, written_parts
from pentode.runtime.files.tokenizer.spiece import T5_CLASSES, sentencepiece_backend
from pentode.runtime.files.tokenizer.spiece_model import ModelProto


def json_parts(
    described: Json, config: TokenizerConfig, original: Callable[[], ModelProto | None] = lambda: None
) -> Parts:
    """`original` gives the SentencePiece model beside it, if there is one."""
    if truncation := described.get("truncation"):
        config = config.with_defaults(truncation_side=truncation.get("direction", "Right").lower())
    if not has_converted_steps(described):
        return written_parts(described, config)
    model = original()
    if not (has_converted_vocabulary(described) if model is None else is_conversion_of(described, model)):
        return written_parts(described, config)
    backend = sentencepiece_backend(model or recovered_model(described), config, written_tokens(described))
    start, end = start_and_end(described)
    if config.tokenizer_class in T5_CLASSES and "eos_token" in config.values and not start:
        end = [config.id_of("eos_token", backend.added)]  # as for the original, and as in transformers
    return Parts(backend, config.settings(start, end, is_bpe="merges" in described["model"]))

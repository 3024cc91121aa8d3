"""A tokenizer's parts, from GGUF's metadata. Damage raises whatever it leads to."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from pentode.runtime.files.tokenizer.added import AddedToken
from pentode.runtime.files.tokenizer.backend import Parts, Settings
from pentode.runtime.files.tokenizer.config import TokenizerConfig
from pentode.runtime.files.tokenizer.conversion import written_tokens
from pentode.runtime.files.tokenizer.from_json import json_parts
from pentode.runtime.files.tokenizer.languages import Languages
from pentode.runtime.files.tokenizer.pipeline import Pipeline
from pentode.runtime.files.tokenizer.renumbered import Marian, Renumbered
from pentode.runtime.files.tokenizer.spiece import (
    SENTINEL,
    USUAL_SENTINELS,
    SentencePiece,
    sentencepiece_backend,
    t5_parts,
)
from pentode.runtime.files.tokenizer.spiece_model import (
    Kind,
    NormalizerSpec,
    Piece,
    TrainerSpec,
    assembled_model,
    parsed_model,
)

CONFIG, SPIECE = "pentode.tokenizer.config", "pentode.tokenizer.spiece_model"
VOCABULARY, TARGET_VOCABULARY = "pentode.tokenizer.vocabulary", "pentode.tokenizer.target_vocabulary"
TARGET_SPIECE = "pentode.tokenizer.target_spiece_model"
TOKENIZER_JSON, GGML = "tokenizer.huggingface.json", "tokenizer.ggml."
_MODEL_TYPES = {"t5": TrainerSpec.UNIGRAM, "llama": TrainerSpec.BPE}  # Pile-T5 has Llama's tokenizer


def has_tokenizer(metadata: Mapping[str, Any]) -> bool:
    return CONFIG in metadata or TOKENIZER_JSON in metadata or str(metadata.get(f"{GGML}model")) in _MODEL_TYPES


def gguf_parts(metadata: Mapping[str, Any], where: object) -> Parts:
    if CONFIG in metadata:
        return _own_parts(metadata)
    if TOKENIZER_JSON in metadata:
        return json_parts(json.loads(metadata[TOKENIZER_JSON]), TokenizerConfig(where))
    return _ggml_parts({key.removeprefix(GGML): value for key, value in metadata.items()}, where)


def _own_parts(metadata: Mapping[str, Any]) -> Parts:
    config = json.loads(metadata[CONFIG])
    written, splits = config["settings"], config["split_special_tokens"]
    settings = Settings(**written | {"languages": Languages(**x) if (x := written.get("languages")) else None})
    if SPIECE not in metadata:
        return Parts(Pipeline.parsed(metadata[TOKENIZER_JSON], config["unknown_id"], splits), settings)
    model, added = parsed_model(base64.b64decode(metadata[SPIECE])), written_tokens(config)
    if VOCABULARY not in metadata:
        return Parts(SentencePiece(model, added, splits), settings)
    vocabulary = json.loads(metadata[VOCABULARY])
    if TARGET_SPIECE not in metadata:
        return Parts(Renumbered(model, added, splits, vocabulary), settings)
    own = json.loads(metadata[TARGET_VOCABULARY]) if TARGET_VOCABULARY in metadata else vocabulary
    target = Marian(parsed_model(base64.b64decode(metadata[TARGET_SPIECE])), added, splits, own)
    return Parts(Marian(model, added, splits, vocabulary), settings, target)


def _ggml_parts(values: Mapping[str, Any], where: object) -> Parts:
    """As llama.cpp's converter writes them: a piece for each row of the embedding."""
    columns = values["tokens"], values["scores"].tolist(), values["token_type"].tolist()
    rows = list(map(Piece._make, zip(*columns, strict=True)))
    if (unknown := values.get("unknown_token_id")) is not None and all(row.kind != Kind.UNKNOWN for row in rows):
        rows[unknown] = rows[unknown]._replace(kind=Kind.UNKNOWN)
    size = 1 + max(index for index, row in enumerate(rows) if row.kind != Kind.UNUSED and not _is_added(row))
    added = {index: _added_token(row) for index, row in enumerate(rows) if _is_added(row)}

    model_type = _MODEL_TYPES[values["model"]]
    normalizer = NormalizerSpec(
        precompiled_charsmap=bytes(values.get("precompiled_charsmap", b"")),
        add_dummy_prefix=bool(values.get("add_space_prefix", True)),
        remove_extra_whitespaces=bool(values.get("remove_extra_whitespaces", model_type == TrainerSpec.UNIGRAM)),
    )
    model, config = assembled_model(rows[:size], model_type, normalizer), TokenizerConfig(where)
    if model_type == TrainerSpec.BPE:
        start = [values["bos_token_id"]] if values.get("add_bos_token", True) else []
        end = [values["eos_token_id"]] if values.get("add_eos_token", False) else []
        return Parts(sentencepiece_backend(model, config, added), Settings(start, end))

    # The converter leaves the sentinels' rows unused, like the spare ones at the end.
    has_room = [row.kind for row in rows[size : size + USUAL_SENTINELS]] == [Kind.UNUSED] * USUAL_SENTINELS
    if (end_id := values.get("eos_token_id")) is not None:
        config = config.with_defaults(eos_token=rows[end_id].text)
    return t5_parts(model, config, added, USUAL_SENTINELS if has_room else 0)


def _is_added(row: Piece) -> bool:
    """SentencePiece's own control and user-defined pieces have a score of 0, and the converter's have -1000."""
    return row.kind in (Kind.CONTROL, Kind.USER_DEFINED) and row.score != 0


def _added_token(row: Piece) -> AddedToken:
    special = row.kind == Kind.CONTROL or bool(SENTINEL.fullmatch(row.text))
    return AddedToken(row.text, special, normalized=not special)

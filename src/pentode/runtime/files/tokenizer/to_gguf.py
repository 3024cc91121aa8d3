"""A tokenizer in GGUF's metadata: whole for Pentode, and as nearly as llama.cpp's own keys can say it."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from pentode.runtime.files.gguf_writer import Metadata
from pentode.runtime.files.tokenizer.added import AddedToken
from pentode.runtime.files.tokenizer.backend import Parts
from pentode.runtime.files.tokenizer.conversion import recovered_model, written_tokens
from pentode.runtime.files.tokenizer.from_gguf import (
    CONFIG,
    GGML,
    SPIECE,
    TARGET_SPIECE,
    TARGET_VOCABULARY,
    TOKENIZER_JSON,
    VOCABULARY,
)
from pentode.runtime.files.tokenizer.renumbered import Renumbered
from pentode.runtime.files.tokenizer.spiece import SentencePiece, is_user_defined
from pentode.runtime.files.tokenizer.spiece_model import Kind, ModelProto, Piece, TrainerSpec

log = logging.getLogger("pentode")

_NO_SCORE = -1000.0  # as llama.cpp's converter gives an added token


def own_keys(parts: Parts) -> Metadata:
    """All that decides ids and text."""
    backend, settings, target = parts
    # Jobs record a digest of these keys, so a setting that T5 lacks is written only where it applies.
    written = {name: x for name, x in asdict(settings).items() if x or name not in ("strips", "languages")}
    config: dict[str, Any] = {"settings": written, "split_special_tokens": backend.split_special_tokens}
    if isinstance(backend, SentencePiece):
        config["added_tokens"] = [{"id": index, **asdict(token)} for index, token in backend.added.items()]
        keys: Metadata = {CONFIG: json.dumps(config), SPIECE: backend.serialized()}
        if isinstance(backend, Renumbered):
            keys[VOCABULARY] = json.dumps(backend.vocabulary, ensure_ascii=False)
            if isinstance(target, Renumbered):
                keys[TARGET_SPIECE] = target.serialized()
                if target.vocabulary != backend.vocabulary:
                    keys[TARGET_VOCABULARY] = json.dumps(target.vocabulary, ensure_ascii=False)
        return keys
    return {CONFIG: json.dumps(config | {"unknown_id": backend.unknown_id}), TOKENIZER_JSON: backend.serialized()}


def ggml_keys(parts: Parts, rows: int) -> Metadata:
    """For an embedding of so many rows. There are none unless it is a unigram model such as T5's."""
    backend, settings, _ = parts
    if settings.languages or isinstance(backend, Renumbered):
        return {}
    if isinstance(backend, SentencePiece):
        model, added = backend.model(), backend.added
    elif (described := json.loads(backend.serialized()))["model"].get("unk_id") is not None:
        model, added = recovered_model(described), written_tokens(described)
    else:
        return {}
    if model.trainer_spec.model_type != TrainerSpec.UNIGRAM or model.trainer_spec.treat_whitespace_as_suffix:
        return {}
    texts, scores, kinds = zip(*_rows(model, added, rows), strict=True)
    values: Metadata = {
        "model": "t5",
        "pre": "default",
        "tokens": list(texts),
        "scores": list(scores),
        "token_type": list(map(int, kinds)),
        "unknown_token_id": backend.unknown_id or 0,
        "precompiled_charsmap": model.normalizer_spec.precompiled_charsmap,
        "add_space_prefix": model.normalizer_spec.add_dummy_prefix,
        "remove_extra_whitespaces": model.normalizer_spec.remove_extra_whitespaces,
        "add_eos_token": bool(settings.end_ids),
    }
    if settings.start_ids:
        values |= {"add_bos_token": True, "bos_token_id": settings.start_ids[0]}
    return {GGML + key: value for key, value in values.items()}


def _rows(model: ModelProto, added: Mapping[int, AddedToken], rows: int) -> list[Piece]:
    # llama.cpp would cut a user-defined piece out of the text. As a normal one, its score of 0 keeps it whole.
    pieces = {
        index: Piece(piece.piece, piece.score, Kind.NORMAL if piece.type == Kind.USER_DEFINED else piece.type)
        for index, piece in enumerate(model.pieces)
    }
    for index, token in added.items():
        if not is_user_defined(model, index, token) and (index not in pieces or pieces[index].kind != Kind.UNKNOWN):
            pieces[index] = Piece(token.content, _NO_SCORE, Kind.CONTROL if token.special else Kind.USER_DEFINED)
    if (size := max(pieces) + 1) > rows:
        log.warning("The tokenizer has %d ids and the embedding only %d rows: is it this model's?", size, rows)
    return [pieces.get(index) or Piece(f"[PAD{index}]", _NO_SCORE, Kind.UNUSED) for index in range(rows)]

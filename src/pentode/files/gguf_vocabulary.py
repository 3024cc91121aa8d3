"""A SentencePiece vocabulary in GGUF's metadata, as llama.cpp reads and writes it."""

import base64
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from pentode.files.gguf_writer import Metadata
from pentode.files.vocabulary import USUAL_SENTINELS, Kind, Piece, Vocabulary, missing_sentinels

log = logging.getLogger("pentode")

WHOLE_TOKENIZER = "tokenizer.huggingface.json"
_PREFIX = "tokenizer.ggml."


def has_vocabulary(metadata: Mapping[str, Any]) -> bool:
    return str(metadata.get(f"{_PREFIX}model")) == "t5"


def read_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    """Damage raises whatever it leads to."""
    values = {key.removeprefix(_PREFIX): value for key, value in metadata.items()}
    columns = values["tokens"], values["scores"].tolist(), map(Kind, values["token_type"].tolist())
    pieces = [Piece(*row) for row in zip(*columns, strict=True)]
    rules = bytes(values["precompiled_charsmap"].data) if "precompiled_charsmap" in values else b""
    flags = bool(values.get("add_space_prefix", True)), bool(values.get("remove_extra_whitespaces", True))
    return Vocabulary(_restored(pieces), rules, *flags)


def _restored(pieces: list[Piece]) -> list[Piece]:
    """llama.cpp marks the sentinels' rows as unused, like the spare ones at the end. Added tokens may lie between."""
    first = bytes(piece.kind for piece in pieces).find(bytes([Kind.UNUSED] * USUAL_SENTINELS))
    if first >= 0 and (sentinels := missing_sentinels(pieces, USUAL_SENTINELS)):
        pieces[first : first + len(sentinels)] = sentinels
    return pieces[: 1 + max(index for index, piece in enumerate(pieces) if piece.kind != Kind.UNUSED)]


def vocabulary_keys(tokenizer_json: str, rows: int) -> Metadata | None:
    """For an embedding of so many rows. None unless the tokenizer is of SentencePiece's unigram kind."""
    described = json.loads(tokenizer_json)
    if described["model"]["type"] != "Unigram" or described["model"]["unk_id"] is None:
        return None
    steps = {step["type"]: step for part in ("normalizer", "pre_tokenizer") for step in _steps(described[part])}
    texts, scores, kinds = zip(*_pieces(described, rows), strict=True)
    values: Metadata = {
        "model": "t5",
        "pre": "default",
        "tokens": list(texts),
        "scores": list(scores),
        "token_type": list(map(int, kinds)),
        "unknown_token_id": described["model"]["unk_id"],
        "precompiled_charsmap": base64.b64decode(steps.get("Precompiled", {}).get("precompiled_charsmap", "")),
        "add_space_prefix": steps.get("Metaspace", {}).get("prepend_scheme") != "never",
        "remove_extra_whitespaces": "Replace" in steps or "WhitespaceSplit" in steps,
        "add_eos_token": True,
    }
    return {_PREFIX + key: value for key, value in values.items()}


def _steps(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if part:
        yield part
        for inner in part.get("normalizers", []) + part.get("pretokenizers", []):
            yield from _steps(inner)


def _pieces(described: dict[str, Any], rows: int) -> list[Piece]:
    model = described["model"]

    def kind_of(text: str) -> Kind:
        return Kind.BYTE if model["byte_fallback"] and len(text) == 6 and text.startswith("<0x") else Kind.NORMAL

    pieces = {index: Piece(text, float(score), kind_of(text)) for index, (text, score) in enumerate(model["vocab"])}
    for token in described["added_tokens"]:
        pieces[token["id"]] = Piece(token["content"], 0.0, Kind.CONTROL if token["special"] else Kind.USER_DEFINED)
    pieces[model["unk_id"]] = pieces[model["unk_id"]]._replace(kind=Kind.UNKNOWN)
    if max(pieces) >= rows:
        log.warning(
            "The tokenizer has %d ids and the embedding only %d rows: is it this model's?", max(pieces) + 1, rows
        )
    return [pieces.get(index, Piece(f"[PAD{index}]", -1000.0, Kind.UNUSED)) for index in range(rows)]

"""Recognises a tokenizer.json that is a plain conversion of a SentencePiece model, and recovers that model.

A conversion only approximates the model: it differs around spaces, and may lose byte fallback or user-defined pieces.
"""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pentode.files.tokenizer.added import AddedToken
from pentode.files.tokenizer.spiece_model import (
    BYTE_PIECES,
    SPACE,
    Kind,
    ModelProto,
    NormalizerSpec,
    Piece,
    TrainerSpec,
    assembled_model,
)

Json = Mapping[str, Any]


def _replace(kind: str, pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


# A step matches one of these if it has all of its fields. They are what one converter or another writes.
_CHARACTER_MAP: Json = {"type": "Precompiled"}
_METASPACE: Json = {"type": "Metaspace", "replacement": SPACE}
_PREPEND: Json = {"type": "Prepend", "prepend": SPACE}
_ESCAPE_SPACES = _replace("String", " ", SPACE)
_COLLAPSE_SPACES: list[Json] = [
    {"type": "WhitespaceSplit"},
    _replace("Regex", " {2,}", " "),
    _replace("Regex", " {2,}", SPACE),
]
_ENCODING_STEPS: list[Json] = [
    _CHARACTER_MAP,
    _METASPACE,
    _PREPEND,
    _ESCAPE_SPACES,
    *_COLLAPSE_SPACES,
    {"type": "Strip", "strip_left": False, "strip_right": True},
    _replace("Regex", r"\A +| +\z", ""),
    _replace("Regex", rf"\A{SPACE}", 2 * SPACE),
]
_DECODING_STEPS: list[Json] = [
    _METASPACE,
    _replace("String", SPACE, " "),
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    _replace("Regex", r"\A ", ""),
]


def looks_converted(described: Json) -> bool:
    """Whether its vocabulary could be SentencePiece's, and its steps are only those that converters write."""
    model, steps, decoding = described["model"], _encoding_steps(described), list(_steps(described.get("decoder")))
    if "merges" not in model and model.get("unk_id") is None:
        return False
    return (
        # A bare Metaspace is no converter's: each has a normalizer, if only an empty one, or deals with spaces.
        (described.get("normalizer") is not None or len(steps) > 1 or "merges" in model)
        and _has(steps, _METASPACE, _ESCAPE_SPACES)
        and all(_has([step], *_ENCODING_STEPS) or _isolates_pieces(step, model) for step in steps)
        and all(_has([step], *_DECODING_STEPS) for step in decoding)
        and bool(decoding)
        and (_has_every_merge(described) if "merges" in model else _has_float32_scores(model))
    )


def is_conversion_of(described: Json, original: ModelProto) -> bool:
    """For one that `looks_converted`. Sentinels and other added tokens may follow the original's pieces."""
    texts, size, theirs = _texts(described["model"]), len(original.pieces), _normalizer(described)
    added = {token.content for token in written_tokens(described).values()}
    if texts[:size] != [piece.piece for piece in original.pieces] or not added.issuperset(texts[size:]):
        return False
    if "merges" not in described["model"]:
        scores = np.array([score for _, score in described["model"]["vocab"][:size]], np.float32)
        if scores.tolist() != [piece.score for piece in original.pieces]:
            return False
    ours = original.normalizer_spec
    # Converters add a prefix whatever the original says, so only its removal is a choice.
    return theirs.precompiled_charsmap == ours.precompiled_charsmap and theirs.add_dummy_prefix >= ours.add_dummy_prefix


def recovered_model(described: Json) -> ModelProto:
    """The nearest SentencePiece model to a Unigram or BPE tokenizer.json."""
    model = described["model"]
    model_type = TrainerSpec.BPE if "merges" in model else TrainerSpec.UNIGRAM
    return assembled_model(_pieces(described), model_type, _normalizer(described))


def written_tokens(described: Json) -> dict[int, AddedToken]:
    tokens = [dict(token) for token in described.get("added_tokens", [])]
    return {token.pop("id"): AddedToken(**token) for token in tokens}


def _pieces(described: Json) -> list[Piece]:
    model, added = described["model"], written_tokens(described)
    texts = _texts(model)
    if "merges" in model:
        # SentencePiece merges by the score of the result. Pieces that no merge makes keep a 0.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(_merges(model), 1)))}
        scores = [-float(ranks.get(text, len(text) == 1)) for text in texts]
        unknown = model["vocab"][model["unk_token"]]
    else:
        scores, unknown = [score for _, score in model["vocab"]], model["unk_id"]
    bytes_ = BYTE_PIECES if BYTE_PIECES.issubset(texts) else frozenset()

    def kind_of(index: int, text: str, score: float) -> Kind:
        if index == unknown:
            return Kind.UNKNOWN
        if text in bytes_:
            return Kind.BYTE
        if score == 0:
            return Kind.CONTROL if index in added and added[index].special else Kind.USER_DEFINED
        return Kind.NORMAL

    pieces = [
        Piece(text, score, kind_of(i, text, score)) for i, (text, score) in enumerate(zip(texts, scores, strict=True))
    ]
    while len(pieces) - 1 in added and pieces[-1].kind in (Kind.CONTROL, Kind.NORMAL):  # they were appended
        pieces.pop()
    return pieces


def _normalizer(described: Json) -> NormalizerSpec:
    steps = _encoding_steps(described)
    character_map = "".join(step.get("precompiled_charsmap") or "" for step in steps)
    unprefixed = {**_METASPACE, "prepend_scheme": "never"}, {**_METASPACE, "add_prefix_space": False}
    return NormalizerSpec(
        precompiled_charsmap=base64.b64decode(character_map),
        add_dummy_prefix=_has(steps, _PREPEND) or (_has(steps, _METASPACE) and not _has(steps, *unprefixed)),
        remove_extra_whitespaces=_has(steps, *_COLLAPSE_SPACES),
    )


def _has_float32_scores(model: Json) -> bool:
    """The tokenizers library trains in float64. Saving a file again can change a score's last digit."""
    scores = np.array([score for _, score in model["vocab"]], np.float64)
    return bool(np.allclose(scores, scores.astype(np.float32), rtol=1e-12, atol=0))


def _has_every_merge(described: Json) -> bool:
    """SentencePiece joins any two pieces that make a third. The tokenizers library learns one way to make each."""
    model = described["model"]
    if not model.get("fuse_unk") or model.get("unk_token") not in model["vocab"]:
        return False
    normal, merges = {piece.text for piece in _pieces(described) if piece.kind == Kind.NORMAL}, set(_merges(model))
    halves = ((text[:at], text[at:]) for text in normal for at in range(1, len(text)))
    return all(pair in merges for pair in halves if normal.issuperset(pair))


def _isolates_pieces(step: Json, model: Json) -> bool:
    """One converter keeps user-defined pieces whole by splitting on a pattern that lists them."""
    if not _has([step], {"type": "Split", "behavior": "Isolated", "invert": False}):
        return False
    return set(re.split(r"(?<!\\)\|", step["pattern"].get("Regex", ""))) <= set(map(re.escape, _texts(model)))


def _texts(model: Json) -> list[str]:
    vocabulary = model["vocab"]
    return sorted(vocabulary, key=vocabulary.get) if "merges" in model else [text for text, _ in vocabulary]


def _merges(model: Json) -> list[tuple[str, ...]]:
    return [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]


def _encoding_steps(described: Json) -> list[Json]:
    return [*_steps(described.get("normalizer")), *_steps(described.get("pre_tokenizer"))]


def _steps(part: Json | None) -> Iterator[Json]:
    if part and part["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "decoders"):
            for inner in part.get(key, []):
                yield from _steps(inner)
    elif part:
        yield part


def _has(steps: list[Json], *wanted: Json) -> bool:
    return any(all(step.get(key) == value for key, value in one.items()) for step in steps for one in wanted)

"""Recognises a tokenizer.json that is a plain conversion of a SentencePiece model, and recovers that model.

A conversion only approximates the model: it differs around spaces, and may lose byte fallback or user-defined pieces.
"""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pentode.runtime.files.tokenizer.added import AddedToken
from pentode.runtime.files.tokenizer.spiece_model import (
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


def has_converted_steps(described: Json) -> bool:
    """Whether it is a Unigram or a BPE, with only the steps that converters write."""
    model, steps, decoding = described["model"], _encoding_steps(described), list(_steps(described.get("decoder")))
    return (
        (model.get("fuse_unk", False) if "merges" in model else model.get("unk_id") is not None)
        and _has(steps, _METASPACE, _ESCAPE_SPACES)
        and all(_has([step], *_ENCODING_STEPS) or _isolates_pieces(step, model) for step in steps)
        and bool(decoding)
        and all(_has([step], *_DECODING_STEPS) for step in decoding)
    )


def has_converted_vocabulary(described: Json) -> bool:
    """Whether SentencePiece made it, where the original is not there to compare with."""
    model = described["model"]
    if "merges" in model:
        # SentencePiece joins any two pieces that make a third. The tokenizers library learns one way to make each.
        normal, merges = {piece.text for piece in _pieces(described) if piece.kind == Kind.NORMAL}, set(_merges(model))
        halves = ((text[:at], text[at:]) for text in normal for at in range(1, len(text)))
        return all(pair in merges for pair in halves if normal.issuperset(pair))
    # SentencePiece's scores are float32, up to a last digit that saving can change. The tokenizers library trains
    # in float64, and whole numbers were not trained at all.
    scores = np.array([score for _, score in model["vocab"]], np.float64)
    return bool(np.allclose(scores, scores.astype(np.float32), rtol=1e-12, atol=0) and (scores % 1).any())


def is_conversion_of(described: Json, original: ModelProto) -> bool:
    """Whether it has the original's rules and pieces, and after those only added tokens such as sentinels."""
    model, size = described["model"], len(original.pieces)
    texts, added = _texts(model), {token.content for token in written_tokens(described).values()}
    theirs, ours = _normalizer(described), original.normalizer_spec
    return (
        texts[:size] == [piece.piece for piece in original.pieces]
        and added.issuperset(texts[size:])
        and ("merges" in model or np.allclose(*_scores_in_both(model, original)))
        and theirs.precompiled_charsmap == ours.precompiled_charsmap
        # Converters add a prefix whatever the original says, so only its removal is a choice.
        and theirs.add_dummy_prefix >= ours.add_dummy_prefix
    )


def recovered_model(described: Json) -> ModelProto:
    """The nearest SentencePiece model to a Unigram or BPE tokenizer.json."""
    model = described["model"]
    model_type = TrainerSpec.BPE if "merges" in model else TrainerSpec.UNIGRAM
    return assembled_model(_pieces(described), model_type, _normalizer(described))


def written_tokens(described: Json) -> dict[int, AddedToken]:
    tokens = [dict(token) for token in described.get("added_tokens", [])]
    return {token.pop("id"): AddedToken(**token) for token in tokens}


def _scores_in_both(model: Json, original: ModelProto) -> tuple[list[float], list[float]]:
    """A control piece is never chosen, so a converter may give it any score."""
    scored = [(index, piece.score) for index, piece in enumerate(original.pieces) if piece.type != Kind.CONTROL]
    return [model["vocab"][index][1] for index, _ in scored], [score for _, score in scored]


def _pieces(described: Json) -> list[Piece]:
    model, added = described["model"], written_tokens(described)
    texts = _texts(model)
    if "merges" in model:
        scores, unknown = _merge_scores(model, added), model["vocab"].get(model["unk_token"])
    else:
        scores, unknown = [score for _, score in model["vocab"]], model["unk_id"]
    byte_pieces = BYTE_PIECES if BYTE_PIECES.issubset(texts) else frozenset()

    def kind_of(index: int) -> Kind:
        if index == unknown:
            return Kind.UNKNOWN
        if texts[index] in byte_pieces:
            return Kind.BYTE
        if scores[index] == 0:
            return Kind.CONTROL if index in added and added[index].special else Kind.USER_DEFINED
        return Kind.NORMAL

    pieces = list(map(Piece, texts, scores, map(kind_of, range(len(texts)))))
    while len(pieces) - 1 in added and pieces[-1].kind in (Kind.CONTROL, Kind.NORMAL):  # they were appended
        pieces.pop()
    return pieces


def _merge_scores(model: Json, added: Mapping[int, AddedToken]) -> list[float]:
    """SentencePiece ranks a merge by the score of its result. Control and user-defined pieces get 0."""
    scores = {text: -1.0 for text in model["vocab"] if len(text) == 1}
    for rank, pair in enumerate(_merges(model), 1):
        scores.setdefault("".join(pair), -rank)
    scores |= {token.content: 0.0 for token in added.values() if not token.normalized}
    return [scores.get(text, 0.0) for text in _texts(model)]


def _normalizer(described: Json) -> NormalizerSpec:
    steps = _encoding_steps(described)
    character_map = "".join(step.get("precompiled_charsmap") or "" for step in steps)
    unprefixed = {**_METASPACE, "prepend_scheme": "never"}, {**_METASPACE, "add_prefix_space": False}
    return NormalizerSpec(
        precompiled_charsmap=base64.b64decode(character_map),
        add_dummy_prefix=_has(steps, _PREPEND) or (_has(steps, _METASPACE) and not _has(steps, *unprefixed)),
        remove_extra_whitespaces=_has(steps, *_COLLAPSE_SPACES),
    )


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

"""Tokenizers for checkpoints that give only their vocabulary, built as T5's own tokenizer.json is."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_END, _SPACE = "</s>", "\N{LOWER ONE EIGHTH BLOCK}"
USUAL_SENTINELS, _BYTE_SENTINELS = 100, 125


class Kind(IntEnum):
    """Numbered as in SentencePiece and GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Piece(NamedTuple):
    text: str
    score: float
    kind: Kind


@dataclass(frozen=True)
class Vocabulary:
    pieces: list[Piece]
    character_map: bytes  # SentencePiece's compiled normalisation rules
    adds_prefix: bool
    collapses_spaces: bool


def missing_sentinels(pieces: list[Piece], count: int) -> list[Piece]:
    """From the last to the first. There are none if the pieces include them, as mT5's do."""
    if any(piece.text.endswith("<extra_id_0>") for piece in pieces):
        return []
    return [Piece(f"<extra_id_{i}>", 0.0, Kind.CONTROL) for i in reversed(range(count))]


def unigram_tokenizer(vocabulary: Vocabulary, sentinels: int) -> Tokenizer:
    pieces = vocabulary.pieces + missing_sentinels(vocabulary.pieces, sentinels)
    kinds = [piece.kind for piece in pieces]
    if Kind.UNKNOWN not in kinds or all(piece.text != _END for piece in pieces):
        raise ValueError(f"it lacks the unknown token or {_END}")
    if not all(math.isfinite(piece.score) for piece in pieces):
        raise ValueError("a piece's score is not finite")
    scores = [(piece.text, piece.score) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(scores, kinds.index(Kind.UNKNOWN), byte_fallback=Kind.BYTE in kinds))

    rules: list[Any] = [normalizers.Precompiled(vocabulary.character_map)] if vocabulary.character_map else []
    if vocabulary.collapses_spaces:
        rules.append(normalizers.Replace(Regex(" {2,}"), " "))
    scheme = "always" if vocabulary.adds_prefix else "never"
    tokenizer.normalizer = normalizers.Sequence(rules)
    spans_words = any(_SPACE in piece.text[1:] for piece in pieces)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=not spans_words)
    unprefix = [decoders.Replace(Regex(r"\A "), "")] if vocabulary.adds_prefix else []
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *unprefix]
    )
    whole = (piece for piece in pieces if piece.kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED))
    tokenizer.add_tokens([AddedToken(p.text, normalized=False, special=p.kind != Kind.USER_DEFINED) for p in whole])
    return _with_end_token(tokenizer)


def byte_tokenizer(add_more: Callable[[Tokenizer], object]) -> Tokenizer:
    """ByT5's: three special tokens, the 256 bytes, the sentinels, then any more."""
    special, letters = ["<pad>", _END, "<unk>"], sorted(pre_tokenizers.ByteLevel.alphabet())
    # ByteLevel spells a printable byte as itself, and the others in turn from U+0100.
    stand_ins = (letter for letter in letters if ord(letter) >= 256)
    spelt = [chr(byte) if chr(byte) in letters else next(stand_ins) for byte in range(256)]
    tokenizer = Tokenizer(models.BPE({text: index for index, text in enumerate(special + spelt)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.add_special_tokens([AddedToken(text, lstrip=True, rstrip=True) for text in special])
    tokenizer.add_special_tokens([f"<extra_id_{i}>" for i in range(_BYTE_SENTINELS)])
    add_more(tokenizer)
    # The decoder would take an added token's accented letters for bytes.
    accented = [token.content for token in tokenizer.get_added_tokens_decoder().values() if not token.content.isascii()]
    respell = [
        decoders.Replace(Regex(rf"\A{re.escape(text)}\z"), "".join(spelt[byte] for byte in text.encode()))
        for text in accented
    ]
    tokenizer.decoder = decoders.Sequence([*respell, decoders.ByteLevel()])
    return _with_end_token(tokenizer)


def _with_end_token(tokenizer: Tokenizer) -> Tokenizer:
    end = _END, tokenizer.token_to_id(_END)
    tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {_END}", special_tokens=[end])
    return tokenizer

"""The backend of a SentencePiece checkpoint: added tokens are cut out, and SentencePiece reads each span between."""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import torch
from sentencepiece import SentencePieceNormalizer, SentencePieceProcessor

from pentode.runtime.files.tokenizer.added import AddedToken, Splitter
from pentode.runtime.files.tokenizer.backend import REPLACEMENT, Parts
from pentode.runtime.files.tokenizer.config import TokenizerConfig
from pentode.runtime.files.tokenizer.spiece_model import SPACE, Kind, ModelProto

T5_CLASSES = "T5Tokenizer", "MT5Tokenizer"
USUAL_SENTINELS = 100
SENTINEL = re.compile(r"<extra_id_\d+>")
_SPANS_PER_THREAD = 256  # each call starts its own threads, which is what makes it safe in a forked child

Cut = TypeVar("Cut", int, str)  # an id or a piece


class SentencePiece:
    def __init__(self, model: ModelProto, added: Mapping[int, AddedToken], split_special_tokens: bool) -> None:
        self._processor = SentencePieceProcessor(model_proto=model.SerializeToString())
        self.added, self.split_special_tokens = added, split_special_tokens
        self.unknown_id: int | None = self._processor.unk_id()
        self._has_prefix = model.normalizer_spec.add_dummy_prefix and not model.trainer_spec.treat_whitespace_as_suffix

        # Only the character map applies to added tokens: spaces are dealt with in each span.
        self._normalizer = SentencePieceNormalizer(
            model_proto=ModelProto(normalizer_spec=model.normalizer_spec).SerializeToString(),
            add_dummy_prefix=False,
            escape_whitespaces=False,
            remove_extra_whitespaces=False,
        )
        raw, normalized = {}, {}
        for index, token in added.items():
            if split_special_tokens if token.special else is_user_defined(model, index, token):
                continue
            # An added newline would be normalized to a space, and then every space would become that token.
            if token.normalized and (content := self._normalizer.Normalize(token.content)).strip():
                normalized[index] = replace(token, content=content)
            else:
                raw[index] = token
        self._raw, self._normalized = Splitter(raw), Splitter(normalized) if normalized else None

    def model(self) -> ModelProto:
        return ModelProto.FromString(self._processor.serialized_model_proto())

    def serialized(self) -> str:
        """In base64, since the gguf library takes seconds to write a megabyte as an array."""
        return base64.b64encode(self._processor.serialized_model_proto()).decode()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        rows = [self._split(text) for text in texts]
        encoded = iter(self._encode_spans([part for row in rows for part in row if isinstance(part, str)]))
        sequences: list[list[int]] = [[] for _ in rows]
        for ids, row in zip(sequences, rows, strict=True):
            for part in row:
                ids += next(encoded) if isinstance(part, str) else [part]
        return sequences

    def decode(self, sequences: Sequence[Sequence[int]], skip_special_tokens: bool) -> list[str]:
        spelling = self.spellings(skip_special_tokens)
        size, prefix = len(spelling), b" " if self._has_prefix else b""
        joined = (b"".join([spelling[index] for index in ids if index < size]) for ids in sequences)
        return [data.removeprefix(prefix).decode(errors="replace") for data in joined]

    def decode_partial(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        return self.decode([ids], skip_special_tokens)[0].rstrip(REPLACEMENT)  # a character's bytes may be to come

    def spellings(self, skip_special_tokens: bool) -> list[bytes]:
        return self._spelling_without_special if skip_special_tokens else self._spelling

    def unknown_text(self, text: str) -> str:
        spans = (part for part in self._split(text) if isinstance(part, str))
        pieces = (piece for span in spans for piece in self._processor.EncodeAsPieces(span))
        return "".join(p for p in pieces if self._processor.PieceToId(p) == self.unknown_id).replace(SPACE, " ")

    def _split(self, text: str) -> list[str | int]:
        parts = list(self._raw.split(text))
        if self._normalized is None:
            return parts
        finer: list[str | int] = []
        for part in parts:
            inner = list(self._normalized.split(self._normalizer.Normalize(part))) if isinstance(part, str) else []
            finer += inner if any(isinstance(x, int) for x in inner) else [part]
        return finer

    def _encode_spans(self, spans: list[str]) -> Iterable[list[int]]:
        return self._cut(spans, int)

    def _cut(self, spans: list[str], kind: type[Cut]) -> list[list[Cut]]:
        if len(spans) == 1:  # a list would wait for a thread to start
            return [self._processor.Encode(spans[0], out_type=kind)]
        threads = min(torch.get_num_threads(), 1 + len(spans) // _SPANS_PER_THREAD)
        encoded: list[list[Cut]] = self._processor.Encode(spans, out_type=kind, num_threads=threads)
        return encoded

    def _piece_spellings(self) -> list[bytes]:
        return [spelt(piece.piece, piece.type == Kind.BYTE) for piece in self.model().pieces]

    @cached_property
    def _spelling(self) -> list[bytes]:
        """Each id's text in UTF-8. SentencePiece's own decoder knows no added tokens, and always drops special ones."""
        spelling = self._piece_spellings()
        spelling += [b""] * (max(self.added, default=0) + 1 - len(spelling))
        for index, token in self.added.items():
            spelling[index] = spelt(token.content)
        return spelling

    @cached_property
    def _spelling_without_special(self) -> list[bytes]:
        special = {index for index, token in self.added.items() if token.special}
        return [b"" if index in special else data for index, data in enumerate(self._spelling)]


def spelt(piece: str, is_byte: bool = False) -> bytes:
    return bytes.fromhex(piece[3:5]) if is_byte else piece.replace(SPACE, " ").encode()


def is_user_defined(model: ModelProto, index: int, token: AddedToken) -> bool:
    """Some converters list user-defined pieces as added tokens, but SentencePiece finds those within a span."""
    is_piece = index < len(model.pieces) and model.pieces[index].type == Kind.USER_DEFINED
    return is_piece and not token.special and not token.normalized


def t5_parts(model: ModelProto, config: TokenizerConfig, written: Mapping[int, AddedToken], sentinels: int) -> Parts:
    """As transformers' T5Tokenizer has it: sentinels follow the pieces, and a text ends with the end token."""
    names, texts = model.trainer_spec, [piece.piece for piece in model.pieces]
    if "eos_token" not in config.values and names.eos_piece not in texts:
        raise config.error(f"it lacks the end token {names.eos_piece}")
    config = config.with_defaults(eos_token=names.eos_piece, pad_token=names.pad_piece)
    known = [*texts, *config.numbered(), *(token.content for token in written.values())]
    if not any(text.endswith("<extra_id_0>") for text in known):  # mT5's are pieces that start with a space
        last = len(texts) + sentinels - 1
        written = {last - i: AddedToken(f"<extra_id_{i}>", special=True) for i in range(sentinels)} | dict(written)
    backend = sentencepiece_backend(model, config, written)
    return Parts(backend, config.settings([], [config.id_of("eos_token", backend.added)]))


def sentencepiece_backend(
    model: ModelProto, config: TokenizerConfig, written: Mapping[int, AddedToken]
) -> SentencePiece:
    """Control pieces and sentinels are special without being listed."""
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    special = {i: piece.piece for i, piece in enumerate(model.pieces) if piece.type in (Kind.CONTROL, Kind.UNKNOWN)}
    if config.extra_ids(USUAL_SENTINELS):
        known = config.numbered() | ids
        special |= {known[text]: text for text in filter(SENTINEL.fullmatch, known)}
    implied = {index: AddedToken(text, special=True) for index, text in special.items()}
    written = {index: token for index, token in written.items() if not is_user_defined(model, index, token)}
    added = config.added_tokens(len(model.pieces), ids.get, implied=implied, written=written)
    return SentencePiece(model, added, config.get("split_special_tokens", False))

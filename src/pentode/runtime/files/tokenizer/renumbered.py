"""SentencePiece that only cuts a text into pieces. A vocab.json numbers them."""

import re
from collections.abc import Iterable, Mapping

from pentode.runtime.files.tokenizer.added import AddedToken
from pentode.runtime.files.tokenizer.spiece import SentencePiece, spelt
from pentode.runtime.files.tokenizer.spiece_model import BYTE_PIECES, SPACE, ModelProto

MARIAN_CODE = re.compile(r">>(.*?)<<", re.DOTALL)


class Renumbered(SentencePiece):
    def __init__(
        self,
        model: ModelProto,
        added: Mapping[int, AddedToken],
        split_special_tokens: bool,
        vocabulary: Mapping[str, int],
    ) -> None:
        super().__init__(model, added, split_special_tokens)
        self.vocabulary, self.unknown_id = vocabulary, vocabulary["<unk>"]
        self._has_bytes = model.trainer_spec.byte_fallback

    def unknown_text(self, text: str) -> str:
        rows = self._pieces([part for part in self._split(text) if isinstance(part, str)])
        return "".join(piece for row in rows for piece in row if piece not in self.vocabulary).replace(SPACE, " ")

    def _encode_spans(self, spans: list[str]) -> Iterable[list[int]]:
        id_of, unknown = self.vocabulary.get, self.vocabulary["<unk>"]
        return [[id_of(piece, unknown) for piece in row] for row in self._pieces(spans)]

    def _pieces(self, spans: list[str]) -> list[list[str]]:
        """What the model does not know is a piece too, and the vocabulary may have it from the other language."""
        return self._cut(spans, str)

    def _piece_spellings(self) -> list[bytes]:
        spelling = [b""] * (max(self.vocabulary.values()) + 1)
        for piece, index in self.vocabulary.items():
            spelling[index] = spelt(piece, self._has_bytes and piece in BYTE_PIECES)
        return spelling


class Marian(Renumbered):
    """A code such as >>fra<< at the start of a span is one piece."""

    def _pieces(self, spans: list[str]) -> list[list[str]]:
        codes = [match[0] if (match := MARIAN_CODE.match(span)) else "" for span in spans]
        rows = super()._pieces([span[len(code) :] for span, code in zip(spans, codes, strict=True)])
        return [[code, *row] if code else row for code, row in zip(codes, rows, strict=True)]

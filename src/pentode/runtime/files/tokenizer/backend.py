"""The two parts of a tokenizer: a backend that knows the vocabulary, and settings that mean the same for any."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from pentode.runtime.files.tokenizer.languages import Languages

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Backend(Protocol):
    unknown_id: int | None
    split_special_tokens: bool  # whether a special token in a text is read as ordinary characters

    def serialized(self) -> str:
        """Its vocabulary's own file."""

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Without start or end tokens. Other threads run meanwhile."""

    def decode(self, sequences: Sequence[Sequence[int]], skip_special_tokens: bool) -> list[str]:
        """An id past the vocabulary, of a spare embedding row, gives no text."""

    def decode_partial(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        """The start of their text that no further id can change."""

    def spellings(self, skip_special_tokens: bool) -> list[bytes]:
        """What each id adds in the middle of a text. It may be part of a character."""

    def unknown_text(self, text: str) -> str:
        """The characters that become the unknown token."""


@dataclass(frozen=True)
class Settings:
    start_ids: list[int]
    end_ids: list[int]
    clean_up_tokenization_spaces: bool = False
    truncation_side: str = "right"
    strips: bool = False  # the spaces around a decoded text
    languages: Languages | None = None


class Parts(NamedTuple):
    backend: Backend
    settings: Settings
    target: Backend | None = None  # for answers, if the backend only reads inputs

"""Text to ids and back, by a checkpoint's own tokenizer.json."""

import os
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from pentode.core.errors import ArgumentError, ModelError, first_line
from pentode.files.source import open_source, read_text

FILENAME = "tokenizer.json"


class Tokenizer:
    def __init__(self, path: Path) -> None:
        text = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a Rust panic is not an Exception
            raise ModelError(f"{path} is truncated or damaged: download it again ({first_line(error)})") from None
        # A file saved after training often carries these, and would cut input short without a word.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    @classmethod
    def open(cls, source: str | os.PathLike[str]) -> "Tokenizer":
        """From a hub id, a folder, or the file itself."""
        is_file = isinstance(source, str | os.PathLike) and os.path.isfile(source)
        return cls(Path(source) if is_file else open_source(source).require(FILENAME))

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"the text is not valid Unicode at character {error.start}: give it as UTF-8") from None
        ids: list[int] = self._tokenizer.encode(text).ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens, and ids of spare embedding rows, give no text."""
        text: str = self._tokenizer.decode(ids, skip_special_tokens=True)
        return text

"""A document as parts that are answered one by one, and the breaks that join the answers."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple


class Split(NamedTuple):
    parts: list[str]
    breaks: list[str]  # the whitespace before each part, and after the last

    def joined(self, answers: Sequence[str]) -> str:
        pieces = [self.breaks[0]]
        for number, (answer, after) in enumerate(zip(answers, self.breaks[1:], strict=True), 1):
            # Chinese and Japanese have no space between sentences, and their translations may need one.
            is_spaced = number < len(answers) and answer[-1:].isascii()
            pieces += answer, after or " " * is_spaced
        return "".join(pieces)


def split(text: str, unit: str) -> Split:
    """No sentence runs past the end of a line."""
    pieces = text.splitlines(keepends=True)
    if unit == "sentences":
        pieces = [sentence for line in pieces for sentence in _sentences(line)]
    parts, breaks = [], [""]
    for piece in pieces:
        before, part, after = piece.partition(piece.strip()) if _has_text(piece) else (piece, "", "")
        breaks[-1] += before
        if part:
            parts.append(part)
            breaks.append(after)
    return Split(parts, breaks)


def _has_text(piece: str) -> bool:
    """A model would make up an answer to a lone byte order mark, or a space of no width."""
    return any(not letter.isspace() and unicodedata.category(letter) not in ("Cf", "Cc") for letter in piece)


def _sentences(line: str) -> list[str]:
    from sentencex import get_sentence_boundaries  # which most calls need not wait for

    starts = [0, *(found["start_index"] for found in get_sentence_boundaries("en", line))]
    return [line[start:end] for start, end in zip(starts, [*starts[1:], len(line)], strict=True)]

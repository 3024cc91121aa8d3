"""Added tokens, special or not, which are cut out of a text before the rest of it is tokenized."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

_WORD_CATEGORIES = "L", "M", "Nd", "Nl", "Pc"


@dataclass(frozen=True)
class AddedToken:
    """The fields are those of the tokenizers library."""

    content: str
    special: bool = False
    normalized: bool = False  # it is looked for in the normalized text
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class Splitter:
    """Finds added tokens as the tokenizers library does: the leftmost first, and there the longest."""

    def __init__(self, tokens: Mapping[int, AddedToken]) -> None:
        self._tokens = {token.content: (index, token) for index, token in tokens.items()}
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def split(self, text: str) -> Iterator[str | int]:
        """The tokens' ids, and the spans of text around them."""
        done = 0
        for match in self._pattern.finditer(text):
            (index, token), (start, end) = self._tokens[match[0]], match.span()
            if token.single_word and any(map(_is_of_word, text[start - 1 : start] + text[end : end + 1])):
                continue
            if span := text[done:start].rstrip() if token.lstrip else text[done:start]:
                yield span
            yield index
            done = end
            while token.rstrip and text[done : done + 1].isspace():
                done += 1
        if done < len(text):
            yield text[done:]


def _is_of_word(character: str) -> bool:
    return unicodedata.category(character).startswith(_WORD_CATEGORIES)

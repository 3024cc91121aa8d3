"""Plain text: each line is a row of one column."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pentode.jobs.columns import DEFAULT_COLUMN
from pentode.jobs.readers.table import Row, Table
from pentode.jobs.readers.text import UNDECODABLE, Text, mended

_FIRST_LINES = {
    "jsonl": r'\{\s*"[^"]*"\s*:.*\}',
    "tsv": rf"(?=.*\t)(.*\t)?{DEFAULT_COLUMN}(\t.*)?",
    "csv": rf'(?=.*[,;])(.*[,;])?"?{DEFAULT_COLUMN}"?([,;]\S.*)?',
}


class Lines(Table):
    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        super().__init__(path, name)
        self._text = Text(path, name, encoding)
        by_blankness = Counter(not line.strip() for _, line in self._text.lines())
        self.columns, self.count, self.blanks = {DEFAULT_COLUMN: {str}}, by_blankness.total(), by_blankness[True]

    def resembles(self) -> str | None:
        """Another format that its first line suggests. A pipe has no suffix, and Excel saves TSV as .txt."""
        first = next((line.strip() for _, line in self._text.lines()), "")
        return next((name for name, shape in _FIRST_LINES.items() if re.fullmatch(shape, first, re.IGNORECASE)), None)

    def rows(self) -> Iterator[Row]:
        for number, line in self._text.lines():
            text = mended(line)
            problem = None if text == line else UNDECODABLE
            yield Row(number, {DEFAULT_COLUMN: text.removesuffix("\n")}, problem, is_blank=not text.strip())

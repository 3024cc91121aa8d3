"""Plain text: each line is a row of one column."""

from collections.abc import Iterator
from pathlib import Path

from pentode.jobs.columns import DEFAULT_COLUMN
from pentode.jobs.readers.table import Row, Table
from pentode.jobs.readers.text import UNDECODABLE, Text, mended


class Lines(Table):
    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        super().__init__(path, name)
        self._text = Text(path, name, encoding)
        self.columns, self.count = {DEFAULT_COLUMN: {str}}, sum(1 for _ in self._text.lines())

    def rows(self) -> Iterator[Row]:
        for number, line in self._text.lines():
            text = mended(line)
            problem = None if text == line else UNDECODABLE
            yield Row(number, {DEFAULT_COLUMN: text.removesuffix("\n")}, problem, is_blank=not text.strip())

"""Plain text: each line is a row of one column."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pentode.jobs.columns import matching
from pentode.jobs.readers.header import HEADER_WITHIN
from pentode.jobs.readers.table import Row
from pentode.jobs.readers.text import UNDECODABLE, TextTable, mended
from pentode.runtime.template import DEFAULT_COLUMN

_JSON_OBJECT = re.compile(r'\[?\s*\{\s*"[^"]*"\s*:.*\}[\],]?')
_COLUMN_NAME = re.compile(r"([^\W\d][\w ]{0,40})?", re.ASCII)


class Lines(TextTable):
    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        super().__init__(path, name, encoding)
        by_blankness = Counter(not line.strip() for _, line in self.lines())
        self.columns, self.count, self.blanks = {DEFAULT_COLUMN: {str}}, by_blankness.total(), by_blankness[True]

    def resembles(self) -> str | None:
        """Another format that its first lines suggest. A pipe has no suffix, and Excel saves TSV as .txt."""
        top = [line for _, line in islice(self.lines(), HEADER_WITHIN) if line.strip()]
        if top and _JSON_OBJECT.fullmatch(top[0].strip()):
            return "jsonl"
        return next(("tsv" if x == "\t" else "csv" for x in "\t,;|" if top and _is_table(top, x)), None)

    def rows(self) -> Iterator[Row]:
        for number, line in self.lines():
            text = mended(line)
            problem = None if text == line else UNDECODABLE
            yield Row(number, {DEFAULT_COLUMN: text.rstrip("\r\n")}, problem, is_blank=not text.strip())


def _is_table(top: list[str], delimiter: str) -> bool:
    """Prose has commas too, but with a space after them, and its tabs only indent."""
    with suppress(csv.Error):
        header, *rows = csv.reader(top, delimiter=delimiter)
        if sum(map(bool, header)) > 1 and (delimiter == "\t" or all(map(_COLUMN_NAME.fullmatch, header))):
            return bool(matching(DEFAULT_COLUMN, header)) or {len(row) for row in rows} == {len(header)}
    return False

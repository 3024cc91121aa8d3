"""CSV and TSV, below the header."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from pentode.core.errors import ArgumentError
from pentode.jobs.columns import matching
from pentode.jobs.escaping import unescaped
from pentode.jobs.readers.header import HEADER_WITHIN, find_header, given_header
from pentode.jobs.readers.records import LONGEST_CELL, Records
from pentode.jobs.readers.table import Row
from pentode.jobs.readers.text import UNDECODABLE, TextTable, mended


class Delimited(TextTable):
    def __init__(
        self, path: Path, name: str, encoding: str | None, usual: str, wanted: Sequence[str], header: str | None
    ) -> None:
        """`header` names the columns of a file that does not."""
        super().__init__(path, name, encoding)
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
        top = [mended(line) for _, line in islice(self.lines(), HEADER_WITHIN)]
        self.header = find_header(top, name, usual, wanted) if header is None else given_header(top, header, usual)
        for column in wanted:
            if len(matching(column, self.header.names)) > 1:
                raise ArgumentError(f"{name} has several columns called {column!r}: rename all but one")
        self.columns = {column: {str} for column in _distinct(self.header.names)}
        self.count = sum(1 for _ in self._records())

    def rows(self) -> Iterator[Row]:
        for number, cells, problem, text in self._records():
            if (readable := mended(text)) != text:
                cells, problem = list(map(mended, cells)), UNDECODABLE
            yield Row(number, dict(zip(self.columns, cells, strict=False)), problem, readable)

    def prompt_cells(self, row: Row) -> dict[str, Any]:
        """Without our escape, so that jobs can be chained, and the same whichever way the file ends its lines."""
        if "'" not in row.text and "\r" not in row.text:
            return row.cells
        return {name: unescaped(cell).replace(self._line_end, "\n") for name, cell in row.cells.items()}

    def _records(self) -> Records:
        return Records(dropwhile(lambda pair: pair[0] <= self.header.last_line, self.lines()), self.header, self.name)


def _distinct(names: list[str]) -> Iterator[str]:
    """Repeats get .1, .2 and so on, as in pandas."""
    repeats: Counter[str] = Counter()
    taken = set(names)
    for name in names:
        new = name
        while repeats[name] and new in taken:
            new = f"{name}.{repeats[name]}"
            repeats[name] += 1
        repeats[name] = max(repeats[name], 1)
        taken.add(new)
        yield new

"""Plain lines, JSON Lines, CSV and TSV, all in UTF-8."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from pentode.jobs.writers.writer import Answered, Layout, Writer, as_json, as_text, utf8

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-]\d[\d.,]*([eE][+-]?\d+)?\s*|\s*[+-]\.\d+\s*")


class LinesWriter(Writer):
    """The answers alone, with tabs between them."""

    def encode(self, rows: Sequence[Answered]) -> bytes:
        lines = ("\t".join(" ".join(as_text(x).replace("\t", " ").splitlines()) for x in row.answers) for row in rows)
        return utf8("".join(f"{line}\n" for line in lines))


class JsonLinesWriter(Writer):
    def encode(self, rows: Sequence[Answered]) -> bytes:
        added = self.layout.added
        objects = (row.cells | dict(zip(added, (*row.answers, row.error), strict=True)) for row in rows)
        return utf8("".join(f"{as_json(row)}\n" for row in objects))


class DelimitedWriter(Writer):
    def __init__(self, layout: Layout, delimiter: str) -> None:
        super().__init__(layout)
        self._delimiter = delimiter

    def start(self) -> bytes:
        return self._lines([[*self.layout.table.columns, *self.layout.added]])

    def encode(self, rows: Sequence[Answered]) -> bytes:
        columns = self.layout.table.columns
        return self._lines([*map(row.cells.get, columns), *row.answers, row.error] for row in rows)

    def _lines(self, rows: Iterable[Sequence[object]]) -> bytes:
        text = io.StringIO()
        usual = csv.writer(text, delimiter=self._delimiter, lineterminator="\n")
        quoting = csv.writer(text, delimiter=self._delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL)
        for row in rows:
            cells = [_inert(as_text(value)) for value in row]
            (quoting if "\r" in "".join(cells) else usual).writerow(cells)  # before 3.13, Python leaves a CR bare
        return utf8(text.getvalue())


def _inert(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell

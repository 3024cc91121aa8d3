"""Plain lines, JSON Lines, CSV and TSV, all in UTF-8."""

import codecs
import csv
import io
import operator
from collections.abc import Iterable, Sequence

from pentode.jobs.escaping import escaped_copy, escaped_text
from pentode.jobs.readers.delimited import Delimited
from pentode.jobs.writers.writer import Answered, Encoded, Layout, Writer, as_json, as_text, utf8


class LinesWriter(Writer):
    """The answers alone, with tabs between them."""

    def encode(self, rows: Sequence[Answered]) -> Encoded:
        lines = ("\t".join(" ".join(as_text(x).replace("\t", " ").splitlines()) for x in row.answers) for row in rows)
        return Encoded(utf8("".join(f"{line}\n" for line in lines)))


class JsonLinesWriter(Writer):
    def encode(self, rows: Sequence[Answered]) -> Encoded:
        added = self.layout.added
        objects = (row.cells | dict(zip(added, (*row.answers, row.error), strict=True)) for row in rows)
        return Encoded(utf8("".join(f"{as_json(row)}\n" for row in objects)))


class DelimitedWriter(Writer):
    def __init__(self, layout: Layout, delimiter: str) -> None:
        super().__init__(layout)
        self._delimiter = delimiter
        of_input = escaped_copy if isinstance(layout.table, Delimited) else escaped_text
        self._escapes = [of_input] * len(layout.table.columns) + [escaped_text] * len(layout.added)

    def start(self) -> bytes:
        mark = codecs.BOM_UTF8 if self.layout.table.has_byte_order_mark else b""  # Excel needs it to read UTF-8
        return mark + self._lines([[*self.layout.table.columns, *self.layout.added]]).data

    def encode(self, rows: Sequence[Answered]) -> Encoded:
        columns = self.layout.table.columns
        return self._lines([*map(row.cells.get, columns), *row.answers, row.error] for row in rows)

    def _lines(self, rows: Iterable[Sequence[object]]) -> Encoded:
        text, escaped_rows = io.StringIO(), 0
        usual = csv.writer(text, delimiter=self._delimiter, lineterminator="\n")
        quoting = csv.writer(text, delimiter=self._delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL)
        for row in rows:
            plain = list(map(as_text, row))
            cells = list(map(operator.call, self._escapes, plain))
            escaped_rows += cells != plain
            # Before 3.13, Python leaves a CR bare. And a lone quoted cell of several lines can look like several rows.
            whole = "".join(cells)
            (quoting if "\r" in whole or "\n" in whole else usual).writerow(cells)
        return Encoded(utf8(text.getvalue()), escaped_rows)

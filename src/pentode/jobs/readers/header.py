"""The top of a CSV or TSV. Its header is found by the columns that the job needs, and that settles the delimiter."""

import csv
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from pentode.core.errors import ArgumentError
from pentode.jobs.columns import listed, matching

log = logging.getLogger("pentode")

DELIMITERS = ",;\t|"
HEADER_WITHIN = 30  # lines


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    last_line: int
    is_spaced: bool
    """A space follows each delimiter, as when a table is typed."""

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))

    def has(self, wanted: Sequence[str]) -> bool:
        return all(matching(column, self.names) for column in wanted)


def find_header(top: list[str], name: str, usual: str, wanted: Sequence[str]) -> Header:
    """`top` is the file's first lines. Of two delimiters that do as well, the `usual` one is taken."""
    readings = [list(_rows(top, delimiter)) for delimiter in usual + DELIMITERS]
    if found := [pair for rows in readings for pair in _candidates(rows, wanted)]:
        header, titles = max(found, key=lambda pair: len(pair[0].names))
        if titles:
            log.warning("%s: skipping what is above the header on line %d", name, header.last_line)
        return header
    if not (rows := [row for rows in readings for row in rows]):
        return Header([], usual, len(top), is_spaced=False)
    widest = max(rows, key=lambda row: row.filled)
    lower = next((row for row in rows if row.has(wanted)), None)
    cure = (
        f"if line {lower.last_line} is the header, delete those above it" if lower else "give --header if it has none"
    )
    absent = next((column for column in wanted if not widest.has([column])), wanted[0])
    raise ArgumentError(f"{name} has no column {absent!r}: name one that it has ({listed(widest.names)}), or {cure}")


def given_header(top: list[str], names: str, usual: str) -> Header:
    """For a file that has none. The delimiter is the one that gives most rows a cell for each name."""
    columns = [name.strip() for name in names.split(",")]

    def fit(delimiter: str) -> tuple[int, int]:
        fitting = [row for row in _rows(top, delimiter) if len(row.names) == len(columns) > 1]
        return len(fitting), sum(not row.is_spaced for row in fitting)  # a comma and a space may be prose

    delimiter = max(usual + DELIMITERS, key=fit)
    fitting, unspaced = fit(delimiter)
    return Header(columns, delimiter, 0, is_spaced=fitting > unspaced == 0)


def _rows(top: list[str], delimiter: str) -> Iterator[Header]:
    """Each one that is not empty, as a header."""
    reader = csv.reader(top, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):
        for cells in reader:
            if any(names := [cell.strip() for cell in cells]):
                line = top[reader.line_num - 1].rstrip().removesuffix(delimiter)
                yield Header(
                    names, delimiter, reader.line_num, line.count(f"{delimiter} ") == line.count(delimiter) > 0
                )


def _candidates(rows: list[Header], wanted: Sequence[str]) -> Iterator[tuple[Header, int]]:
    """Rows that could be the header, each with the number of titles above it."""
    for place, row in enumerate(rows):
        if row.has(wanted) and all(_is_title(above, row) for above in rows[:place]):
            # A row of data may hold the name too, so a header below a title must fit the rows that follow it.
            fits = [len(below.names) >= row.filled for below in rows[place + 1 :]]
            if not place or 2 * sum(fits) >= len(fits) > 0:
                yield row, place
            if row.filled > 1:  # one cell, such as "Reviews", may be the title of a table with that column
                return


def _is_title(above: Header, row: Header) -> bool:
    """A row as wide as one below it is the header or data, and the lower one only happens to hold the name."""
    return above.filled < row.filled or (above.is_spaced and not row.is_spaced and row.filled > 1)

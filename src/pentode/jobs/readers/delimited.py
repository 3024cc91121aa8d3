"""CSV and TSV. The header is found by the columns that the job needs, and that also settles the delimiter."""

import csv
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path
from typing import NamedTuple

from pentode.core.errors import ArgumentError
from pentode.jobs.columns import matching
from pentode.jobs.readers.table import Row, Table
from pentode.jobs.readers.text import UNDECODABLE, Text, mended

log = logging.getLogger("pentode")

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # lines
_LONGEST_CELL = 2**22  # characters, which bounds what an unclosed quote can swallow


class _Header(NamedTuple):
    is_whole: bool  # it has every column that is wanted
    names: list[str]
    delimiter: str
    last_line: int
    titles: int  # lines above it that are not empty


class Delimited(Table):
    def __init__(
        self, path: Path, name: str, encoding: str | None, usual: str, wanted: Sequence[str], header: str | None
    ) -> None:
        """`header` names the columns of a file that does not."""
        super().__init__(path, name)
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        self._text = Text(path, name, encoding)
        top = [line for _, line in islice(self._text.lines(), _HEADER_WITHIN)]
        readings = [_find_header(top, delimiter, wanted) for delimiter in usual + _DELIMITERS]
        if header is not None:
            names = header.split(",")
            fitting = (x.delimiter for x in readings if len(x.names) == len(names) > 1)
            self._header = _Header(True, names, next(fitting, usual), 0, 0)
        else:
            self._header = max(readings, key=lambda reading: (reading.is_whole, len(reading.names)))
        for column in wanted:
            if len(matching(column, self._header.names)) > 1:
                raise ArgumentError(f"{name} has several columns called {column!r}: rename all but one")
        if self._header.titles:
            log.warning("%s: skipping what is above the header on line %d", name, self._header.last_line)
        self.columns = {column: {str} for column in _distinct(self._header.names)}
        self.count = sum(1 for _ in self._records())

    def rows(self) -> Iterator[Row]:
        for number, cells, problem in self._records():
            if not all(map(str.isascii, cells)) and (readable := list(map(mended, cells))) != cells:
                cells, problem = readable, UNDECODABLE
            yield Row(number, dict(zip(self.columns, cells, strict=False)), problem)

    def _records(self) -> Iterator[tuple[int, list[str], str | None]]:
        delimiter, width = self._header.delimiter, len(self.columns)
        lines = _Rewindable(dropwhile(lambda pair: pair[0] <= self._header.last_line, self._text.lines()))
        reader = csv.reader(lines, delimiter=delimiter, strict=True)
        while True:
            lines.taken.clear()
            try:
                cells = next(reader)
                problem = _misfit(cells, width)
            except StopIteration:
                return
            except csv.Error:
                cells, problem = [], "a quote is unclosed or misplaced: quote the cell, and double the quotes inside it"
            number, first = lines.taken[0]
            # Most TSV knows no quoting, so a quote that seems to join whole rows is just a character.
            is_joined = delimiter == "\t" and len(lines.taken) > 1 and lines.each_has("\t", width - 1)
            if problem or is_joined:
                bare = first.removesuffix("\n")
                literal = [bare] if width == 1 else bare.split(delimiter)
                if len(literal) == width and (delimiter == "\t" or width == 1):
                    cells, problem = literal, None
                    lines.keep_first()
                elif not cells:
                    cells = literal
                    lines.keep_first()
            if any(map(str.strip, cells)):
                yield number, cells, problem


class _Rewindable:
    """Lines for the parser. It gives back those that a bad quote swallowed, so that they are rows again."""

    def __init__(self, lines: Iterator[tuple[int, str]]) -> None:
        self._lines = lines
        self._again: list[tuple[int, str]] = []
        self.taken: list[tuple[int, str]] = []

    def __iter__(self) -> "_Rewindable":
        return self

    def __next__(self) -> str:
        self.taken.append(self._again.pop() if self._again else next(self._lines))
        return self.taken[-1][1]

    def each_has(self, character: str, count: int) -> bool:
        return count > 0 and all(line.count(character) == count for _, line in self.taken if line.strip())

    def keep_first(self) -> None:
        self._again += reversed(self.taken[1:])


def _misfit(cells: list[str], width: int) -> str | None:
    if len(cells) < width or any(map(str.strip, cells[width:])):
        return f"the header has {width} cells and this row has {len(cells)}"
    return None


def _find_header(top: list[str], delimiter: str, wanted: Sequence[str]) -> _Header:
    """The first row that has the wanted names, below narrower ones only. Failing that, the first of the widest."""
    reader = csv.reader(map(mended, top), delimiter=delimiter)
    widest, most, titles = _Header(False, [], delimiter, len(top), 0), 0, 0
    try:
        for cells in reader:
            names = [cell.strip() for cell in cells]
            filled = sum(map(bool, names))
            # A row as wide as this one, above it, is the header or data: this one only happens to hold the name.
            if (filled > most or most <= 1) and all(matching(column, names) for column in wanted):
                return _Header(True, names, delimiter, reader.line_num, titles)
            if filled > most:
                widest, most = widest._replace(names=names, last_line=reader.line_num), filled
            titles += filled > 0
    except csv.Error:
        pass
    return widest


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

"""CSV and TSV, below the header."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path

from pentode.core.errors import ArgumentError
from pentode.jobs.columns import matching
from pentode.jobs.readers.header import HEADER_WITHIN, find_header, given_header
from pentode.jobs.readers.table import Row, Table
from pentode.jobs.readers.text import UNDECODABLE, Text, mended

_LONGEST_CELL = 2**22  # characters, which bounds what an unclosed quote can swallow
_HIDDEN_CR = "\ud800"  # the parser takes a bare CR for the end of a row


class Delimited(Table):
    def __init__(
        self, path: Path, name: str, encoding: str | None, usual: str, wanted: Sequence[str], header: str | None
    ) -> None:
        """`header` names the columns of a file that does not."""
        super().__init__(path, name)
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        self._text = Text(path, name, encoding)
        top = [mended(line) for _, line in islice(self._text.lines(), HEADER_WITHIN)]
        self._header = find_header(top, name, usual, wanted) if header is None else given_header(top, header, usual)
        for column in wanted:
            if len(matching(column, self._header.names)) > 1:
                raise ArgumentError(f"{name} has several columns called {column!r}: rename all but one")
        self.columns = {column: {str} for column in _distinct(self._header.names)}
        self.count = sum(1 for _ in self._records())

    def rows(self) -> Iterator[Row]:
        for number, cells, problem in self._records():
            if not all(map(str.isascii, cells)) and (readable := list(map(mended, cells))) != cells:
                cells, problem = readable, UNDECODABLE
            yield Row(number, dict(zip(self.columns, cells, strict=False)), problem)

    def _records(self) -> Iterator[tuple[int, list[str], str | None]]:
        delimiter, width = self._header.delimiter, len(self.columns)
        named = max((place for place, name in enumerate(self._header.names, 1) if name), default=0)
        lines = _Rewindable(dropwhile(lambda pair: pair[0] <= self._header.last_line, self._text.lines()))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=self._header.is_spaced, strict=True)
        while True:
            lines.taken.clear()
            try:
                cells = [cell.replace(_HIDDEN_CR, "\r") for cell in next(reader)]
                problem = _misfit(cells, named, width)
            except StopIteration:
                return
            except csv.Error:
                cells, problem = [], "a quote is unclosed or misplaced: quote the cell, and double the quotes inside it"
            number, first = lines.taken[0]
            # Most TSV knows no quoting, so a quote that seems to join whole rows is just a character.
            is_joined = delimiter == "\t" and len(lines.taken) > 1 and lines.ends_have("\t", width - 1)
            # With one column, the comma that ends "Dear Sir," divides nothing.
            is_cut = width == 1 < len(cells) and not first.startswith(('"', delimiter))
            if problem or is_joined or is_cut:
                bare = first.removesuffix("\n")
                literal = [bare] if width == 1 else bare.split(delimiter)
                if len(literal) == width and (delimiter == "\t" or width == 1):
                    cells, problem = literal, None
                    lines.keep_first()
                elif not cells:
                    cells = literal
                    lines.keep_first()
                elif len(lines.taken) > 1:
                    problem = f"{problem}, with a quote that runs on to line {lines.taken[-1][0]}"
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
        return self.taken[-1][1].replace("\r", _HIDDEN_CR)

    def ends_have(self, character: str, count: int) -> bool:
        """The first line and the last, since a bad row may lie between them."""
        return self.taken[0][1].count(character) == self.taken[-1][1].count(character) == count > 0

    def keep_first(self) -> None:
        self._again += reversed(self.taken[1:])


def _misfit(cells: list[str], named: int, width: int) -> str | None:
    """Delimiters may trail the header, or a row, or both."""
    if len(cells) < named or any(map(str.strip, cells[width:])):
        return f"the header has {width} cells and this row has {len(cells)}"
    return None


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

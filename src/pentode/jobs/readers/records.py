"""The lines of a CSV or TSV as records. Valid ones read as in pandas, and a stray quote costs no other row."""

import csv
import re
from collections.abc import Iterator

from pentode.core.errors import ArgumentError
from pentode.jobs.readers.header import Header

LONGEST_CELL = 2**22  # characters, which bounds what an unclosed quote can swallow
_HIDDEN_CR = "\ud800"  # the parser takes a bare CR for the end of a record
_BAD_QUOTE = "a quote is unclosed or misplaced: quote the cell, and double the quotes inside it"
_BACKSLASH = 'a quote is escaped with a backslash: write \\" as ""'
_TOO_LONG = f"a cell has more than {LONGEST_CELL:,} characters"


class Records:
    """Each is its first line's number, its cells, its problem and its text."""

    def __init__(self, lines: Iterator[tuple[int, str]], header: Header, name: str) -> None:
        self._lines, self._name = lines, name
        self._delimiter, self._is_spaced, self._width = header.delimiter, header.is_spaced, len(header.names)
        self._named = max((place for place, column in enumerate(header.names, 1) if column), default=0)
        self._quoted_cell = re.compile(rf'(?:^|(?<=[{self._delimiter}])) *((?:"[^"]*"?)+)')
        self._taken: list[tuple[int, str]] = []  # for this record
        self._given_back: list[tuple[int, str]] = []
        self._has_plain_quotes = False

    def __iter__(self) -> Iterator[tuple[int, list[str], str | None, str]]:
        reader = self._parser()
        while True:
            self._taken.clear()
            try:
                cells = next(reader)
                problem = self._misfit(cells)
            except StopIteration:
                return
            except csv.Error as error:
                cells, problem = [], _TOO_LONG if "field limit" in str(error) else _BAD_QUOTE
                reader = self._parser()  # that one may have met the end, and would not take the lines given back
            number, text = self._taken[0]
            # With one column, the comma that ends "Dear Sir," divides nothing.
            if problem or len(self._taken) > 1 or (self._width == 1 < len(cells) and not text.startswith('"')):
                cells, problem = self._reconsidered(cells, problem)
                text = "".join(line for _, line in self._taken)
            if "\r" in (text := text.rstrip("\r\n")):
                cells = [cell.replace(_HIDDEN_CR, "\r") for cell in cells]
            if text.strip() or self._delimiter in text:  # as in pandas, empty cells are a row and a blank line is not
                yield number, cells, _BACKSLASH if problem and '\\"' in text else problem, text

    def _parser(self) -> Iterator[list[str]]:
        lines = iter(self._take_line, None)
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=self._is_spaced, strict=True)

    def _take_line(self) -> str | None:
        if not (taken := self._given_back.pop() if self._given_back else next(self._lines, None)):
            return None
        line, quote = taken[1], '"' if self._taken else ""  # a record's later lines start inside quotes
        self._taken.append(taken)
        if "\r" in line and "\r" in (body := line.rstrip("\r\n")):
            line = body.replace("\r", _HIDDEN_CR) + line[len(body) :]
        if ' "' in line and self._delimiter != "\t":  # people type a space before an opening quote
            line = self._quoted_cell.sub(r"\1", quote + line)[len(quote) :]
        return line

    def _misfit(self, cells: list[str]) -> str | None:
        """Delimiters may trail the header, or a row, or both."""
        if len(cells) < self._named or any(map(str.strip, cells[self._width :])):
            return f"the header has {self._width} cells and this row has {len(cells)}"
        return None

    def _reconsidered(self, cells: list[str], problem: str | None) -> tuple[list[str], str | None]:
        """For a record that is malformed or has several lines, whose first line may be a row by itself."""
        (number, first), (last_number, last) = self._taken[0], self._taken[-1]
        first, is_tsv, has_lines = first.rstrip("\r\n"), self._delimiter == "\t", number < last_number
        plain = [first] if self._width == 1 else first.split(self._delimiter)
        joins_rows = has_lines and self._look_like_rows(plain, self._taken[1][1], last.split(self._delimiter))
        if problem == _TOO_LONG and has_lines and not (is_tsv and joins_rows):
            raise ArgumentError(f"line {number} of {self._name}: {problem}, or its quote is never closed")
        if cells and has_lines and not joins_rows:
            return cells, problem and f"{problem}, with a quote that runs on to line {last_number}"
        if joins_rows and not (problem or self._has_plain_quotes):
            if sum(line.count('"') for _, line in self._taken) > 2:  # so its writer knew quoting
                return cells, None
            raise ArgumentError(
                f"line {number} of {self._name} opens a quote that line {last_number} closes, but both look like rows. "
                "If they are, quote those two cells and double their quotes. If not, quote every cell of that one row"
            )
        self._given_back += reversed(self._taken[1:])
        del self._taken[1:]
        # Most TSV knows no quoting, and a file of one column needs none.
        if len(plain) == self._width and (is_tsv or self._width == 1):
            self._has_plain_quotes = is_tsv
            return plain, None
        if cells and not has_lines:
            return cells, problem
        return plain, _BAD_QUOTE if has_lines else problem

    def _look_like_rows(self, first: list[str], second: str, last: list[str]) -> bool:
        """Its ends are cut at every delimiter. In prose a space follows a comma, and in code a tab indents."""
        has_id = len(first) > 1 and re.fullmatch(r"\d{1,20}", first[0])
        if has_id and second.startswith(f"{int(first[0]) + 1}{self._delimiter}"):
            return True  # the next id, whatever commas follow it
        if not len(first) == len(last) == self._width > 1:
            return False
        is_prose = self._delimiter != "\t" and not self._is_spaced and any(x.startswith(" ") for x in last[1:])
        is_indented = bool(first[0]) and not last[0].strip()
        return not (is_prose or is_indented or (first[0].isdigit() and not re.search(r"\d", last[0])))

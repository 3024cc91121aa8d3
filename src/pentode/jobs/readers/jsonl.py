"""JSON Lines, or one JSON array. A row is an object, or a string that stands for its one column."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from pentode.core.errors import ArgumentError
from pentode.jobs.numbers import exact_float, int_type
from pentode.jobs.readers.table import Row
from pentode.jobs.readers.text import PIECE, UNDECODABLE, TextTable, mended
from pentode.runtime.template import DEFAULT_COLUMN

_MOST_COLUMNS = 2**14  # rows with keys of their own would otherwise fill the memory
_DEEPEST = 200  # levels of a row, which the writers follow by recursion
_LONGEST_ITEM = 2**25  # characters, which bounds what is read in search of a broken item's end
_ARRAY = re.compile(r"\s*\[(?!.*\]\s*\n\s*[^\s,\]}])")  # and not a first line of JSON Lines that is one
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')
_AFTER_ITEM = re.compile(r"\s*(,\s*(?=\S)|(?=\]))")
_decoder = json.JSONDecoder(parse_float=exact_float)
_skipper = json.JSONDecoder(parse_int=str, strict=False)


class JsonLines(TextTable):
    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        super().__init__(path, name, encoding)
        with self._opened(newline="") as file:
            start = file.read(PIECE).lstrip("\ufeff")
        if re.match(r"\s*\{[ \t]*[\r\n]", start):
            raise ArgumentError(f"{name} is neither JSON Lines nor an array: put one object on each line, with jq -c")
        self._is_array = bool(_ARRAY.match(start))
        self.unit, self.columns, self.count = "row" if self._is_array else "line", {}, 0
        for row in self.rows():
            self.count += 1
            for key, value in row.cells.items():
                self.columns.setdefault(key, set()).add(int_type(value) if type(value) is int else type(value))
            if len(self.columns) > _MOST_COLUMNS:
                raise ArgumentError(
                    f"{name} has over {_MOST_COLUMNS} keys by {self.unit} {row.place}: give rows the same keys"
                )

    def rows(self) -> Iterator[Row]:
        texts = enumerate(self._items(), 1) if self._is_array else self.lines()
        return (_row(place, text.rstrip("\r\n")) for place, text in texts if text.strip())

    def _items(self) -> Iterator[str]:
        """The text of each of an array's items, with only a piece of the file in memory."""
        with self._opened(newline="") as file:
            text, line = file.read(PIECE), 1
            start = len(text) - len(text.partition("[")[2].lstrip())
            while not text.startswith("]", start):
                if after := _after_item(text, start):
                    yield text[start : after.start()]
                    start = after.end()
                    continue
                line, text, start = line + text.count("\n", 0, start), text[start:], 0
                if len(text) > _LONGEST_ITEM or not (more := file.read(max(PIECE, len(text)))):
                    raise ArgumentError(f"{self.name} is not a valid JSON array from line {line} on: mend that item")
                text += more
            if (text[start:] + file.read(PIECE)).strip() != "]":
                raise ArgumentError(f"{self.name} goes on after its array: make it one array")


def _after_item(text: str, start: int) -> re.Match[str] | None:
    """What parts an item from the next, if the item is whole and valid."""
    try:
        return _AFTER_ITEM.match(text, _skipper.raw_decode(text, start)[1])
    except (ValueError, RecursionError):
        return None


def _row(place: int, raw: str) -> Row:
    text = mended(raw)
    if len(text) > _DEEPEST and text.count("[") + text.count("{") > _DEEPEST and _depth(text) > _DEEPEST:
        return Row(place, {}, f"its JSON is nested more than {_DEEPEST} deep", text)
    try:
        value = _decoder.decode(text)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        return Row(place, {}, f"it is not valid JSON at character {error.pos + 1} ({cause})", text)
    except ValueError:
        return Row(place, {}, "it has too long an integer", text)
    cells = {DEFAULT_COLUMN: value} if isinstance(value, str) else value
    if not isinstance(cells, dict):
        return Row(place, {}, "it is not a JSON object", text)
    return Row(place, cells, None if text == raw else UNDECODABLE, text)


def _depth(text: str) -> int:
    brackets = re.findall(r"[\[\]{}]", _STRING.sub("", text))
    return max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0)

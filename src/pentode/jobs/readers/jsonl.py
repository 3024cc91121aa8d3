"""JSON Lines: each line is an object, or a string that stands for its one column."""

import json
from collections.abc import Iterator
from pathlib import Path

from pentode.core.errors import ArgumentError
from pentode.jobs.columns import DEFAULT_COLUMN
from pentode.jobs.readers.table import Row, Table
from pentode.jobs.readers.text import UNDECODABLE, Text, mended

_MOST_COLUMNS = 2**14  # rows with keys of their own would otherwise fill the memory


class JsonLines(Table):
    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        super().__init__(path, name)
        self._text = Text(path, name, encoding)
        first = next((line.strip() for _, line in self._text.lines() if line.strip()), "")
        if first.startswith("[") or first == "{":
            raise ArgumentError(f"{name} is not JSON Lines: put one object on each line, as jq -c '.[]' does")
        self.columns, self.count = {}, 0
        for row in self.rows():
            self.count += 1
            for key, value in row.cells.items():
                kind = type(value)
                self.columns.setdefault(key, set()).add(object if kind is int and abs(value) >= 2**63 else kind)
            if len(self.columns) > _MOST_COLUMNS:
                raise ArgumentError(
                    f"{name} has over {_MOST_COLUMNS} keys by line {row.place}: give rows the same keys"
                )

    def rows(self) -> Iterator[Row]:
        return (_row(number, line) for number, line in self._text.lines() if line.strip())


def _row(number: int, line: str) -> Row:
    text = mended(line)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        return Row(number, {}, f"it is not valid JSON at character {error.pos + 1} ({error.msg.removesuffix(' at')})")
    except (ValueError, RecursionError):
        return Row(number, {}, "its JSON is too deep, or has too long a number")
    cells = {DEFAULT_COLUMN: value} if isinstance(value, str) else value
    if not isinstance(cells, dict):
        return Row(number, {}, "it is not a JSON object")
    return Row(number, cells, None if text == line else UNDECODABLE)

"""What every reader gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pentode.core.errors import ArgumentError


class Row(NamedTuple):
    place: int
    """Its first line, or in Parquet its number, from 1."""
    cells: dict[str, Any]
    problem: str | None = None
    text: str = ""
    """As it is in a CSV, TSV or JSON file. A malformed row's cells do not hold all of it."""
    is_blank: bool = False
    """A blank line of plain text keeps its place in the output, and is no mistake."""


class Table(ABC):
    """Making one reads the whole file, so that a job knows its size and fails early."""

    unit = "line"
    encoding: str | None = None
    has_byte_order_mark = False
    count: int
    blanks = 0
    """Of those rows."""
    columns: dict[str, set[type]]
    """In order, with the types of their values."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self._first_stamp = self._stamp()

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    def prompt_cells(self, row: Row) -> dict[str, Any]:
        """As the model should read them. The output has the row's own."""
        return row.cells

    def require_unchanged(self) -> None:
        """Since before its rows were counted."""
        if self._stamp() != self._first_stamp:
            raise self.changed()

    def changed(self) -> ArgumentError:
        return ArgumentError(f"{self.name} changed while it was being read: run the job on a copy")

    def _stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

"""What every reader gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Row(NamedTuple):
    place: int
    """Its first line, or in Parquet its number, from 1."""
    cells: dict[str, Any]
    problem: str | None = None
    is_blank: bool = False
    """A blank line of plain text keeps its place in the output, and is no mistake."""


class Table(ABC):
    """Making one reads the whole file, so that a job knows its size and fails early."""

    unit = "line"
    count: int
    columns: dict[str, set[type]]
    """In order, with the types of their values."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

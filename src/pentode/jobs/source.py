"""A job's input: a file, or a copy of a stream, opened as a table."""

import hashlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pentode.core.errors import ArgumentError
from pentode.jobs.columns import require_column
from pentode.jobs.formats import InputFormat, input_format, require_pyarrow
from pentode.jobs.readers.delimited import Delimited
from pentode.jobs.readers.jsonl import JsonLines
from pentode.jobs.readers.lines import Lines
from pentode.jobs.readers.table import Table
from pentode.runtime.template import DEFAULT_COLUMN


@dataclass(frozen=True)
class Source:
    path: Path | None
    """None for standard input, or for `texts`."""
    texts: Sequence[str] = ()
    named_format: InputFormat | None = None
    encoding: str | None = None
    header: str | None = None

    @property
    def format(self) -> InputFormat:
        return self.named_format or input_format(self.path)

    @contextmanager
    def opened(self, wanted: Sequence[str]) -> Iterator[Table]:
        """It has the wanted columns."""
        name = str(self.path or ("the list of texts" if self.texts else "standard input"))
        if self.header is not None and self.format not in ("csv", "tsv"):
            raise ArgumentError(
                f"--header is for CSV and TSV, and {name} is read as {self.format}: give --input-format"
            )
        if self.format == "lines" and (others := {column for column in wanted if column.lower() != DEFAULT_COLUMN}):
            cure = "write {} for a text" if self.texts else "give its --input-format, or write {} for a line"
            raise ArgumentError(f"{name} is read as plain lines, which have no column {min(others)!r}: {cure}")
        with self._as_file() as path:
            table = self._table(path, name, wanted)
            if table.columns:
                for column in wanted:
                    require_column(column, list(table.columns), name)
            elif table.count:
                raise ArgumentError(f"{name} has no row that is valid {self.format}: give its --input-format")
            yield table

    @contextmanager
    def _as_file(self) -> Iterator[Path]:
        """A stream is copied, since a table is read more than once."""
        if self.path and self.path.is_file():
            yield self.path
            return
        if self.path and self.path.is_dir():
            raise ArgumentError(f"{self.path} is a folder: run a job for each file in it")
        if self.path and not self.path.exists():
            raise ArgumentError(f"there is no file {self.path}: check --input")
        with tempfile.TemporaryDirectory(prefix="pentode-") as folder:  # Windows opens no temporary file twice
            try:
                self._copy_to(copy := Path(folder, "input"))
            except OSError as error:
                cure = "give a file as --input, or set TMPDIR to a folder with room"
                raise ArgumentError(f"cannot copy the input to {copy} ({error.strerror}): {cure}") from None
            yield copy

    def _copy_to(self, path: Path) -> None:
        with path.open("wb") as copy:
            if self.texts:
                copy.writelines(f"{json.dumps(text)}\n".encode() for text in self.texts)
            elif self.path:
                with self.path.open("rb") as pipe:
                    shutil.copyfileobj(pipe, copy)
            else:
                shutil.copyfileobj(sys.stdin.buffer, copy)

    def _table(self, path: Path, name: str, wanted: Sequence[str]) -> Table:
        if self.texts or self.format == "jsonl":
            return JsonLines(path, name, self.encoding)
        if self.format == "lines":
            lines = Lines(path, name, self.encoding)
            if not self.named_format and (likelier := lines.resembles()):
                cure = f"give --input-format {likelier}, or --input-format lines to answer each whole line"
                raise ArgumentError(f"{name} looks like a table, not plain lines: {cure}")
            return lines
        if self.format == "parquet":
            require_pyarrow()
            from pentode.jobs.readers.parquet import Parquet

            return Parquet(path, name)
        return Delimited(path, name, self.encoding, "\t" if self.format == "tsv" else ",", wanted, self.header)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

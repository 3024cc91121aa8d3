"""Parquet, a few rows at a time whatever the size of its row groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from pentode.core.errors import ArgumentError, first_line
from pentode.jobs.readers.table import Row, Table

_BATCH_ROWS = 1024
_UNREADABLE = object()


class Parquet(Table):
    unit = "row"

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        with self._opened() as file:
            self.schema, self.count = file.schema_arrow, file.metadata.num_rows
        self.columns = {column: {object} for column in self.schema.names}
        if len(self.columns) < len(self.schema):
            raise ArgumentError(f"{name} has several columns of one name: rename all but one")

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self._opened() as file:
            for group in range(file.num_row_groups):  # asked for all at once, pyarrow keeps what it has read
                yield from file.iter_batches(_BATCH_ROWS, [group], use_threads=False)

    def rows(self) -> Iterator[Row]:
        place = 0
        for batch in self.batches():
            for values in zip(*map(_values, batch.columns), strict=True):
                cells, place = dict(zip(self.columns, values, strict=True)), place + 1
                lost = [column for column, value in cells.items() if value is _UNREADABLE]
                problem = f"{lost[0]!r} holds text that is not UTF-8, or a time out of range" if lost else None
                yield Row(place, cells | dict.fromkeys(lost), problem)

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            with self.path.open("rb") as raw, pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise ArgumentError(f"{self.name} is damaged or is not Parquet ({first_line(error)})") from None


def _values(column: pa.Array) -> list[object]:
    if pa.types.is_timestamp(column.type) or pa.types.is_time(column.type) or pa.types.is_date(column.type):
        column = column.cast(pa.string())  # Python's own lose nanoseconds, and end with the year 9999
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        return [_UNREADABLE] if len(column) == 1 else [_values(column[at : at + 1])[0] for at in range(len(column))]

"""Parquet, a few rows at a time whatever the size of its row groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from pentode.core.errors import ArgumentError, first_line
from pentode.jobs.readers.table import Row, Table

_BATCH_ROWS = 1024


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
            # Python's times would lose nanoseconds.
            columns = [x.cast(pa.string()) if _is_time(x.type) else x for x in batch.columns]
            for values in zip(*(column.to_pylist() for column in columns), strict=True):
                place += 1
                yield Row(place, dict(zip(self.columns, values, strict=True)))

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            with self.path.open("rb") as raw, pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise ArgumentError(f"{self.name} is damaged or is not Parquet ({first_line(error)})") from None


def _is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_time(kind))

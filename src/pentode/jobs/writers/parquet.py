"""Parquet cannot be appended to. So the answers gather as an Arrow stream, and join the input's columns at the end."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from pentode.jobs.numbers import LongInt
from pentode.jobs.readers.parquet import Parquet
from pentode.jobs.readers.table import Table
from pentode.jobs.writers.writer import Answered, Encoded, Layout, Writer, as_text, utf8

_GROUP_ROWS, _GROUP_BYTES = 2**13, 2**25
# They hold pandas' index and datasets' labels. Spark's own lists the columns, so it would hide the added ones.
_KEPT_NOTES = b"pandas", b"huggingface"
_TYPES: list[tuple[set[type], pa.DataType]] = [
    ({bool}, pa.bool_()),
    ({int, LongInt}, pa.int64()),
    ({int, float}, pa.float64()),
]


class ParquetWriter(Writer):
    is_final = False

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        types = {"text": pa.string(), "number": pa.float64(), "flag": pa.bool_()}
        types |= {"numbers": pa.list_(pa.float64()), "vector": pa.list_(pa.float32())}
        answers = [(name, types[kind]) for name, kind in layout.answers.items()]
        self._added = pa.schema([*answers, (layout.error_column, pa.string())])

    def start(self) -> bytes:
        return bytes(self._added.serialize())

    def encode(self, rows: Sequence[Answered]) -> Encoded:
        columns = zip(*((*row.answers, row.error) for row in rows), strict=True)
        return Encoded(bytes(_batch(list(columns), self._added).serialize()))

    def convert(self, written: BinaryIO, output: BinaryIO) -> None:
        self.layout.table.require_unchanged()
        kept, batches = _input_columns(self.layout.table)
        notes = {key: value for key, value in (kept.metadata or {}).items() if key in _KEPT_NOTES}
        schema = pa.schema([*kept, *self._added], notes)
        with pq.ParquetWriter(output, schema) as writer:
            answers, waiting = pa.ipc.open_stream(written), self._added.empty_table()
            group = schema.empty_table()
            for batch in batches:
                while len(waiting) < len(batch):
                    waiting = pa.Table.from_batches([*waiting.to_batches(), answers.read_next_batch()], self._added)
                joined = pa.Table.from_arrays([*batch.columns, *waiting[: len(batch)].columns], schema=schema)
                group, waiting = pa.concat_tables([group, joined]), waiting[len(batch) :]
                if len(group) >= _GROUP_ROWS or group.nbytes >= _GROUP_BYTES:
                    writer.write_table(group)
                    group = schema.empty_table()
            self.layout.table.require_unchanged()
            if len(group):
                writer.write_table(group)


def _input_columns(table: Table) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if isinstance(table, Parquet):
        return table.schema, table.batches()
    schema = pa.schema([(utf8(name).decode(), _type(kinds)) for name, kinds in table.columns.items()])
    rows = table.rows()
    runs = iter(lambda: list(islice(rows, 1024)), [])
    return schema, (_batch([[row.cells.get(name) for row in run] for name in table.columns], schema) for run in runs)


def _type(kinds: set[type]) -> pa.DataType:
    """A column of nested or mixed values, or of numbers that no type holds exactly, has them as text."""
    present = kinds - {type(None)}
    return next((kind for allowed, kind in _TYPES if present and present <= allowed), pa.string())


def _batch(columns: Sequence[Sequence[Any]], schema: pa.Schema) -> pa.RecordBatch:
    arrays = []
    for values, kind in zip(columns, schema.types, strict=True):
        if kind == pa.string():
            values = [None if value is None else utf8(as_text(value)) for value in values]
        elif kind == pa.float64():
            values = [None if value is None else float(value) for value in values]
        arrays.append(pa.array(values, kind))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)

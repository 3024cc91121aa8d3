"""Going on with a job whose resume record has version 1, wherever that gives one consistent output."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

from pentode.jobs.columns import matching
from pentode.jobs.escaping import escaped_copy, escaped_text, unescaped
from pentode.jobs.numbers import LongNumber
from pentode.jobs.readers.delimited import Delimited
from pentode.jobs.readers.table import Row, Table
from pentode.jobs.readers.text import codec_name
from pentode.jobs.record import VERSION, Record
from pentode.runtime.files.assets import Assets
from pentode.runtime.options import Options, flag_of


def with_recorded_options(assets: Assets, record: Record | None) -> Assets:
    """Version 1 took no option from the checkpoint, so its job goes on with those that it recorded."""
    if record is None or record.version == VERSION:
        return assets
    recorded = {name: record.identity.get(flag_of(name)) for name in Options.__dataclass_fields__}
    return replace(assets, generation={name: value for name, value in recorded.items() if value is not None})


def upgraded(record: Record, table: Table, tokenizer: str) -> Record:
    """As this release would have recorded the same job. Version 1's digest of a tokenizer cannot be made again."""
    identity = record.identity | {"the tokenizer": tokenizer}
    identity["--encoding"] = table.encoding and codec_name(identity.get("--encoding") or _guessed_encoding(table.path))
    return replace(record, version=VERSION, identity=identity)


def obstacle(record: Record, table: Table) -> str | None:
    """Why the rows that are written cannot be joined with this release's. In doubt, they cannot."""
    templates = record.identity["--column or --template"], *record.identity["the target"]
    read = {name for _, fields in templates for field in fields for name in matching(field, table.columns)}
    for number, row in enumerate(table.rows()):
        if isinstance(table, Delimited) and _shifts_rows(row, table):
            return f"an earlier release counted the rows differently from line {row.place} on"
        if number < record.rows and (
            _prompt_differs(row, table, read) or _output_differs(row, table, record.identity["--output-format"])
        ):
            return f"an earlier release read or wrote {table.unit} {row.place} differently"
    return None


def _guessed_encoding(path: Path) -> str:
    """Version 1 did not record it."""
    with path.open("rb") as start:
        if (marked := json.detect_encoding(start.read(4))) != "utf-8":
            return marked
    valid = invalid = 0
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        while chunk := file.read(2**20):
            decoded = len(chunk.encode(errors="ignore").decode())
            valid, invalid = valid + decoded - len(chunk.encode("ascii", "ignore")), invalid + len(chunk) - decoded
    return "utf-8" if invalid <= valid else "cp1252"


def _shifts_rows(row: Row, table: Delimited) -> bool:
    """Version 1 skipped empty rows, and ended some quoted cells on another line."""
    delimiter, (first, *later) = table.header.delimiter, re.split(r"[\r\n]", row.text)
    if not later:
        return not first.strip(f'"{delimiter} \t') or bool(row.problem and first.count('"') % 2)
    was_split = delimiter == "\t" and first.count("\t") == later[-1].count("\t") > 0
    return was_split or bool(row.problem) or _has_spaced_quote(row, table) or not "".join(row.cells.values()).strip()


def _prompt_differs(row: Row, table: Table, read: set[str]) -> bool:
    """Version 1 kept our escape and the quotes after a space, refused bytes, and rounded numbers."""
    values = [row.cells.get(name) for name in read]
    if isinstance(table, Delimited):
        return _has_spaced_quote(row, table) or any(x and unescaped(x) != x for x in values)
    return any(isinstance(x, bytes | LongNumber) for x in values)


def _output_differs(row: Row, table: Table, output_format: str) -> bool:
    """Version 1 dropped a malformed row's text and the CR of a cell's CRLF, and escaped and rounded more."""
    if output_format in ("lines", "npy"):
        return False
    if row.problem and row.text:
        return True
    if output_format == "parquet":  # the input's columns join it at the end
        return False
    if not isinstance(table, Delimited):
        return _has_odd_number(row.cells)
    is_escaped = output_format != "jsonl" and any(escaped_text(x) != escaped_copy(x) for x in row.cells.values())
    return is_escaped or "\r\n" in row.text


def _has_spaced_quote(row: Row, table: Delimited) -> bool:
    outside_quotes = '"'.join(row.text.split('"')[::2])
    return not table.header.is_spaced and bool(re.search(rf'(^|[{table.header.delimiter}]) +"', outside_quotes))


def _has_odd_number(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_odd_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, LongNumber) or (isinstance(value, float) and math.isinf(value))

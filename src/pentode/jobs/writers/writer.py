"""What every writer takes and gives."""

import base64
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from pentode.jobs.numbers import LongNumber
from pentode.jobs.readers.table import Table
from pentode.jobs.tasks.task import Kind


class Answered(NamedTuple):
    cells: dict[str, Any]
    answers: Sequence[Any]
    """One for each answer column. All are None for a bad row."""
    error: str | None


class Encoded(NamedTuple):
    data: bytes
    escaped_rows: int = 0


@dataclass(frozen=True)
class Layout:
    table: Table
    answers: dict[str, Kind]
    error_column: str
    width: int
    """Of a vector."""

    @property
    def added(self) -> list[str]:
        return [*self.answers, self.error_column]


class Writer(ABC):
    is_final = True
    """Whether the bytes are the output as they stand, or need `convert`."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def start(self) -> bytes:
        return b""

    @abstractmethod
    def encode(self, rows: Sequence[Answered]) -> Encoded: ...

    def convert(self, written: BinaryIO, output: BinaryIO) -> None:
        raise NotImplementedError


def utf8(text: str) -> bytes:
    """A JSON escape can make half of a surrogate pair, which stays an escape."""
    return text.encode(errors="backslashreplace")


def _plain(value: object) -> object:
    if isinstance(value, LongNumber):
        raise ValueError("the json module cannot write a number from its text")
    if isinstance(value, np.ndarray):
        return value.tolist()
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain).encode


def as_json(value: object) -> str:
    try:
        return _encode(value)
    except ValueError:
        return _with_odd_numbers(value)


def _with_odd_numbers(value: object) -> str:
    """JSON has no NaN, which is null, and no infinity, which is a number that readers round to it."""
    match value:
        case dict():
            return "{" + ", ".join([f"{_encode(key)}: {_with_odd_numbers(x)}" for key, x in value.items()]) + "}"
        case list() | tuple():
            return "[" + ", ".join(map(_with_odd_numbers, value)) + "]"
        case np.ndarray():
            return as_json(value.tolist())
        case LongNumber():
            return value.text
        case float() if not math.isfinite(value):
            return "null" if math.isnan(value) else "1e999" if value > 0 else "-1e999"
    return _encode(value)


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return as_json(value) if isinstance(value, bool | list | dict | LongNumber) else str(_plain(value))

"""The GGUF container. Every count, size and offset is checked against the file's length before it is used."""

import mmap
import struct
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pentode.core.errors import ModelError
from pentode.core.sizes import round_up
from pentode.formats import GGML_FORMATS, Q8_1
from pentode.runtime.files.source import damaged, read_bytes
from pentode.runtime.files.stored import Blocks, Stored

_MAGIC = b"GGUF"
_VERSIONS = 2, 3

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
TENSOR_TYPES = {
    0: "f32",
    1: "f16",
    2: "q4_0",
    3: "q4_1",
    6: "q5_0",
    7: "q5_1",
    8: "q8_0",
    9: "q8_1",
    10: "q2_k",
    11: "q3_k",
    12: "q4_k",
    13: "q5_k",
    14: "q6_k",
    15: "q8_k",
    16: "iq2_xxs",
    17: "iq2_xs",
    18: "iq3_xxs",
    19: "iq1_s",
    20: "iq4_nl",
    21: "iq3_s",
    22: "iq2_s",
    23: "iq4_xs",
    24: "i8",
    25: "i16",
    26: "i32",
    27: "i64",
    28: "f64",
    29: "iq1_m",
    30: "bf16",
    34: "tq1_0",
    35: "tq2_0",
    39: "mxfp4",
}
DENSE = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_PACKED = {name: packed for name, packed in GGML_FORMATS.items() if packed is not Q8_1}  # which is for activations
ALIGNMENT = 32  # unless the file says otherwise
_MOST_AXES = 4


@dataclass(frozen=True)
class Gguf:
    metadata: dict[str, Any]  # an array of numbers is NumPy's, and one of strings a list
    tensors: dict[str, Stored]  # mapped into memory, not read
    mapping: mmap.mmap

    def release(self) -> None:
        """Stop holding the pages read so far. The system may keep them cached, and they come back when needed."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED)


class _Entry(NamedTuple):
    offset: int
    nbytes: int
    name: str
    shape: tuple[int, ...]
    kind: str


class _DamageError(Exception):
    pass


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" or read_bytes(path, len(_MAGIC)) == _MAGIC


def read_gguf(path: Path) -> Gguf:
    try:
        if read_bytes(path, len(_MAGIC)) != _MAGIC:
            raise _DamageError("it does not start with GGUF")
        with path.open("rb") as file:
            return _parse(_Cursor(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)), path)
    except OSError as error:
        raise ModelError(f"cannot map {path} into memory: {error.strerror}") from None
    except _DamageError as damage:
        raise damaged(path, damage) from None


def _parse(cursor: "_Cursor", path: Path) -> Gguf:
    cursor.take(len(_MAGIC))
    if (version := cursor.number("I")) not in _VERSIONS:
        raise ModelError(f"{path} is GGUF version {version}, and Pentode reads the little-endian versions 2 and 3")
    tensor_count, key_count = cursor.count(), cursor.count()
    metadata = {cursor.string(): cursor.value(cursor.number("I")) for _ in range(key_count)}
    entries = sorted(_entry(cursor, path) for _ in range(tensor_count))
    if len(metadata) < key_count or len({entry.name for entry in entries}) < tensor_count:
        raise _DamageError("a name is used twice")

    alignment = metadata.get("general.alignment", ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment % 8:
        raise _DamageError("its alignment is no multiple of 8")
    start = round_up(cursor.at, alignment)
    for entry, end in zip(entries, _limits(entries, len(cursor.data) - start), strict=False):
        if entry.offset % alignment or entry.offset + entry.nbytes > end:
            raise _DamageError(f"{entry.name!r} does not fit its place")
    return Gguf(metadata, {entry.name: _tensor(cursor.data, start, entry) for entry in entries}, cursor.data)


def _limits(entries: list[_Entry], end: int) -> list[int]:
    return [min(following.offset, end) for _, following in pairwise(entries)] + [end]


def _entry(cursor: "_Cursor", path: Path) -> _Entry:
    name, axes = cursor.string(), cursor.number("I")
    if not 1 <= axes <= _MOST_AXES:
        raise _DamageError(f"{name!r} has {axes} axes")
    shape = tuple(reversed([cursor.number("Q") for _ in range(axes)]))
    number, offset = cursor.number("I"), cursor.number("Q")
    kind = TENSOR_TYPES.get(number, f"number {number}")
    if kind in DENSE:
        values, nbytes = 1, DENSE[kind].itemsize
    elif kind in _PACKED:
        values, nbytes = _PACKED[kind].values, _PACKED[kind].block_bytes
    else:
        raise ModelError(f"{path}: {name!r} has the type {kind}, which Pentode does not read: choose another file")
    if 0 in shape or shape[-1] % values:
        raise _DamageError(f"{name!r} is {list(shape)}, which is not whole blocks of {kind}")
    return _Entry(offset, prod(shape) // values * nbytes, name, shape, kind)


def _tensor(data: mmap.mmap, start: int, entry: _Entry) -> Stored:
    raw = torch.frombuffer(data, dtype=torch.uint8, count=entry.nbytes, offset=start + entry.offset)
    rows = raw.view(*entry.shape[:-1], -1)
    return rows.view(DENSE[entry.kind]) if entry.kind in DENSE else Blocks(rows, _PACKED[entry.kind])


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 0

    def take(self, nbytes: int) -> bytes:
        if nbytes > len(self.data) - self.at:
            raise _DamageError("its header runs past the end")
        self.at += nbytes
        return self.data[self.at - nbytes : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self) -> int:
        """Of things that take at least eight bytes each."""
        count: int = self.number("Q")
        if 8 * count > len(self.data) - self.at:
            raise _DamageError(f"it claims {count} entries")
        return count

    def string(self) -> str:
        try:
            return self.take(self.number("Q")).decode()
        except UnicodeDecodeError:
            raise _DamageError("a string is not UTF-8") from None

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.number(_number_code(kind))
        if (kind := self.number("I")) == _STRING:
            return [self.string() for _ in range(self.count())]
        dtype = np.dtype(f"<{_number_code(kind)}")
        return np.frombuffer(self.take(self.number("Q") * dtype.itemsize), dtype)


def _number_code(kind: int) -> str:
    if kind not in _NUMBERS:
        raise _DamageError(f"a value has the type {kind}")
    return _NUMBERS[kind]

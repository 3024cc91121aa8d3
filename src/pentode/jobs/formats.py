"""The kinds of file that jobs read and write. It imports little, for the sake of --help."""

from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path

from pentode.core.errors import ArgumentError


class InputFormat(StrEnum):
    LINES = "lines"
    JSONL = "jsonl"
    CSV = "csv"
    TSV = "tsv"
    PARQUET = "parquet"


class OutputFormat(StrEnum):
    LINES = "lines"
    JSONL = "jsonl"
    CSV = "csv"
    TSV = "tsv"
    PARQUET = "parquet"
    NPY = "npy"


_ALIASES = {"txt": "lines", "ndjson": "jsonl", "json": "jsonl", "tab": "tsv", "pq": "parquet"}
_FOREIGN = (
    *("xlsx", "xlsm", "xls", "ods", "docx", "pdf", "gz", "bz2", "xz", "zst", "zip"),
    *("npz", "safetensors", "gguf", "arrow", "feather", "pkl", "h5"),
)


def input_format(path: Path | None) -> InputFormat:
    return InputFormat(_by_suffix(path, list(InputFormat), "input") or "lines")


def output_format(path: Path | None, like: InputFormat, holds_vectors: bool) -> OutputFormat:
    """Where the name does not say, the input's format, or JSON Lines if that will not do."""
    if named := _by_suffix(path, list(OutputFormat), "output"):
        return OutputFormat(named)
    return OutputFormat("jsonl" if holds_vectors or like == "parquet" else like)


def require_pyarrow() -> None:
    if not find_spec("pyarrow"):
        raise ArgumentError("Parquet needs pyarrow: pip install pyarrow")


def _by_suffix(path: Path | None, known: list[str], side: str) -> str | None:
    suffix = path.suffix.lower()[1:] if path else ""
    if suffix in _FOREIGN:
        raise ArgumentError(f"a job's {side} cannot be .{suffix}: use one of {', '.join(known)}")
    return name if (name := _ALIASES.get(suffix, suffix)) in known else None

"""A whole run, and its JSON."""

import json
import math
import platform
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from pentode import __version__
from pentode.backends.select import backend_for
from pentode.bench.limits import Limits
from pentode.bench.result import Result
from pentode.files.output import whole_file

JSON_VERSION = 1


@dataclass(frozen=True)
class Report:
    hardware: dict[str, str]
    settings: dict[str, Any]
    limits: Limits
    results: list[Result]
    notes: list[str]


def hardware(device: torch.device) -> dict[str, str]:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    return {"processor": processor, "system": platform.platform(), "device": str(device)} | backend_for(
        device
    ).describe()


def versions() -> dict[str, str]:
    found = {"pentode": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("llvmlite", "triton", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def write_json(path: Path, report: Report) -> None:
    content = {
        "version": JSON_VERSION,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": report.hardware,
        "versions": versions(),
        "settings": report.settings,
        "limits": {
            "bytes_per_second": report.limits.bandwidth,
            "operations_per_second": report.limits.arithmetic,
            "working_set_bytes": report.limits.working_set,
        },
        "results": [_record(result) for result in report.results],
        "notes": report.notes,
    }
    with whole_file(path) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def _record(result: Result) -> dict[str, Any]:
    return {
        "name": result.name,
        "inputs": result.inputs,
        "seconds": {side: t._asdict() | {"first": result.first_calls[side]} for side, t in result.times.items()},
        "operations": result.cost.operations,
        "bytes": result.cost.bytes,
        "limit": result.limit,
        "share_of_limit": result.share,
        "correct": result.is_correct,
        "error": _finite(result.error),
        "tolerance": result.tolerance,
        "quality": {heading: _finite(figure) for heading, figure in result.quality.items()},
    }


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None

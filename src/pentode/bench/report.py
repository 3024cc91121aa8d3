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
from pentode.runtime.files.output import whole_file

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
    host = {"processor": processor, "system": platform.platform(), "device": str(device)}
    return host | backend_for(device).describe()


def write_json(path: Path, report: Report) -> None:
    content = {
        "version": JSON_VERSION,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": report.hardware,
        "versions": _versions(),
        "settings": report.settings,
        "limits": {"bytes_per_second": report.limits.bandwidth, "operations_per_second": report.limits.arithmetic},
        "results": [_record(result, report.limits) for result in report.results],
        "notes": report.notes,
    }
    with whole_file(path) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def _versions() -> dict[str, str]:
    found = {"pentode": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("llvmlite", "triton", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _record(result: Result, limits: Limits) -> dict[str, Any]:
    limit, share = limits.share(result)
    return {
        "name": result.name,
        "inputs": result.inputs,
        "operations": result.cost.operations,
        "bytes": result.cost.bytes,
        "limit": limit,
        "share": share,
        "tolerance": _finite(result.tolerance),
        "sides": {
            name: {
                "seconds": side.seconds._asdict() | {"first": side.first},
                "error": _finite(side.error),
                "correct": result.is_correct(name),
            }
            for name, side in result.sides.items()
        },
        "quality": {heading: _finite(figure) for heading, figure in result.quality.items()},
    }


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None

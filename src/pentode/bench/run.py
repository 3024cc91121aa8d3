"""A run of some operators' cases, or of a model's, between two measurements of the machine's limits."""

from collections.abc import Callable
from typing import Any

import torch

from pentode.bench.case import Setting
from pentode.bench.cases import CASES
from pentode.bench.limits import Limits, measure_limits
from pentode.bench.models import ModelBench
from pentode.bench.operators import time_case
from pentode.bench.report import Report, hardware
from pentode.bench.result import Result
from pentode.core.errors import ArgumentError
from pentode.core.facts import dtype_name
from pentode.formats import WritableFormat

Announce = Callable[[str], None]  # is told what is about to be done


def run_operators(names: list[str], setting: Setting, compiles: bool, announce: Announce) -> Report:
    def run() -> list[Result]:
        results = []
        for number, name in enumerate(names, 1):
            announce(f"Timing {name} ({number} of {len(names)})")
            results.append(time_case(CASES[name], setting, compiles))
        return results

    limits, results = _with_limits(run, setting.device, setting.dtype, announce)
    return Report(hardware(setting.device), _settings(setting.dtype, width=setting.width), limits, results, [])


def run_model(
    names: list[str],
    source: str,
    quant: WritableFormat | None,
    device: torch.device,
    dtype: torch.dtype,
    announce: Announce,
) -> Report:
    model = ModelBench(source, quant, device, dtype)
    if not (names := [name for name in names if name in model.names]):
        raise ArgumentError(f"{source} has no decoder: its only case is encode")
    limits, results = _with_limits(lambda: model.run(names, announce), device, dtype, announce)
    settings = _settings(dtype, model=source, quant=quant and quant.name)
    return Report(hardware(device), settings, limits, results, model.notes)


def _with_limits(
    run: Callable[[], list[Result]], device: torch.device, dtype: torch.dtype, announce: Announce
) -> tuple[Limits, list[Result]]:
    """They are measured twice, since one busy second would flatter every result."""
    announce("Measuring the machine's limits")
    before = measure_limits(device, dtype)
    results = run()
    announce("Measuring the limits again")
    return before.raised_to(measure_limits(device, dtype)), results


def _settings(dtype: torch.dtype, **others: Any) -> dict[str, Any]:
    return {"dtype": dtype_name(dtype), "threads": torch.get_num_threads()} | others

"""The roofline: each result's speed against its operations for a byte, under the machine's limits."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from pentode.bench.limits import Limits
from pentode.bench.report import Report
from pentode.bench.result import OURS, Result
from pentode.core.errors import ArgumentError
from pentode.runtime.files.output import whole_file

SUFFIXES = [".png", ".svg", ".pdf"]
_KEY_ROWS = 40


def require_matplotlib() -> None:
    try:
        import_module("matplotlib.figure")
    except ImportError:
        raise ArgumentError("--plot needs matplotlib: pip install 'pentode[plot]'") from None


def write_plot(path: Path, report: Report) -> None:
    """Points are numbered, since their names would cover each other. One that does no arithmetic has no place."""
    from matplotlib.figure import Figure

    results = [result for result in report.results if result.cost.operations]
    key_columns = len(results) // _KEY_ROWS + 1
    figure = Figure(figsize=(9 + 2.5 * key_columns, 7), dpi=150, layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="operations for each byte", ylabel="GFLOP/s")
    axes.set_title(f"{report.hardware.get('card', report.hardware['processor'])}, {report.settings['dtype']}")
    axes.grid(alpha=0.2)
    _draw_limits(axes, report.limits, [_intensity(result) for result in results])

    points = [_draw_result(axes, number, result) for number, result in enumerate(results, 1)]
    others = {str(line.get_label()): line for line in axes.lines if line not in points}
    axes.legend(others.values(), others, loc="lower right", fontsize=8)
    if points:
        figure.legend(handles=points, loc="outside right upper", ncols=key_columns, fontsize=7, title="Pentode")
    with whole_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _intensity(result: Result) -> float:
    return result.cost.operations / result.cost.bytes


def _draw_result(axes: Any, number: int, result: Result) -> Any:
    """Returns Pentode's point. A line joins it to its rivals'."""
    x = _intensity(result)
    speeds = {name: result.cost.operations / side.seconds.median / 1e9 for name, side in result.sides.items()}
    axes.vlines(x, min(speeds.values()), max(speeds.values()), colors="0.85", linewidths=0.6, zorder=1)
    ours = speeds.pop(OURS)
    for (name, speed), marker in zip(speeds.items(), "v^", strict=False):
        axes.plot(x, speed, marker, color="0.55", ms=4, label=name)
    axes.annotate(str(number), (x, ours), xytext=(3, 3), textcoords="offset points", fontsize=7)
    style, verdict = ("oC0", "") if result.is_correct() else ("Xr", " WRONG")
    return axes.plot(x, ours, style, ms=4, label=f"{number} {result.name}{verdict}")[0]


def _draw_limits(axes: Any, limits: Limits, intensities: list[float]) -> None:
    peak, widest = max(limits.arithmetic.values()), max(limits.bandwidth.values())
    span = np.array([*intensities, *(peak / rate for rate in limits.bandwidth.values()), 1])
    left, right = span.min() / 2, span.max() * 2
    for color, (name, rate) in enumerate(limits.bandwidth.items(), 1):
        label = f"{name}, {rate / 1e9:.0f} GB/s"
        axes.plot([left, peak / rate], [left * rate / 1e9, peak / 1e9], f"C{color}--", linewidth=1, label=label)
    for color, (name, rate) in enumerate(limits.arithmetic.items(), 4):
        axes.plot([rate / widest, right], [rate / 1e9] * 2, f"C{color}-", label=f"{name}, {rate / 1e9:.0f} GFLOP/s")

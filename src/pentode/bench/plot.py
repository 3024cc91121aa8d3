"""The roofline: each result's speed against its operations for a byte, under the machine's limits."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from pentode.bench.limits import Limits
from pentode.bench.report import Report
from pentode.bench.result import OURS
from pentode.core.errors import ArgumentError
from pentode.files.output import whole_file

_SUFFIXES = ".png", ".svg", ".pdf"
_KEY_ROWS = 40


def require_plottable(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ArgumentError(f"cannot plot to {path}: its name must end in one of {', '.join(_SUFFIXES)}")
    try:
        import_module("matplotlib.figure")
    except ImportError:
        raise ArgumentError("--plot needs matplotlib: pip install 'pentode[plot]'") from None


def write_plot(path: Path, report: Report) -> None:
    """Points are numbered, since their names would cover each other. One that does no arithmetic has no place."""
    from matplotlib.figure import Figure

    results = [result for result in report.results if result.cost.operations]
    intensities = [result.cost.operations / result.cost.bytes for result in results]
    key_columns = len(results) // _KEY_ROWS + 1
    figure = Figure(figsize=(9 + 2.5 * key_columns, 7), dpi=150, layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="operations for each byte", ylabel="GFLOP/s")
    axes.set_title(f"{report.hardware.get('card', report.hardware['processor'])}, {report.settings['dtype']}")
    axes.grid(alpha=0.2)
    _draw_limits(axes, report.limits, intensities)

    points = []
    for number, (result, x) in enumerate(zip(results, intensities, strict=True), 1):
        speeds = {side: result.cost.operations / spread.median / 1e9 for side, spread in result.times.items()}
        axes.vlines(x, min(speeds.values()), max(speeds.values()), colors="0.85", linewidths=0.6, zorder=1)
        axes.annotate(str(number), (x, speeds[OURS]), xytext=(3, 3), textcoords="offset points", fontsize=7)
        label, marker = (
            f"{number} {result.name}{'' if result.is_correct else ' WRONG'}",
            "o" if result.is_correct else "X",
        )
        points += axes.plot(x, speeds.pop(OURS), marker, color="C0" if result.is_correct else "red", ms=4, label=label)
        for (side, speed), shape in zip(speeds.items(), "v^", strict=False):
            axes.plot(x, speed, shape, color="0.55", ms=4, label=side)
    others = {str(line.get_label()): line for line in axes.lines if line not in points}
    axes.legend(others.values(), others, loc="lower right", fontsize=8)
    if points:
        figure.legend(handles=points, loc="outside right upper", ncols=key_columns, fontsize=7, title="Pentode")
    with whole_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _draw_limits(axes: Any, limits: Limits, intensities: list[float]) -> None:
    peak, widest = max(limits.arithmetic.values()), max(limits.bandwidth.values())
    span = np.array([*intensities, *(peak / rate for rate in limits.bandwidth.values()), 1])
    left, right = span.min() / 2, span.max() * 2
    for color, (name, rate) in enumerate(limits.bandwidth.items(), 1):
        label = f"{name}, {rate / 1e9:.0f} GB/s"
        axes.plot([left, peak / rate], [left * rate / 1e9, peak / 1e9], f"C{color}--", linewidth=1, label=label)
    for color, (name, rate) in enumerate(limits.arithmetic.items(), 4):
        axes.plot([rate / widest, right], [rate / 1e9] * 2, f"C{color}-", label=f"{name}, {rate / 1e9:.0f} GFLOP/s")

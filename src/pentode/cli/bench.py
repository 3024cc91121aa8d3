"""pentode bench"""

import difflib
import os
import sys
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from pentode.cli.options import Device, Dtype, Quant
from pentode.cli.tables import print_columns, print_sections, scaled, significant
from pentode.core.errors import ArgumentError, DeviceError

if TYPE_CHECKING:
    from pentode.bench.limits import Limits
    from pentode.bench.report import Report
    from pentode.bench.result import Result

_WIDTHS = {"cpu": 2048, "cuda": 4096}  # T5-XL's and T5-XXL's
_WIDTH_STEP, _MOST_WIDTH = 256, 8192  # a K-quant's block; past the other, the float64 checks need tens of GB


def bench(
    pattern: Annotated[str, Argument(help="An operator, a glob or a part of a case's name. All if left out.")] = "",
    lists: Annotated[bool, Option("--list", help="Only name the cases.")] = False,
    model: Annotated[
        str | None, Option(help="Time this hub id, folder or file. The cases are then decode, encode and batch.")
    ] = None,
    quant: Quant = None,
    device: Device = None,
    dtype: Dtype = None,
    width: Annotated[int | None, Option(help="Sets the operators' sizes: 2048, or 4096 on a GPU.")] = None,
    compiles: Annotated[bool, Option("--compile", help="Also time operators under torch.compile.")] = False,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write every figure to a .json file.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the roofline, as .png, .svg or .pdf.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace those files if they exist.")] = False,
) -> None:
    """Time operators or a model beside PyTorch and this machine's limits, and check their results."""
    import torch  # these load here, and not for --help

    from pentode.backends.select import backend_for, resolve_device
    from pentode.bench.case import Setting
    from pentode.bench.cases import CASES
    from pentode.bench.plot import write_plot
    from pentode.bench.report import write_json
    from pentode.bench.run import run_model, run_operators
    from pentode.bench.workloads import SHAPES
    from pentode.formats import FORMATS, named_format
    from pentode.runtime.load import resolve_dtype

    names = _chosen(pattern, CASES if model is None else SHAPES)
    if model is None and quant is not None:
        raise ArgumentError("--quant is for a model: give --model, or choose operators by a pattern such as q4_0")
    if model is not None and (width is not None or compiles):
        raise ArgumentError("--width and --compile are for operators: leave them out with --model")
    if width is not None and (width % _WIDTH_STEP or not 0 < width <= _MOST_WIDTH):
        raise ArgumentError(f"--width must be a multiple of {_WIDTH_STEP} up to {_MOST_WIDTH}, not {width}")
    if lists:
        print(*names, sep="\n")
        return
    _require_outputs(json, plot, overwrite)
    place, block_format = resolve_device(device), None if quant is None else named_format(quant, FORMATS)
    if place.type not in _WIDTHS:
        raise DeviceError(f"Pentode has no kernels to time on {place}: give --device cpu")
    if place.type == "cuda":
        torch.cuda.set_device(place)  # the one that clocks wait for
    floats = resolve_dtype(dtype, backend_for(place))

    if model is None:
        report = run_operators(names, Setting(place, floats, width or _WIDTHS[place.type]), compiles, _announce)
    else:
        report = run_model(names, model, block_format, place, floats, _announce)
    _print(report)
    if json:
        write_json(json, report)
    if plot:
        write_plot(plot, report)
    if wrong := [result.name for result in report.results if not result.is_correct()]:
        print(f"pentode: wrong results from {', '.join(wrong)}", file=sys.stderr)
        raise Exit(1)


def _chosen(pattern: str, names: Collection[str]) -> list[str]:
    """An operator's own name chooses no other, though atan is a part of atan2."""
    word, operators = pattern.lower(), {name: name.partition(".")[0] for name in names}
    whole = [name for name in names if fnmatchcase(name, word) or fnmatchcase(operators[name], word)]
    if matches := whole or [name for name in names if word in name]:
        return matches
    if "/" in pattern or os.path.exists(pattern):
        cure = f"to time a model, give --model {pattern}"
    elif near := difflib.get_close_matches(word, set(operators.values())):
        cure = f"try {' or '.join(near)}"
    else:
        cure = "see --list, or name a model with --model"
    raise ArgumentError(f"no case matches {pattern!r}: {cure}")


def _require_outputs(json: Path | None, plot: Path | None, overwrite: bool) -> None:
    from pentode.bench.plot import SUFFIXES, require_matplotlib
    from pentode.runtime.files.output import require_writable

    # Without this, `--json atan` would time everything, and `--json model.gguf` would destroy a model.
    for path, suffixes in (json, [".json"]), (plot, SUFFIXES):
        if path is not None:
            if path.suffix.lower() not in suffixes:
                raise ArgumentError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
            require_writable(path, overwrite)
    if plot:
        require_matplotlib()


def _announce(doing: str) -> None:
    """In plain lines, since a thread that drew a bar would take time from what is being timed."""
    print(doing, file=sys.stderr, flush=True)


def _print(report: "Report") -> None:
    settings = [(name, str(value)) for name, value in report.settings.items() if value]
    limits = [(name, scaled(int(rate), "B/s")) for name, rate in report.limits.bandwidth.items()]
    limits += [(name, scaled(int(rate), "FLOP/s")) for name, rate in report.limits.arithmetic.items()]
    print_sections([("machine", list(report.hardware.items())), ("settings", settings), ("limits", limits)])
    print()
    print_columns([_row(result, report.limits) for result in report.results], {"case", "limit", "check", "quality"})
    failed = {side for result in report.results for side in list(result.sides)[1:] if not result.is_correct(side)}
    notes = [f"Where the result from {side} is wrong, its time is given no ratio." for side in sorted(failed)]
    if notes := report.notes + notes:
        print("", *notes, sep="\n")


def _row(result: "Result", limits: "Limits") -> dict[str, str]:
    (_, ours), *rivals = result.sides.items()
    limit, share = limits.share(result)
    row = {
        "case": result.name,
        "ms": significant(1e3 * result.seconds),
        "spread": f"{(ours.seconds.most - ours.seconds.least) / result.seconds:.0%}",
        "first ms": f"{1e3 * ours.first:.0f}",
        "GB/s": significant(result.cost.bytes / result.seconds / 1e9),
        "GFLOP/s": significant(result.cost.operations / result.seconds / 1e9),
        "share": f"{share:.0%}",
        "limit": limit,
    }
    for name, rival in rivals:
        lead = f"({rival.seconds.median / result.seconds:.2f}x)" if result.is_correct(name) else "(wrong)"
        row[f"{name} ms"] = f"{significant(1e3 * rival.seconds.median)} {lead:>8}"
    row["error"], row["check"] = f"{ours.error:.1g}", "ok" if result.is_correct() else "WRONG"
    row["quality"] = ", ".join(f"{heading} {figure:.5g}" for heading, figure in result.quality.items())
    return row

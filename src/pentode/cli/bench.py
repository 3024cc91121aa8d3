"""pentode bench"""

import difflib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from pentode.cli.options import Device, Dtype, Quant, TokenizerName
from pentode.cli.tables import print_columns, print_sections, scaled, significant
from pentode.core.errors import ArgumentError, DeviceError

if TYPE_CHECKING:
    from pentode.bench.report import Report
    from pentode.bench.result import Result

_WIDTHS = {"cpu": 2048, "cuda": 4096}  # T5-XL's and T5-XXL's
_SUPERBLOCK = 256
_OPERATOR_ROUNDS, _MODEL_ROUNDS = 7, 3


def bench(
    pattern: Annotated[
        str, Argument(help="A glob or a part of the cases' names; or a model's path, or hub id with a slash.")
    ] = "",
    lists: Annotated[bool, Option("--list", help="Only name the cases.")] = False,
    model: Annotated[str | None, Option(help="Time this model. The cases are then decode, encode and batch.")] = None,
    quant: Quant = None,
    tokenizer: TokenizerName = None,
    device: Device = None,
    dtype: Dtype = None,
    threads: Annotated[int | None, Option(min=1, max=os.cpu_count(), help="For every side. PyTorch's default.")] = None,
    rounds: Annotated[int | None, Option(min=1, help="Turns for each side: 7, or 3 for a model.")] = None,
    width: Annotated[
        int | None, Option(min=_SUPERBLOCK, max=2**14, help="Sets operators' sizes: 2048, or 4096 on a GPU.")
    ] = None,
    compiles: Annotated[bool, Option("--compile", help="Also time operators under torch.compile. Slow.")] = False,
    host: Annotated[bool, Option("--host", help="On a GPU, call operators from Python, not a CUDA graph.")] = False,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write every figure as JSON.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the roofline, as .png, .svg or .pdf.")] = None,
) -> None:
    """Time operators or a model beside PyTorch and this machine's limits, and check their results."""
    import torch  # these load here, and not for --help

    from pentode.backends.select import backend_for, resolve_device
    from pentode.bench.case import Setting
    from pentode.bench.cases import CASES
    from pentode.bench.limits import measure_limits
    from pentode.bench.models import ModelBench
    from pentode.bench.operators import time_case
    from pentode.bench.plot import require_plottable, write_plot
    from pentode.bench.report import Report, hardware, write_json
    from pentode.bench.workloads import SHAPES
    from pentode.core.facts import dtype_name
    from pentode.files.output import require_writable
    from pentode.formats import FORMATS, named_format
    from pentode.model.load import resolve_dtype

    cases = {case.name: case for case in CASES}
    if model is None and not _matches(pattern, list(cases)) and _is_model(pattern):
        model, pattern = pattern, ""
    if model is None and (quant or tokenizer):
        raise ArgumentError("--quant and --tokenizer are for a model: name one, or choose operators by a pattern")
    if model is not None and (width or compiles or host):
        raise ArgumentError("--width, --compile and --host are for operators: leave them out with a model")
    names = _chosen(pattern, list(cases if model is None else SHAPES))
    if lists:
        print(*names, sep="\n")
        return

    place, block_format = resolve_device(device), None if quant is None else named_format(quant, FORMATS)
    if place.type not in _WIDTHS:
        raise DeviceError(f"Pentode has no kernels to time on {place}: give --device cpu")
    setting = Setting(place, resolve_dtype(dtype, backend_for(place)), width or _WIDTHS[place.type])
    if setting.width % _SUPERBLOCK:
        raise ArgumentError(f"--width must be a multiple of {_SUPERBLOCK}, not {width}")
    for path in filter(None, (json, plot)):
        require_writable(path)
    if json and plot and json.resolve() == plot.resolve():
        raise ArgumentError(f"--json and --plot would both write {json}: give each its own file")
    if plot:
        require_plottable(plot)
    if threads:
        torch.set_num_threads(threads)
    if place.type == "cuda":
        torch.cuda.set_device(place)

    rounds = rounds or (_OPERATOR_ROUNDS if model is None else _MODEL_ROUNDS)
    settings: dict[str, Any] = {
        "dtype": dtype_name(setting.dtype),
        "threads": torch.get_num_threads(),
        "rounds": rounds,
    }
    loaded, graphs = None, place.type == "cuda" and not host
    if model is None:
        settings |= {"width": setting.width, "graphs": graphs}
    else:
        settings |= {"model": model, "quant": block_format and block_format.name}
        loaded = ModelBench(model, tokenizer, block_format, place, setting.dtype)
        if not (names := [name for name in names if name in loaded.workloads]):
            raise ArgumentError(f"{model} has no decoder: its only case is encode")
    with _progress("Measuring the machine's limits"):
        limits = measure_limits(place, setting.dtype)
    report = Report(hardware(place), settings, limits, [], loaded.notes if loaded else [])
    for number, name in enumerate(names, 1):
        with _progress(f"{number}/{len(names)} {name}"):
            if loaded:
                report.results.append(loaded.time(name, limits, rounds))
            else:
                report.results.append(time_case(cases[name], setting, limits, rounds, compiles, graphs))

    _print(report)
    if json:
        write_json(json, report)
    if plot:
        write_plot(plot, report)
    if wrong := [result.name for result in report.results if not result.is_correct]:
        print(f"pentode: wrong results from {', '.join(wrong)}", file=sys.stderr)
        raise Exit(1)


def _is_model(word: str) -> bool:
    return "/" in word or word.endswith(".gguf") or os.path.exists(word)


def _matches(pattern: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if pattern.lower() in name or fnmatchcase(name, pattern.lower())]


def _chosen(pattern: str, names: Sequence[str]) -> list[str]:
    if matches := _matches(pattern, names):
        return matches
    near = difflib.get_close_matches(pattern.lower(), {name.partition(".")[0] for name in names}, cutoff=0.5)
    cure = f"try {', '.join(near)}, or see --list" if near else "see --list, or name a model with --model"
    raise ArgumentError(f"no case matches {pattern!r}: {cure}")


@contextmanager
def _progress(doing: str) -> Iterator[None]:
    """A plain line, since a thread that drew a spinner would take time from what is being timed."""
    rubs_out = sys.stderr.isatty()
    print(doing, end="\r" if rubs_out else "\n", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if rubs_out:
            print(" " * len(doing), end="\r", file=sys.stderr, flush=True)


def _print(report: "Report") -> None:
    limits = [(name, scaled(int(rate), "B/s")) for name, rate in report.limits.bandwidth.items()]
    limits += [(name, scaled(int(rate), "FLOP/s")) for name, rate in report.limits.arithmetic.items()]
    settings = ", ".join(
        name if value is True else f"{name} {value}" for name, value in report.settings.items() if value
    )
    print_sections([("machine", [*report.hardware.items(), ("settings", settings)]), ("limits", limits)])
    print()
    print_columns([_row(result) for result in report.results], left={"case", "limit", "check", "quality"})
    if report.notes:
        print("", *report.notes, sep="\n")


def _row(result: "Result") -> dict[str, str]:
    (side, ours), *rivals = result.times.items()
    row = {
        "case": result.name,
        "ms": significant(1e3 * ours.median),
        "spread": f"{(ours.most - ours.least) / ours.median:.0%}",
        "first ms": f"{1e3 * result.first_calls[side]:.0f}",
        "GB/s": significant(result.cost.bytes / ours.median / 1e9),
        "GFLOP/s": significant(result.cost.operations / ours.median / 1e9),
        "share": f"{result.share:.0%}" if result.floor else "-",
        "limit": result.limit,
    }
    for rival, theirs in rivals:
        row[f"{rival} ms"] = f"{significant(1e3 * theirs.median)} {f'({theirs.median / ours.median:.2f}x)':>9}"
    row["error"], row["check"] = f"{result.error:.1g}", "ok" if result.is_correct else "WRONG"
    row["quality"] = ", ".join(f"{heading} {figure:.5g}" for heading, figure in result.quality.items())
    return row

"""Pentode beside its rivals on a CPU, with flan-t5-base. `benchmarks/rivals` installs them, and runs this.

Quantized sides are timed in turns, and then those in float32. A ratio is against the fastest rival of the same kind.
Every answer is checked against transformers in float32, and a wrong one of Pentode's makes the exit status 1.
"""

import argparse
import json
import math
import sys
from functools import partial
from importlib import metadata
from pathlib import Path

import torch
from conversions import gguf_file
from cpu_rivals import RIVALS, Pentode, llama_cpp
from judge import EXACT, ROUNDED, Judge
from workloads import MODEL, WORKLOADS, time_in_turns

from pentode.bench.report import hardware
from pentode.runtime.files.output import require_writable, whole_file

PACKAGES = ("pentode", "torch", "transformers", "onnxruntime", "ctranslate2", "llama-cpp-python")


def contests(options):
    """For each kind, the loaders of its rivals and of Pentode's models. One kind at a time is in memory."""
    folder, threads = options.folder, options.threads
    for mix in options.gguf:
        path = gguf_file(folder, mix)
        rival = {f"llama.cpp-{path.name}": partial(llama_cpp, folder, mix, threads)}
        yield path.name, rival, {f"pentode-{path.name}": partial(Pentode, path)}
    if options.gguf:
        return
    for kind, is_float in ("quantized", False), ("float32", True):
        rivals = {
            name: partial(load, folder, precision, threads)
            for name, (load, precision) in RIVALS.items()
            if name in options.rivals and (precision == "float32") == is_float
        }
        formats = [name for name in options.formats if (name == "float32") == is_float]
        ours = {f"pentode-{name}": partial(Pentode, options.model, None if is_float else name) for name in formats}
        if rivals or ours:
            yield kind, rivals, ours


def time_answers(sides, work, rounds):
    """Each side's times, and its last answer."""
    runners, answers = {name: side.runner(work) for name, side in sides.items()}, {}

    def run(name):
        answers[name] = runners[name]()

    # The rest lets one library's threads stop spinning before the next is timed.
    return time_in_turns({name: partial(run, name) for name in sides}, rounds, rest=0.3), answers


def run_contest(kind, rivals, ours, judge, options):
    sides = {name: load() for name, load in (rivals | ours).items()}
    qualities = {
        # A file that the user names may change, so only the figures of those made here are kept.
        name: judge.rival_quality(name, side) if name in RIVALS else judge.quality(side)
        for name, side in sides.items()
        if options.quality
    }
    for workload in options.workloads:
        times, answers = time_answers(sides, WORKLOADS[workload], options.rounds)
        fastest = min(rivals, key=lambda name: times[name].median, default=None)
        print(f"\nworkload {workload}, {kind}, against {fastest or 'no rival'}")
        print(f"  {'':<24}{'ms':>8}{'least':>8}{'most':>8}{'speed':>8}{'mean KL':>10}{'same top':>10}{'error':>10}")
        for name in sides:
            error = judge.error(WORKLOADS[workload], answers[name])
            result = {
                "workload": workload,
                "kind": kind,
                "side": name,
                "seconds": times[name]._asdict(),
                "against": fastest,
                "speed": fastest and times[fastest].median / times[name].median,
                "quality": qualities.get(name),
                "error": error if math.isfinite(error) else None,
                "correct": error <= (EXACT if kind == "float32" else ROUNDED),
            }
            print(row(result), flush=True)
            yield result


def row(result):
    speed, quality, error = result["speed"], result["quality"], result["error"]
    cells = [f"  {result['side']:<24}", *(f"{seconds * 1e3:8.0f}" for seconds in result["seconds"].values())]
    cells.append(f"{speed:7.2f}x" if speed else " " * 8)
    cells.append(f"{quality['mean_kl']:10.2g}{quality['same_top_token']:10.1%}" if quality else " " * 20)
    cells.append(f"{math.inf if error is None else error:10.2g}")
    return "".join(cells) + ("" if result["correct"] else "  WRONG")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="keeps the rivals' converted models (about 5 GB) and their quality")
    parser.add_argument(
        "--rivals", nargs="*", choices=RIVALS, default=list(RIVALS), metavar="RIVAL", help="%(choices)s"
    )
    parser.add_argument("--formats", nargs="*", default=["q4_0", "q8_0", "float32"], help="Pentode's")
    parser.add_argument(
        "--gguf",
        nargs="+",
        default=[],
        metavar="MIX",
        help="instead, llama.cpp and Pentode on the same file: a mix such as Q5_K_M, or a GGUF of flan-t5-base",
    )
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--model", default=MODEL, help="Pentode's copy of the model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-quality", dest="quality", action="store_false", help="answers are still checked")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser.parse_args()


def main():
    options = parse_options()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.json:
        require_writable(options.json)
    torch.set_num_threads(options.threads)
    installed = {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
    report = {
        "hardware": hardware(torch.device("cpu")),
        "versions": {name: installed[name] for name in PACKAGES if name in installed},
        "settings": {"model": MODEL, "threads": options.threads, "rounds": options.rounds},
    }
    for section in report.values():
        print(", ".join(f"{name} {value}" for name, value in section.items()), flush=True)

    judge = Judge(options.folder)
    results = [result for contest in contests(options) for result in run_contest(*contest, judge, options)]
    if options.json:
        with whole_file(options.json) as file:
            file.write(json.dumps(report | {"results": results}, indent=2).encode() + b"\n")
    sys.exit(not all(result["correct"] for result in results if result["side"].startswith("pentode")))


if __name__ == "__main__":
    main()

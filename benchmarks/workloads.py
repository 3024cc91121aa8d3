"""The workloads of the published figures, and how these scripts print times. The clocks are `pentode bench`'s."""

import sys
from pathlib import Path

import torch

from pentode.backends.select import backend_for
from pentode.bench.timing import captured as captured
from pentode.bench.timing import repeated as repeated
from pentode.bench.timing import time_in_turns as time_in_turns
from pentode.bench.workloads import END_TOKEN as END_TOKEN
from pentode.bench.workloads import SHAPES
from pentode.bench.workloads import Workload as Workload
from pentode.bench.workloads import pentode_runner as pentode_runner
from pentode.bench.workloads import shortfall as shortfall
from pentode.bench.workloads import without_drafts as without_drafts
from pentode.bench.workloads import workload as workload
from pentode.formats import FORMATS, named_format
from pentode.runtime.load import load_on

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.formats import random_blocks as random_blocks

MODEL = "google/flan-t5-base"
WORKLOADS = {"A": workload(*SHAPES["decode"]), "B": workload(*SHAPES["encode"]), "C": workload(*SHAPES["batch"])}


def load_on_cpu(source, quant):
    """For `WORKLOADS`."""
    return load_on(without_drafts(backend_for(torch.device("cpu"))), source, quant and named_format(quant, FORMATS))


def compare(title, functions, baseline, device, calls=None, in_graph=False, rest=0.0):
    """Print each function's time. On a GPU, calls are queued ten in a row, or a hundred in a graph."""
    calls = calls or (100 if in_graph else 10 if device == "cuda" else 1)
    runners = {
        name: repeated(captured(function, calls), [], 1, device) if in_graph else repeated(function, [], calls, device)
        for name, function in functions.items()
    }
    times = time_in_turns(runners, rounds=7 if in_graph else 15, rest=rest)
    print_table(title, {name: [time / calls for time in spread] for name, spread in times.items()}, baseline)


def print_table(title, times, baseline):
    print(f"\n{title}")
    for name, (median, least, most) in times.items():
        spread = f"({least * 1e3:.4f} to {most * 1e3:.4f})"
        print(f"  {name:<28}{median * 1e3:11.4f} ms {spread:<28}{times[baseline][0] / median:6.2f}x", flush=True)

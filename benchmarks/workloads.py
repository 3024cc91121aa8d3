"""The workloads. Outputs have a forced length, so the time does not depend on which ids are used."""

import random
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.formats import random_blocks as random_blocks

MODEL = "google/flan-t5-base"
END_TOKEN = 1

# Of 32 sentences to translate.
_SENTENCE_LENGTHS = [21, 27, 30, 25, 22, 28, 31, 26, 27, 33, 36, 31, 28, 34, 37, 32]
_SENTENCE_LENGTHS += [21, 27, 30, 25, 26, 32, 35, 30, 25, 31, 34, 29, 21, 27, 30, 25]


@dataclass(frozen=True)
class Workload:
    sources: list[list[int]]
    new_tokens: int  # none means the encoder alone


def workload(lengths, new_tokens):
    draw = random.Random(0)
    return Workload([[*draw.choices(range(3, 32000), k=length - 1), END_TOKEN] for length in lengths], new_tokens)


WORKLOADS = {"A": workload([128], 64), "B": workload([512], 0), "C": workload(_SENTENCE_LENGTHS, 32)}


def pentode_runner(model, work, **options):
    if not work.new_tokens:
        return lambda: model.encode(work.sources)

    def run():
        results = model.generate(
            work.sources, min_new_tokens=work.new_tokens, max_new_tokens=work.new_tokens, **options
        )
        assert [len(result.ids) for result in results] == [work.new_tokens] * len(work.sources)

    return run


def repeated(function, arguments, calls, device):
    """A runner that makes so many calls, then waits for the device."""

    def run():
        for _ in range(calls):
            function(*arguments)
        if device == "cuda":
            torch.cuda.synchronize()

    return run


def time_in_turns(runners, rounds, rest=0.0, warms=True):
    """Seconds for each runner: (median, least, most). They take turns, so a drifting machine slows them alike."""
    times = {name: [] for name in runners}
    for _ in range(warms + rounds):
        for name, run in runners.items():
            time.sleep(rest)
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: (statistics.median(t[warms:]), min(t[warms:]), max(t[warms:])) for name, t in times.items()}


def captured(function, calls):
    """A function that replays so many calls from a CUDA graph, which leaves out the host's time."""
    function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(calls):
            function()
    return graph.replay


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

"""How flan-t5-base scales with threads, on an idle machine and beside another busy process."""

import argparse
import subprocess
import sys
from contextlib import contextmanager

import torch
from workloads import MODEL, WORKLOADS, load_on_cpu, pentode_runner, print_table, time_in_turns


@contextmanager
def busy_processes(count):
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for other in others:
            other.kill()


def on_threads(count, run):
    def timed():
        torch.set_num_threads(count)
        return run()

    return timed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quant", default="q8_0")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--busy", type=int, default=0, help="other processes, each spinning on one core")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    # One for each count, since a model plans again when the count changes.
    models = {count: load_on_cpu(arguments.model, arguments.quant) for count in arguments.threads}
    with busy_processes(arguments.busy):
        for name in arguments.workloads:
            runners = {
                f"{count} threads": on_threads(count, pentode_runner(model, WORKLOADS[name]))
                for count, model in models.items()
            }
            print_table(f"workload {name}", time_in_turns(runners, arguments.rounds, rest=0.1), next(iter(runners)))


if __name__ == "__main__":
    main()

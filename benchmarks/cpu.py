"""Pentode beside its rivals on a CPU, with flan-t5-base. Ratios are against the first rival."""

import argparse
from pathlib import Path

import torch
from cpu_rivals import RIVALS
from workloads import MODEL, WORKLOADS, pentode_runner, print_table, time_in_turns

import pentode
from pentode.backends.cpu import isa


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the rivals' converted models (about 4 GB)")
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--formats", nargs="+", default=["q4_0", "q8_0", "float32"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--model", default=MODEL, help="Pentode's copy of the model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.threads)
    rivals = {name: RIVALS[name](arguments.folder / name, arguments.threads) for name in arguments.rivals}
    models = {
        f"pentode {name}": pentode.load(arguments.model, device="cpu", quant=None if name == "float32" else name)
        for name in arguments.formats
    }
    print(f"{isa.chosen().name}, {arguments.threads} threads, torch {torch.__version__}")
    for name in arguments.workloads:
        work = WORKLOADS[name]
        runners = {rival: runner(work) for rival, runner in rivals.items()}
        runners |= {label: pentode_runner(model, work) for label, model in models.items()}
        # The rest lets one library's threads stop spinning before the next is timed.
        print_table(f"workload {name}", time_in_turns(runners, arguments.rounds, rest=0.3), arguments.rivals[0])


if __name__ == "__main__":
    main()

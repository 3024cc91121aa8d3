"""Greedy search on the CPU, with the head screened in 4 bits and without: the time, and how far the answers differ."""

import argparse

import numpy as np
import torch
from draft_prompts import TASKS
from workloads import MODEL, WORKLOADS, pentode_runner, print_table, time_in_turns

from pentode.backends.cpu import CpuBackend
from pentode.formats import FORMATS
from pentode.runtime.load import load_on
from pentode.runtime.quantize.prompts import PROMPTS


def load(source, quant, screens):
    backend = CpuBackend()
    backend.screens, backend.most_forks = screens, 0
    return load_on(backend, source, FORMATS[quant])


def compare_answers(models):
    prompts = [*PROMPTS, *(template.format(text) for template, texts in TASKS.values() for text in texts)]
    pairs = list(zip(*(model.generate(prompts, max_new_tokens=64) for model in models.values()), strict=True))
    same = [(whole, screened) for whole, screened in pairs if whole.ids == screened.ids]
    errors = np.abs(np.concatenate([np.subtract(whole.logprobs, screened.logprobs) for whole, screened in same]))
    print(f"\n{len(same)} of {len(pairs)} answers have the same ids, with {len(errors)} tokens in all.")
    print(f"A log-probability differs by {errors.mean():.2g} on average, and by {errors.max():.2g} at most.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["q8_0", "q4_0"])
    parser.add_argument("--workloads", nargs="*", choices="AC", default=["A", "C"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for quant in options.formats:
        models = {"whole head": load(options.model, quant, False), "screened": load(options.model, quant, True)}
        for name in options.workloads:
            runners = {side: pentode_runner(model, WORKLOADS[name]) for side, model in models.items()}
            print_table(f"workload {name}, {quant}", time_in_turns(runners, options.rounds), "whole head")
        compare_answers(models)


if __name__ == "__main__":
    main()

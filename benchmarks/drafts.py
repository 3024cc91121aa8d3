"""Greedy search on the CPU, with drafts from the source and without. Answers end by themselves.

Each prompt is timed both ways in turn, from text to text. The exit status is 1 if any id or log-probability differs.
"""

import argparse
import sys
from copy import copy
from functools import partial

import torch
from draft_prompts import TASKS
from workloads import MODEL, time_in_turns, without_drafts

from pentode.backends.cpu import CpuBackend
from pentode.formats import FORMATS
from pentode.runtime.load import network_of
from pentode.runtime.model import Model
from pentode.runtime.opening import open_checkpoint


def load_both(source, quant):
    """They share their weights, so that neither gains by where those lie in memory."""
    checkpoint, assets = open_checkpoint(source)
    network = network_of(checkpoint, CpuBackend(), quant, torch.float32)
    (drafts := Model(network, assets, torch.float32)).generate("Make the screened head now.", max_new_tokens=1)
    (network := copy(network)).backend = without_drafts(network.backend)
    return {"plain": Model(network, assets, torch.float32), "drafts": drafts}


def run_task(models, template, texts, batch, rounds):
    """Each side's sum of median times, and its answers."""
    seconds, answers = dict.fromkeys(models, 0.0), {name: [] for name in models}
    for first in range(0, len(texts), batch):
        some = texts[first : first + batch]
        runners = {name: partial(x.generate, some, template=template, max_new_tokens=128) for name, x in models.items()}
        for name, spread in time_in_turns(runners, rounds).items():
            seconds[name] += spread.median
            answers[name] += runners[name]()
    return seconds, answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--formats", nargs="+", choices=[*FORMATS, "float32"], default=["q8_0", "q4_0"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options, is_same = parser.parse_args(), True
    torch.set_num_threads(options.threads)

    for name in options.formats:
        models = load_both(options.model, FORMATS.get(name))
        print(f"\n{name:<14}{'plain, ms':>11}{'drafts, ms':>12}{'speed':>8}{'tokens':>8}{'edited':>10}")
        for task in options.tasks:
            template, texts = TASKS[task]
            seconds, answers = run_task(models, template, texts, options.batch, options.rounds)
            plain, drafts = (1e3 * total / len(texts) for total in seconds.values())
            tokens = sum(len(answer.ids) for answer in answers["plain"]) / len(texts)
            edited = sum(answer.text != text for answer, text in zip(answers["plain"], texts, strict=True))
            is_same &= (agrees := answers["plain"] == answers["drafts"])
            figures = f"{plain:11.1f}{drafts:12.1f}{plain / drafts:7.2f}x{tokens:8.1f}{f'{edited}/{len(texts)}':>10}"
            print(f"  {task:<12}{figures}" + ("" if agrees else "  DIFFERENT"), flush=True)
    sys.exit(not is_same)


if __name__ == "__main__":
    main()

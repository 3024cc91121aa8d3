"""Beam search with the families beside T5 on a CPU, beside CTranslate2 int8 on the same weights.

bart-large-cnn is the real checkpoint, and the others have random weights in their models' sizes. Each side's timed
answers are checked against transformers in float32, and a wrong one makes the exit status 1.
"""

import argparse
from functools import partial
from importlib import metadata
from pathlib import Path

import ctranslate2
import torch
import transformers
from conversions import ctranslate2_numbered, made_once
from family_sizes import beam_shortfall, random_model
from gpu import ROUNDED, ctranslate2_runner
from workloads import pentode_runner, print_table, time_in_turns, workload

import pentode
from pentode.bench.report import hardware

BEAMS = 4
CASES = {  # inputs, tokens in, tokens out
    "bart-large-cnn": [(1, 512, 64)],
    "opus-mt": [(1, 32, 32), (32, 32, 32)],
    "nllb-600m": [(1, 32, 32)],
}
REAL = {"bart-large-cnn": "facebook/bart-large-cnn"}
OPTIONS = {"bart-large-cnn": {"no_repeat_ngram_size": 3}}  # the checkpoint's own, for both sides
RIVAL = "CTranslate2 int8"


def runners(checkpoint, converted, options):
    """For each side, what makes a runner from a workload and the options of its search."""
    translator = ctranslate2.Translator(converted, compute_type="int8", intra_threads=options.threads)
    models = {
        quant: pentode.load(checkpoint, device="cpu", quant=quant, generation_config={}) for quant in options.formats
    }
    ours = {f"pentode {quant}": partial(pentode_runner, model, num_beams=BEAMS) for quant, model in models.items()}
    return {RIVAL: partial(ctranslate2_runner, translator, beams=BEAMS), **ours}


def compare(name, options):
    """Prints the times, and yields each side whose answers are wrong."""
    folder = options.folder
    checkpoint = REAL.get(name) or made_once(folder / name, lambda path: random_model(name).save_pretrained(path))
    sides = runners(checkpoint, ctranslate2_numbered(checkpoint, folder / f"{name}-int8", "int8"), options)
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint)
    for batch, length, new_tokens in CASES[name]:
        work = workload([length] * batch, new_tokens, end_token=reference.config.eos_token_id)
        ready = {side: runner(work, **OPTIONS.get(name, {})) for side, runner in sides.items()}
        errors = {side: round(beam_shortfall(reference, work.sources[:4], run()[:4]), 3) for side, run in ready.items()}
        # The rest lets one library's threads stop spinning before the next is timed.
        times = time_in_turns(ready, options.rounds, rest=0.3, warms=False)
        print_table(f"{name}, batch {batch}, {length} tokens in and {new_tokens} out, {BEAMS} beams", times, RIVAL)
        print(f"  shortfalls: {errors}", flush=True)
        yield from (f"{side} on {name}" for side, value in errors.items() if not value <= ROUNDED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the random checkpoints and the rival's models (about 4 GB)")
    parser.add_argument("--models", choices=CASES, nargs="+", default=[*CASES])
    parser.add_argument("--formats", nargs="+", default=["q8_0", "q4_0"], help="Pentode's")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    versions = (f"{name} {metadata.version(name)}" for name in ("torch", "ctranslate2"))
    print(hardware(torch.device("cpu"))["processor"], *versions, f"{options.threads} threads", sep=", ")
    if wrong := [side for name in options.models for side in compare(name, options)]:
        raise SystemExit(f"These gave wrong answers, so their times mean nothing: {', '.join(wrong)}")


if __name__ == "__main__":
    main()

"""What each format costs: KL from transformers in float32, teacher-forced on its greedy answers."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from workloads import MODEL

import pentode
from pentode.runtime.quantize.prompts import PROMPTS

# Model-written, and none is a translation, a summary or a question, as PROMPTS are.
CALIBRATION = Path(__file__).with_name("calibration.txt")
SETTINGS = {
    "float32": {"dtype": "float32"},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "q8_0": {"quant": "q8_0"},
    "q4_0": {"quant": "q4_0"},
}


@torch.inference_mode()
def reference_answers(source, prompts=PROMPTS):
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForSeq2SeqLM.from_pretrained(source, dtype=torch.float32)
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    greedy = {"num_beams": 1, "min_length": 0, "max_new_tokens": 48}
    written = model.generate(**batch, **greedy, return_dict_in_generate=True, output_logits=True)
    pairs, logits = [], []
    for prompt, ids, row in zip(
        prompts, written.sequences[:, 1:].tolist(), torch.stack(written.logits, 1), strict=True
    ):
        length = ids.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in ids else len(ids)
        pairs.append((tokenizer.encode(prompt), ids[:length]))
        logits.append(row[:length])
    return pairs, torch.cat(logits).double().log_softmax(-1)


def measure(model, pairs, exact):
    """The mean KL, and the share of positions with the same top token."""
    divergence = agreements = 0
    for pair, wanted in zip(pairs, exact.split([len(target) for _, target in pairs]), strict=True):
        got = model.logits(*pair).cpu().double().log_softmax(-1)
        divergence += float((wanted.exp() * (wanted - got)).sum())
        agreements += int((wanted.argmax(-1) == got.argmax(-1)).sum())
    return divergence / len(exact), agreements / len(exact)


def report(name, model, pairs, exact):
    kl, agreement = measure(model, pairs, exact)
    print(f"  {name:<16} on {model.device}: mean KL {kl:.3g}, same top token {agreement:.1%}", flush=True)
    return kl


def write_calibrated(source, path, device):
    command = [sys.executable, "-m", "pentode", "quantize", source, path, "--quant=q4_0", f"--calibrate={CALIBRATION}"]
    subprocess.run(command + ([f"--device={device}"] if device else []), check=True, stdout=subprocess.DEVNULL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device")
    arguments = parser.parse_args()

    pairs, exact = reference_answers(arguments.model)
    print(f"{arguments.model}: {len(pairs)} prompts, {len(exact)} tokens")
    for name, settings in SETTINGS.items():
        report(name, pentode.load(arguments.model, device=arguments.device, **settings), pairs, exact)
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "calibrated.gguf"), time.perf_counter()
        write_calibrated(arguments.model, path, arguments.device)
        seconds = time.perf_counter() - start
        report("q4_0, calibrated", pentode.load(path, device=arguments.device), pairs, exact)
    print(f"Calibrating took {seconds:.0f} s")


if __name__ == "__main__":
    main()

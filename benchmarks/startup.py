"""From process start to the first answer, beside transformers; the first compile; and memory against input length."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from family_sizes import CONFIGS, random_model
from workloads import MODEL, print_table, time_in_turns

TEXT = "translate English to German: The house is wonderful."

TRANSFORMERS = """
import sys
from transformers import AutoTokenizer, T5ForConditionalGeneration
source, text, device = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(source), T5ForConditionalGeneration.from_pretrained(source).to(device)
print(tokenizer.decode(model.generate(**tokenizer(text, return_tensors="pt").to(device), max_new_tokens=8)[0]))
"""

GROWTH = """
import sys, time, pentode, torch
source, length, device = sys.argv[1], int(sys.argv[2]), sys.argv[3]
model = pentode.load(source, device=device, quant="q8_0")
model.generate([[5, 1]], max_new_tokens=1)

def resident(field):
    return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field))

if device == "cpu":
    open("/proc/self/clear_refs", "w").write("5")  # forget the peak of loading
else:
    torch.cuda.reset_peak_memory_stats()
before, start = resident("VmRSS") if device == "cpu" else torch.cuda.memory_allocated(), time.perf_counter()
model.generate([[5] * length], min_new_tokens=8, max_new_tokens=8)
peak = resident("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated()
print(f"  {length:5} tokens: {(peak - before) / 2**20:4.0f} MiB more, {time.perf_counter() - start:.2f} s")
"""

PEAK = """
import sys
from pentode.runtime.load import load

def resident(field):
    return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field))

source, quant = sys.argv[1], None if sys.argv[2] == "float32" else sys.argv[2]
before = resident("VmRSS")
model = load(source, device="cpu", quant=quant)
peaks = [resident("VmHWM") - before]
held = model._network.weights.by_name.values()
packed = sum({id(x): x.nbytes for x in (x.matrix.data if hasattr(x, "matrix") else x for x in held)}.values())
for beams in (4, 1):
    model.generate([[5] * 32], min_new_tokens=32, max_new_tokens=32, num_beams=beams)
    peaks.append(resident("VmHWM") - before)
print(f"  {sys.argv[2]:8} {packed / 1e6:5.0f} MB:", *(f"{peak / packed:.2f}x" for peak in peaks))
"""


def report_peaks(name):
    """From a float32 pickle in which tied weights are views of one, as NLLB's is."""
    with tempfile.TemporaryDirectory() as folder:
        (model := random_model(name)).config.save_pretrained(folder)
        torch.save(model.state_dict(), Path(folder, "pytorch_model.bin"))
        del model
        print("Peak memory beyond the imports, over the packed weights: loaded, after 4 beams, after greedy search")
        for quant in ("q8_0", "q4_0", "float32"):
            for output in (subprocess.DEVNULL, None):  # the first run compiles the kernels
                subprocess.run([sys.executable, "-c", PEAK, folder, quant], check=True, stdout=output)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="already downloaded")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peak", choices=CONFIGS, help="only measure the memory that loading one of these takes")
    arguments = parser.parse_args()
    if arguments.peak:
        report_peaks(arguments.peak)
        return

    with tempfile.TemporaryDirectory() as cache:
        # Offline, so that transformers does not wait for the hub.
        environment = os.environ | {"PENTODE_CACHE": cache, "HF_HUB_OFFLINE": "1"}

        def python(*words):
            command = [sys.executable, *words]
            return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout

        def pentode(*flags):
            common = [arguments.model, TEXT, "--max-new-tokens", "8", "--device", arguments.device]
            return lambda: python("-m", "pentode", "generate", *common, *flags)

        start = time.perf_counter()
        pentode("--quant", "q8_0")()
        print(f"pentode q8_0 with an empty kernel cache: {time.perf_counter() - start:.1f} s")
        runners = {
            "transformers": lambda: python("-c", TRANSFORMERS, arguments.model, TEXT, arguments.device),
            "pentode": pentode(),
            "pentode q8_0": pentode("--quant", "q8_0"),
        }
        print_table("process start to 8 tokens", time_in_turns(runners, arguments.rounds), "transformers")
        print("\nq8_0 memory beyond the loaded model")
        for length in (2048, 4096, 8192):
            print(python("-c", GROWTH, arguments.model, str(length), arguments.device), end="", flush=True)


if __name__ == "__main__":
    main()

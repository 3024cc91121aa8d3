"""Pentode beside transformers, compiled with a static cache, on a GPU. Random weights in flan-t5-base's shapes."""

import argparse
import tempfile
import time

import torch
import transformers
from workloads import WORKLOADS, pentode_runner, print_table, time_in_turns, workload

import pentode

RIVAL = "transformers bf16, compiled"


def random_flan_t5_base(folder):
    config = transformers.T5Config(
        d_model=768, d_ff=2048, num_heads=12, num_layers=12, feed_forward_proj="gated-gelu", decoder_start_token_id=0
    )
    with torch.device("cuda"):
        model = transformers.T5ForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    return model.bfloat16()


def rival_runner(model, work):
    ids = torch.tensor(work.sources, device="cuda")
    options = {"min_new_tokens": work.new_tokens, "max_new_tokens": work.new_tokens, "cache_implementation": "static"}
    return lambda: model.generate(ids, **options).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")

    with tempfile.TemporaryDirectory() as folder:
        rival = random_flan_t5_base(folder)
        models = {f"pentode {quant or 'bf16'}": pentode.load(folder, quant=quant) for quant in ("q4_0", "q8_0", None)}
    start = time.perf_counter()
    pentode_runner(models["pentode q4_0"], WORKLOADS["A"])()
    print(f"first q4_0 call, with any compiling: {time.perf_counter() - start:.1f} s")

    for batch in arguments.batches:
        work = workload([128] * batch, 64)
        runners = {RIVAL: rival_runner(rival, work)} | {name: pentode_runner(m, work) for name, m in models.items()}
        runners[RIVAL]()  # it compiles, and records its graphs on the next call
        print_table(f"batch {batch}, 128 tokens in and 64 out", time_in_turns(runners, arguments.rounds), RIVAL)


if __name__ == "__main__":
    main()

"""Pentode beside transformers, compiled with a static cache, on a GPU. Random weights in Flan-T5's shapes."""

import argparse
import tempfile
import time

import torch
import transformers
from workloads import WORKLOADS, pentode_runner, print_table, shortfall, time_in_turns, workload

import pentode

RIVAL = "transformers bf16, compiled"
SHAPES = {
    "base": {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 12},
    "xl": {"d_model": 2048, "d_ff": 5120, "num_heads": 32, "num_layers": 24},
}
ROUNDED = 0.15  # the most shortfall that is not wrong. An unrelated answer has about 1.


def random_flan_t5(folder, size="base", device="cuda"):
    config = transformers.T5Config(**SHAPES[size], feed_forward_proj="gated-gelu", decoder_start_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.T5ForConditionalGeneration(config).eval().bfloat16().requires_grad_(False)
    # A token's own embedding would otherwise decide the next, whatever the layers did.
    model.shared.weight /= 32
    # So that every format holds the same weights, and the answers can be compared.
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(pentode.pack(layer.weight, "q4_0").dequantize())
    model.save_pretrained(folder)
    return model


def error(model, sources, answers):
    def logits(source, answer):
        ids, labels = (torch.tensor([x], device=model.device) for x in (source, answer))
        return model(ids, labels=labels).logits[0].float()

    return shortfall(torch.cat([logits(*pair) for pair in zip(sources, answers, strict=True)]), answers)


def rival_runner(model, work):
    ids = torch.tensor(work.sources, device="cuda")
    options = {"min_new_tokens": work.new_tokens, "max_new_tokens": work.new_tokens, "cache_implementation": "static"}
    return lambda: model.generate(ids, **options)[:, 1:].tolist()


def check(rival, work, runners):
    errors = {name: round(error(rival, work.sources[:4], run()[:4]), 3) for name, run in runners.items()}
    print(f"\nshortfalls: {errors}")
    assert max(errors.values()) < ROUNDED


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SHAPES, default="base")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--alone", action="store_true", help="do not time transformers, which compiles for minutes")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")

    with tempfile.TemporaryDirectory() as folder:
        rival = random_flan_t5(folder, arguments.size)
        models = {f"pentode {quant or 'bf16'}": pentode.load(folder, quant=quant) for quant in ("q4_0", "q8_0", None)}
    start = time.perf_counter()
    pentode_runner(models["pentode q4_0"], WORKLOADS["A"])()
    print(f"first q4_0 call, with any compiling: {time.perf_counter() - start:.1f} s")

    for batch in arguments.batches:
        work = workload([128] * batch, 64)
        runners = {} if arguments.alone else {RIVAL: rival_runner(rival, work)}
        runners |= {name: pentode_runner(model, work) for name, model in models.items()}
        check(rival, work, runners)  # the rival compiles, and records its graphs on the next call
        if batch % 4 == 0:
            inputs = workload([128] * (batch // 4), 64)
            runners[f"q4_0, {batch // 4} x 4 beams"] = pentode_runner(models["pentode q4_0"], inputs, num_beams=4)
        times = time_in_turns(runners, arguments.rounds)
        print_table(f"{arguments.size}, batch {batch}, 128 tokens in and 64 out", times, next(iter(runners)))


if __name__ == "__main__":
    main()

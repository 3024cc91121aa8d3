"""Pentode on a GPU beside CTranslate2 and compiled transformers, with random weights in Flan-T5's shapes.

CTranslate2's wheel loads libcublas.so.12. Beside a PyTorch built for CUDA 13, put that library on LD_LIBRARY_PATH, or
a link of that name to libcublas.so.13.
"""

import argparse
import tempfile
import time
from importlib import metadata

import torch
import transformers
from conversions import ctranslate2_translators
from workloads import WORKLOADS, pentode_runner, print_table, shortfall, time_in_turns, workload

import pentode

SHAPES = {
    "base": {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 12},
    "xl": {"d_model": 2048, "d_ff": 5120, "num_heads": 32, "num_layers": 24},
}
CASES = {  # inputs, tokens in, tokens out, beams
    **{str(batch): (batch, 128, 64, 1) for batch in (1, 8, 64, 256)},
    "beams": (1, 128, 64, 4),
    "long": (16, 1024, 128, 4),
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


def transformers_runner(model, work):
    ids = torch.tensor(work.sources, device=model.device)
    options = {"min_new_tokens": work.new_tokens, "max_new_tokens": work.new_tokens, "cache_implementation": "static"}
    return lambda: model.generate(ids, **options)[:, 1:].tolist()


def ctranslate2_runner(translator, work, beams=1, **options):
    sources = [list(map(str, source)) for source in work.sources]
    limits = {"min_decoding_length": work.new_tokens, "max_decoding_length": work.new_tokens, "max_input_length": 0}

    def run():
        results = translator.translate_batch(sources, beam_size=beams, **limits, **options)
        answers = [result.hypotheses[0] for result in results]
        assert [len(answer) for answer in answers] == [work.new_tokens] * len(sources)
        return answers

    return run


def wrong_sides(reference, work, runners):
    answers = {name: [list(map(int, answer)) for answer in run()[:4]] for name, run in runners.items()}
    errors = {name: round(error(reference, work.sources[:4], ids), 3) for name, ids in answers.items()}
    print(f"\nshortfalls: {errors}")
    return {name for name, value in errors.items() if not value < ROUNDED}


def report(title, rivals, ours, rounds):
    """Each rival is the baseline of a table of its own."""
    times = time_in_turns(rivals | ours, rounds)
    for baseline in rivals or [next(iter(ours))]:
        print_table(title, {name: times[name] for name in [baseline, *ours]}, baseline)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SHAPES, default="base")
    parser.add_argument("--cases", choices=CASES, nargs="+", default=[*CASES])
    parser.add_argument("--no-transformers", action="store_true", help="do not time it: it compiles for minutes")
    parser.add_argument("--ctranslate2", nargs="*", default=["bfloat16", "int8_bfloat16"], help="its compute types")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    packages = ["torch", "transformers", *(["ctranslate2"] if arguments.ctranslate2 else [])]
    print(torch.cuda.get_device_name(), *(f"{name} {metadata.version(name)}" for name in packages), sep=", ")

    translators, wrong = {}, set()
    with tempfile.TemporaryDirectory() as folder:
        reference = random_flan_t5(folder, arguments.size)
        models = {f"pentode {quant or 'bf16'}": pentode.load(folder, quant=quant) for quant in ("q4_0", "q8_0", None)}
        if arguments.ctranslate2:
            translators = ctranslate2_translators(folder, reference.device.type, arguments.ctranslate2)
    start = time.perf_counter()
    pentode_runner(models["pentode q4_0"], WORKLOADS["A"])()
    print(f"first q4_0 call, with any compiling: {time.perf_counter() - start:.1f} s")

    def sides(work, beams=1):
        rivals = {f"CTranslate2 {kind}": ctranslate2_runner(one, work, beams) for kind, one in translators.items()}
        return rivals, {name: pentode_runner(model, work, num_beams=beams) for name, model in models.items()}

    for batch, length, new_tokens, beams in map(CASES.get, arguments.cases):
        rivals, ours = sides(work := workload([length] * batch, new_tokens), beams)
        if not arguments.no_transformers and beams == 1 and batch in (1, 64):
            rivals["transformers bf16, compiled"] = transformers_runner(reference, work)
        if beams == 1:  # a beam need not take the likeliest tokens
            wrong |= wrong_sides(reference, work, rivals | ours)  # transformers compiles, and records on the next call
        title = f"{arguments.size}, batch {batch}, {length} tokens in and {new_tokens} out, beams {beams}"
        report(title, rivals, ours, arguments.rounds)
    if wrong:
        raise SystemExit(f"These gave wrong answers, so their times mean nothing: {', '.join(sorted(wrong))}")


if __name__ == "__main__":
    main()

"""Beam search with the families beside T5 on a GPU, beside a T5 of the same sizes and CTranslate2 on the same weights.

All weights are random. Pentode's timed answers and CTranslate2's greedy ones are checked against transformers in
float32, and a wrong one makes the exit status 1. gpu.py says what CTranslate2 needs.
"""

import argparse
import tempfile
from importlib import metadata

import torch
import transformers
from conversions import ctranslate2_translators
from family_sizes import CONFIGS, beam_shortfall, random_model
from gpu import ROUNDED, ctranslate2_runner
from workloads import pentode_runner, print_table, time_in_turns, workload

import pentode

BEAMS, BATCHES = 4, (1, 64)
LENGTHS = {"bart-large-cnn": (512, 64), "opus-mt": (32, 32), "nllb-600m": (32, 32)}  # tokens in and out


def t5_like(config, device):
    """Its feed-forward is ungated too, so its matrices have the same shapes."""
    sizes = {"d_model": config.d_model, "d_ff": config.decoder_ffn_dim, "vocab_size": config.vocab_size}
    sizes |= {"num_heads": config.decoder_attention_heads, "num_layers": config.decoder_layers}
    with torch.device(device):
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def loaded(folder, formats, device):
    quants = {name: None if name == "bfloat16" else name for name in formats}
    settings = {"device": device, "dtype": "bfloat16", "generation_config": {}}
    return {name: pentode.load(folder, quant=quant, **settings) for name, quant in quants.items()}


def compare(name, options, device="cuda"):
    """Prints the times, and yields each side whose answers are wrong."""
    reference, translators = random_model(name, device).bfloat16(), {}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as t5_folder:
        reference.save_pretrained(folder)
        t5_like(reference.config, device).bfloat16().save_pretrained(t5_folder)
        models, t5s = (loaded(source, options.formats, device) for source in (folder, t5_folder))
        if options.ctranslate2:
            translators = ctranslate2_translators(folder, device, options.ctranslate2)
    reference.float()
    length, new_tokens = LENGTHS[name]
    for batch in BATCHES:
        work = workload([length] * batch, new_tokens, end_token=reference.config.eos_token_id)
        rivals = {f"CTranslate2 {kind}": ctranslate2_runner(one, work, BEAMS) for kind, one in translators.items()}
        ours = {f"pentode {kind}": pentode_runner(model, work, num_beams=BEAMS) for kind, model in models.items()}
        baselines = {f"T5 {kind}": pentode_runner(model, work, num_beams=BEAMS) for kind, model in t5s.items()}
        # In bfloat16, CTranslate2's beams stray further from the likeliest tokens than the check allows.
        checked = ours | {f"CTranslate2 {kind}": ctranslate2_runner(one, work) for kind, one in translators.items()}
        errors = {
            side: round(beam_shortfall(reference, work.sources[:4], run()[:4]), 3) for side, run in checked.items()
        }
        # Apart, or the T5 would always follow CTranslate2, and start cold.
        times = time_in_turns(baselines | ours, options.rounds) | time_in_turns(rivals, options.rounds)
        title = f"{name}, batch {batch}, {length} tokens in and {new_tokens} out, {BEAMS} beams"
        print_table(title, times, next(iter(rivals | baselines)))
        ratios = {kind: round(times[f"pentode {kind}"].median / times[f"T5 {kind}"].median, 3) for kind in models}
        print(f"  time over T5's: {ratios}\n  shortfalls: {errors}", flush=True)
        yield from (f"{side} on {name}" for side, value in errors.items() if not value <= ROUNDED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", choices=CONFIGS, nargs="+", default=[*CONFIGS])
    parser.add_argument("--formats", nargs="+", default=["q8_0", "bfloat16"], help="Pentode's")
    parser.add_argument("--ctranslate2", nargs="*", default=["bfloat16"], help="its compute types")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    packages = ["torch", *(["ctranslate2"] if options.ctranslate2 else [])]
    print(torch.cuda.get_device_name(), *(f"{name} {metadata.version(name)}" for name in packages), sep=", ")
    if wrong := [side for name in options.models for side in compare(name, options)]:
        raise SystemExit(f"These gave wrong answers, so their times mean nothing: {', '.join(wrong)}")


if __name__ == "__main__":
    main()

"""Q4_0 after training through the rounding, against plain rounding. Both are measured as in quality.py.

The model is distilled from its float self, on the data of qat_data.py. The embedding and the head are frozen.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import gguf
import torch
from qat_data import training_pairs, validation_prompts
from quality import reference_answers, report
from torch.nn.functional import cross_entropy, linear
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, T5ForConditionalGeneration

import pentode
from pentode.formats import BLOCK
from pentode.runtime.quantize.prompts import PROMPTS

# These were chosen on the validation prompts.
BATCH, WARM_UP = 16, 5
MATRIX_RATE = 6e-4  # in steps of each block's own rounding: T5's matrices differ twentyfold in size
TABLE_RATE = 3e-4  # of the norms and the bias tables, as a share of their mean size
BETAS = 0.7, 0.99
ENCODER_WEIGHT, DECODER_WEIGHT = 1, 2  # of the last hidden states' errors, which say more for each token than the KL


@pentode.kernel(inplace=("weight", "mean", "square"))
def adam(weight, mean, square, gradient, size, rate, correction):
    """With a rate that is relative to `size`."""
    mean = BETAS[0] * mean + (1 - BETAS[0]) * gradient
    square = BETAS[1] * square + (1 - BETAS[1]) * gradient * gradient
    return weight - rate * size * mean / (pentode.math.sqrt(square / correction) + 1e-12), mean, square


def batches_of(pairs):
    """Of like lengths, and padded with -1."""
    pairs = sorted(pairs, key=lambda pair: (len(pair[0]) // 8, len(pair[1])))
    for first in range(0, len(pairs), BATCH):
        sides = zip(*pairs[first : first + BATCH], strict=True)
        yield [pad_sequence([*map(torch.tensor, side)], batch_first=True, padding_value=-1) for side in sides]


def last_states(model, sources, answers):
    """The encoder's and the decoder's, for the real tokens."""
    sources, answers = sources.to(model.device), answers.to(model.device)
    mask, inputs = sources >= 0, model.prepare_decoder_input_ids_from_labels(answers.clamp(min=0))
    encoded = model.encoder(sources.clamp(min=0), attention_mask=mask)[0]
    decoded = model.decoder(inputs, encoder_hidden_states=encoded, encoder_attention_mask=mask, use_cache=False)[0]
    return encoded[mask], decoded[answers >= 0]


@torch.no_grad()
def lessons_of(teacher, pairs):
    with torch.autocast(teacher.device.type, torch.bfloat16):
        return [(*batch, *(x.half().cpu() for x in last_states(teacher, *batch))) for batch in batches_of(pairs)]


def loss_of(model, lesson, exact_head, rounded_head):
    def error(ours, exact):
        return (ours - exact).square().mean(-1).sum() / exact.square().mean()

    exact_encoded, exact_decoded = (x.to(model.device, torch.float32) for x in lesson[2:])
    with torch.autocast(model.device.type, torch.bfloat16):
        encoded, decoded = last_states(model, *lesson[:2])
        exact = linear(exact_decoded, exact_head).softmax(-1, dtype=torch.float32)
        loss = cross_entropy(linear(decoded, rounded_head), exact, reduction="sum")
    return loss + ENCODER_WEIGHT * error(encoded, exact_encoded) + DECODER_WEIGHT * error(decoded, exact_decoded)


def train(model, lessons, steps):
    """Yields after each step. Dropout stays off, as it was for the teacher."""
    model.shared.requires_grad_(False)
    model.lm_head.requires_grad_(False)
    scale = model.config.d_model**-0.5 if model.config.scale_decoder_outputs else 1
    heads = [(head * scale).bfloat16() for head in (model.lm_head.weight, model.lm_head.rounded_weight())]
    states = []
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            blocks = weight.detach().view(-1, BLOCK)
            is_table = "layer_norm" in name or "attention_bias" in name
            size = TABLE_RATE * blocks.abs().mean() if is_table else MATRIX_RATE * blocks.abs().amax(-1, True) / 8
            states.append((weight, blocks, torch.zeros_like(blocks), torch.zeros_like(blocks), size))
    draw = random.Random(0)
    order = [lesson for _ in range(steps // len(lessons) + 1) for lesson in draw.sample(lessons, len(lessons))]
    for step, lesson in enumerate(order[:steps], 1):
        loss_of(model, lesson, *heads).backward()
        rate = min(step / WARM_UP, 1) * (1 - (step - 1) / steps)  # down to 0, or codes go on flipping to the end
        for weight, blocks, mean, square, size in states:
            adam(blocks, mean, square, weight.grad.view_as(blocks), size, rate, 1 - BETAS[1] ** step)
        model.zero_grad()
        yield step


def head_bytes(path):
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: t.data.tobytes() for t in tensors if t.tensor_type == gguf.GGMLQuantizationType.Q8_0}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--examples", type=int, default=9600)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--lessons", type=Path, help="a file that keeps the data and the teacher's states between runs")
    parser.add_argument("--output", type=Path, help="keep the trained GGUF")
    parser.add_argument("--tuning", action="store_true", help="measure on the validation prompts alone")
    arguments = parser.parse_args()
    source, device, kept = arguments.model, arguments.device, arguments.lessons

    tokenizer = AutoTokenizer.from_pretrained(source)
    model = T5ForConditionalGeneration.from_pretrained(source, dtype=torch.float32).to(device)
    if kept and kept.exists():
        lessons = torch.load(kept)
    else:
        writer = pentode.load(source, quant="q8_0", device=device)
        lessons = lessons_of(model, training_pairs(writer, tokenizer, arguments.examples))
        if kept:
            torch.save(lessons, kept)
    measured = {"validation": validation_prompts()} | ({} if arguments.tuning else {"held-out": PROMPTS})
    trained_on = {tuple(ids[ids >= 0].tolist()) for sources, *_ in lessons for ids in sources}
    assert not any(tuple(tokenizer.encode(prompt)) in trained_on for prompts in measured.values() for prompt in prompts)

    with tempfile.TemporaryDirectory() as folder:
        plain, trained = Path(folder, "plain.gguf"), arguments.output or Path(folder, "trained.gguf")
        pentode.load(source, quant="q4_0", device=device).save(plain)
        start = time.perf_counter()
        for step in train(pentode.qat.prepare(model, "q4_0"), lessons, arguments.steps):
            if step % 100 == 0 or step == arguments.steps:
                print(f"Step {step} after {time.perf_counter() - start:.0f} s", flush=True)
        pentode.qat.export(model, trained, tokenizer=tokenizer)
        assert head_bytes(plain) == head_bytes(trained) != {}

        files = {"q4_0": pentode.load(plain, device=device), "q4_0, trained": pentode.load(trained, device=device)}
        for title, prompts in measured.items():
            pairs, exact = reference_answers(source, prompts)
            print(f"{source}: {len(pairs)} {title} prompts, {len(exact)} tokens")
            before, after = (report(name, loaded, pairs, exact) for name, loaded in files.items())
            print(f"  Training leaves {after / before:.1%} of the KL")


if __name__ == "__main__":
    main()

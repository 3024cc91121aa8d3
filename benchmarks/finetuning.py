"""A whole training step of flan-t5-base's shapes, with dropout: accelerated, beside transformers with SDPA."""

import argparse
import copy
import gc
import itertools
import os
import random
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import torch
import transformers
from workloads import time_in_turns

import pentode

SHAPES = {"cuda": ["16x512x128", "2x4096x256"], "cpu": ["8x64x16", "2x512x128", "1x2048x128"]}
PRECISIONS = {
    "bfloat16": (torch.bfloat16, False),
    "autocast": (torch.float32, True),  # float32 parameters, and matmuls in bfloat16
    "float32": (torch.float32, False),
}


def base_model(device):
    config = transformers.T5Config(
        d_model=768,
        d_ff=2048,
        num_layers=12,
        num_heads=12,
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
        dropout_rate=0.1,
        decoder_start_token_id=0,
        attn_implementation="sdpa",
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.T5ForConditionalGeneration(config)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) * config.d_model**-0.5)
    return model.train()


def batches(shape, device, is_varied):
    """All but the first sequence end in an eighth of padding. If varied, each batch is up to an eighth shorter."""
    size, *longest = map(int, shape.split("x"))
    draw, tokens = random.Random(0), torch.Generator().manual_seed(0)
    ids, labels = (torch.randint(2, 32000, (size, length), generator=tokens).to(device) for length in longest)
    mask = torch.ones_like(ids)
    mask[1:, -longest[0] // 8 :], labels[1:, -longest[1] // 8 :] = 0, -100
    while True:
        source, target = (length - is_varied * draw.randint(0, length // 8) for length in longest)
        batch = {"input_ids": ids[:, :source], "attention_mask": mask[:, :source], "labels": labels[:, :target]}
        yield {name: x.contiguous() for name, x in batch.items()}


class Trainee:
    def __init__(self, model, options):
        self.model, self.device, self.autocasts = model, options.device, PRECISIONS[options.precision][1]
        self.optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-5, fused=True)

    def loss(self, batch):
        with torch.autocast(self.device, torch.bfloat16, enabled=self.autocasts):
            return self.model(**batch, use_cache=False).loss

    def steps(self, stream, count):
        for batch in itertools.islice(stream, count):
            self.loss(batch).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        if self.device == "cuda":
            torch.cuda.synchronize()

    def peak_bytes(self, stream):
        """Of a step, with its own weights, gradients and state, and with no other trainee's."""
        state = [x for own in self.optimizer.state.values() for x in own.values()]
        stored = (x.to_bytes() if isinstance(x, pentode.PackedTensor) else x for x in self.model.parameters())
        own = sum(x.nbytes for x in (*stored, *state))
        torch.cuda.reset_peak_memory_stats()
        others = torch.cuda.memory_allocated() - own
        self.steps(stream, 1)
        return torch.cuda.max_memory_allocated() - others


def variants(options):
    stock = base_model(options.device).to(PRECISIONS[options.precision][0])
    if options.lora:
        import peft

        stock = peft.get_peft_model(stock, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=16))
    if options.checkpointing:
        stock.gradient_checkpointing_enable()
    makers = {
        "transformers": lambda model: model,
        "transformers, compiled": torch.compile,
        "Pentode": pentode.accelerate,
        "Pentode, compiled": lambda model: torch.compile(pentode.accelerate(model)),
        "Pentode, q4_0": lambda model: pentode.accelerate(model, quant="q4_0"),
    }
    names = ["Pentode"] if options.alone else ["transformers", "Pentode"]
    names += [f"{name}, compiled" for name in names] * options.compiled + ["Pentode, q4_0"] * options.lora
    return {name: Trainee(makers[name](copy.deepcopy(stock)), options) for name in names}


def check(trainees, batch):
    """With no dropout, the accelerated model has the stock model's loss."""
    with torch.no_grad():
        losses = []
        for name in ("transformers", "Pentode"):
            trainees[name].model.eval()
            losses.append(float(trainees[name].loss(batch)))
            trainees[name].model.train()
    assert abs(losses[1] / losses[0] - 1) < 0.01, losses


@contextmanager
def on_a_shared_core():
    """A slower host: all this process's threads take turns on one core with a process that never waits."""
    cores = os.sched_getaffinity(0)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            for thread in other.pid, *map(int, os.listdir("/proc/self/task")):
                os.sched_setaffinity(thread, {max(cores)})
            yield
        finally:
            other.kill()
            for thread in map(int, os.listdir("/proc/self/task")):
                os.sched_setaffinity(thread, cores)


def measure(shape, options):
    trainees, count = variants(options), 4 if options.device == "cuda" else 1
    if not options.alone:
        check(trainees, next(batches(shape, options.device, False)))
    streams = {name: batches(shape, options.device, options.varied) for name in trainees}
    runners = {name: lambda name=name: trainees[name].steps(streams[name], count) for name in trainees}
    for is_slowed in [False, True][: 1 + options.slow_host]:
        with on_a_shared_core() if is_slowed else nullcontext():
            times = time_in_turns(runners, options.rounds)
        baseline = next(iter(times.values()))[0]
        print(f"\n{shape} in {options.precision}{', on half a core' * is_slowed}")
        for name, spread in times.items():
            median, least, most = (1e3 * time / count for time in spread)
            line = f"  {name:<24}{median:9.1f} ms ({least:.1f} to {most:.1f}) {baseline / spread[0]:6.2f}x"
            peak = f" {trainees[name].peak_bytes(streams[name]) / 2**30:7.2f} GiB" if options.device == "cuda" else ""
            print(line + peak, flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help="each is BATCHxSOURCExTARGET")
    parser.add_argument("--device", choices=SHAPES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=PRECISIONS)
    parser.add_argument("--compiled", action="store_true", help="also time each side under torch.compile")
    parser.add_argument("--lora", action="store_true", help="train adapters on q and v, and also over packed weights")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--varied", action="store_true", help="give each batch other lengths")
    parser.add_argument("--alone", action="store_true", help="for inputs that transformers has no memory for")
    parser.add_argument("--slow-host", action="store_true", help="also time each with half of one core, on Linux")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(arguments)
    options.precision = options.precision or ("bfloat16" if options.device == "cuda" else "float32")
    for shape in options.shapes or SHAPES[options.device]:
        measure(shape, options)
        torch.compiler.reset()  # so that the next shape is compiled for itself too
        gc.collect()


if __name__ == "__main__":
    main()

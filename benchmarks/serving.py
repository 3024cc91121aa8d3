"""`pentode serve` with flan-t5-base in q8_0, under load and with one client, beside `generate` on the same inputs.

On a CPU, 32 clients send model-written prompts that end naturally. Given a folder for its model, CTranslate2 in int8
runs behind the same web stack. On a GPU the weights are random, and 256 clients send 128 tokens and get 64. With
--soak, a tiny model answers so many requests, a tenth of which are abandoned, and its memory is printed as it goes.
"""

import argparse
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from batching import MOST_TOKENS, quickest, texts
from conversions import ctranslate2_models
from gpu import random_flan_t5
from http_load import send
from workloads import MODEL, time_in_turns

import pentode

STREAMING = {"stream": True, "stream_options": {"include_usage": True}}


@contextmanager
def server(*command):
    """Its port and its process."""
    with subprocess.Popen([sys.executable, *map(str, command)], stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (found := re.search(r"at http://127\.0\.0\.1:(\d+)", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield int(found[1]), process
        finally:
            process.terminate()
            print(process.stderr.read(), end="", file=sys.stderr)


def pentode_server(source, *flags):
    return server("-m", "pentode", "serve", source, "--port", 0, *flags)


def load(model, prompts, options, ports, clients, rounds):
    """`ports` has each server's, with the fields that its requests add."""
    replies, wanted = {}, model.generate(prompts, **options)
    fields = {"max_tokens": options["max_new_tokens"], "min_new_tokens": options.get("min_new_tokens")}

    def served(name, port, own):
        replies[name] = send(port, [{"prompt": prompt, **fields, **own} for prompt in prompts], clients)

    ways = {"one call of generate": partial(model.generate, prompts, **options)}
    ways |= {name: partial(served, name, *where) for name, where in ports.items()}
    seconds = {name: median for name, (median, _, _) in time_in_turns(ways, rounds, warms=False).items()}
    print(f"\n{len(prompts)} requests from {clients} clients, {sum(len(x.ids) for x in wanted)} tokens out")
    for name, own in seconds.items():
        print(f"  {name:<24}{len(prompts) / own:8.1f} requests/s {seconds['one call of generate'] / own:5.0%}", end="")
        if got := replies.get(name):
            cuts = statistics.quantiles([1e3 * reply.seconds for reply in got], n=100)
            same = sum(reply.text == answer.text for reply, answer in zip(got, wanted, strict=True))
            print(f"  median {cuts[49]:.0f} ms, 99% {cuts[98]:.0f} ms;", end=" ")
            print(f"{sum(reply.tokens for reply in got)} tokens, {same} answers the same", end="")
        print(flush=True)


def one_client(model, prompts, options, port):
    fields = {"max_tokens": options["max_new_tokens"], "min_new_tokens": options.get("min_new_tokens")}
    pairs = []
    for prompt in prompts:  # each side twice in a row, so that the timed call finds its threads awake
        _, reply = send(port, [{"prompt": prompt, **fields}] * 2, 1)
        model.generate(prompt, **options)
        start = time.perf_counter()
        model.generate(prompt, **options)
        pairs.append((1e3 * (time.perf_counter() - start), 1e3 * reply.seconds))
    direct, extra = statistics.median(x for x, _ in pairs), statistics.median(y - x for x, y in pairs)
    print(f"\nOne client: generate takes {direct:.1f} ms, and the server {extra:.1f} ms more", flush=True)


def on_cpu(arguments, stack):
    model, prompts = pentode.load(MODEL, device="cpu", quant="q8_0"), texts(arguments.requests or 256)
    port, _ = stack.enter_context(pentode_server(MODEL, "--device", "cpu", "--quant", "q8_0"))
    ports, options = {"pentode serve": (port, {})}, {"max_new_tokens": MOST_TOKENS}
    if arguments.folder:
        whole, _ = ctranslate2_models(arguments.folder, "int8")
        start = partial(server, Path(__file__).with_name("ctranslate2_server.py"), whole, torch.get_num_threads())
        rivals = {batch: stack.enter_context(start(batch))[0] for batch in (8, 16, 32)}
        bodies = [{"prompt": prompt, "max_tokens": MOST_TOKENS} for prompt in prompts[:32]]
        ports["CTranslate2 int8"] = rivals[quickest(lambda batch: send(rivals[batch], bodies, 32), [*rivals])], {}
    load(model, prompts, options, ports, 32, arguments.rounds)
    one_client(model, prompts[:31], options, port)


def on_gpu(arguments, stack):
    random_flan_t5(folder := stack.enter_context(tempfile.TemporaryDirectory()))
    port, _ = stack.enter_context(pentode_server(folder, "--quant", "q8_0", "--tokenizer", arguments.tokenizer))
    model = pentode.load(folder, quant="q8_0", tokenizer=arguments.tokenizer)
    ids = model.tokenize(" ".join(texts(200)))
    windows = (model.detokenize(ids[first : first + 127]) for first in range(len(ids) - 128))
    prompts = [text for text in windows if len(model.tokenize(text)) == 128][: arguments.requests or 4096]
    options = {"min_new_tokens": 64, "max_new_tokens": 64}
    send(port, [{"prompt": prompt, **options} for prompt in prompts[:2048]], 256)
    load(model, prompts, options, {"pentode serve": (port, {}), "streaming": (port, STREAMING)}, 256, arguments.rounds)
    one_client(model, prompts[:31], options, port)


def soak(count, stack):
    from support.serving import save_tiny

    folder, draw = save_tiny(stack.enter_context(tempfile.TemporaryDirectory())), random.Random(0)
    port, process = stack.enter_context(pentode_server(folder))

    def body(number):
        return {
            "prompt": "".join(draw.choices("abcdefg .", k=draw.randint(1, 60))),
            "max_tokens": draw.randint(1, 20),
            "temperature": draw.choice([0, 1]),
            "num_beams": draw.choice([1, 1, 1, 3]),
            "seed": number,
            "leaves_after": draw.uniform(0, 0.02) if number % 10 == 0 else None,
        } | draw.choice([{}, STREAMING])

    for done in range(0, count, count // 10):
        send(port, [*map(body, range(done, done + count // 10))], 64)
        pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
        print(f"  {done + count // 10:7} requests: {pages / 256:.1f} MiB resident", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="for the rival's model")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tokenizer", default=MODEL, help="for the random weights")
    parser.add_argument("--requests", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--soak", type=int, metavar="REQUESTS")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        if arguments.soak:
            soak(arguments.soak, stack)
        else:
            (on_cpu if arguments.device == "cpu" else on_gpu)(arguments, stack)


if __name__ == "__main__":
    main()

"""Requests that arrive one at a time, or from many threads, beside the same inputs in calls of `generate`.

The model is flan-t5-base in q8_0, or on a GPU random weights in its shapes. With --soak, a tiny model answers so many
requests, some of them cancelled, and the resident memory is printed as it goes.
"""

import argparse
import random
import tempfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workloads import MODEL, time_in_turns, workload

import pentode

THREADS, NEW_TOKENS = 16, 40
TINY = Path(__file__).parents[1] / "tests" / "data" / "golden-t5" / "own-special-ids"


def throughput(model, count, longest, rounds):
    draw, options = random.Random(0), {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    sources, pool = workload([draw.randint(8, longest) for _ in range(count)], 0).sources, ThreadPoolExecutor(THREADS)

    def generate(rows):
        return model.generate(rows, **options)

    ways = {
        "one call": lambda: generate(sources),
        "submit": lambda: [request.result()[0] for request in [model.submit(ids, **options) for ids in sources]],
        f"calls of {THREADS}": lambda: [x for at in range(0, count, THREADS) for x in generate(sources[at:][:THREADS])],
        f"{THREADS} threads": lambda: [x for (x,) in pool.map(lambda ids: generate([ids]), sources)],
    }
    wanted = ways["one call"]()
    for name, way in ways.items():
        got = way()
        same = sum(x.ids == y.ids for x, y in zip(got, wanted, strict=True))
        assert all(len(x.ids) == NEW_TOKENS for x in got)
        print(f"{name}: {same} of {count} answers are those of one call")
    seconds = {name: median for name, (median, _, _) in time_in_turns(ways, rounds).items()}
    for name, baseline in zip(ways, ["one call"] * 2 + [f"calls of {THREADS}"] * 2, strict=True):
        rate, share = count / seconds[name], seconds[baseline] / seconds[name]
        print(f"  {name:<14}{rate:9.1f} requests/s {NEW_TOKENS * rate:9.0f} tokens/s   {share:.0%} of {baseline}")


def soak(count, device):
    model, draw, pending = pentode.load(TINY, device=device), random.Random(0), deque()
    for number in range(1, count + 1):
        ids = [draw.randrange(3, 96) for _ in range(draw.randint(1, 60))]
        options = {"num_beams": draw.choice([1, 1, 1, 3]), "do_sample": draw.random() < 0.5}
        pending.append(model.submit(ids, max_new_tokens=draw.randint(1, 20), **options))
        if len(pending) > 200:
            oldest = pending.popleft()
            if draw.random() > 0.1 or not oldest.cancel():
                assert oldest.result()[0].ids
        if number % (count // 10) == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"  {number:7} requests: {pages / 256:.1f} MiB resident", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", help="a folder, in place of the usual model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--soak", type=int, metavar="REQUESTS")
    arguments = parser.parse_args()
    if arguments.soak:
        return soak(arguments.soak, arguments.device)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.device == "cuda" and not arguments.model:
            from gpu import random_flan_t5

            random_flan_t5(folder)
        source = arguments.model or (folder if arguments.device == "cuda" else MODEL)
        model = pentode.load(source, device=arguments.device, quant="q8_0")
    return throughput(model, *((256, 300) if arguments.device == "cuda" else (64, 60)), arguments.rounds)


if __name__ == "__main__":
    main()

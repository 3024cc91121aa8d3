"""The operators that are formulas over rows, forward and backward, beside a copy, eager PyTorch and torch.compile.

python benchmarks/rows.py [--device cuda] [--dtypes float32,bfloat16] [--only PATTERN] [--no-compile]
"""

import itertools
import re
from functools import partial

import torch
from formulas import parsed_options
from torch.nn import functional
from workloads import repeated, time_in_turns

from pentode import ops

LENGTHS = 768, 4096, 32_128, 256_000
# Each with the tensors of x's size that its forward and backward passes must move.
CASES = {
    "softmax": (lambda library, x, gain, labels: library.softmax(x, -1), 2, 3),
    "log_softmax": (lambda library, x, gain, labels: library.log_softmax(x, -1), 2, 3),
    "layer_norm": (lambda library, x, gain, labels: library.layer_norm(x, gain.shape, gain), 2, 3),
    "cross_entropy": (lambda library, x, gain, labels: library.cross_entropy(x, labels), 1, 2),
}


def passes(function, x, gain, labels, seed):
    result = function(x, gain, labels)
    seed = seed if result.dim() else torch.ones_like(result)
    backward = partial(torch.autograd.grad, result, (x, gain), seed, retain_graph=True, allow_unused=True)
    return partial(function, x.detach(), gain.detach(), labels), backward


def comparisons(name, dtype, length, source, compiles):
    """Its forward and backward passes, once they are checked against float32's."""
    (case, *traffic), rows, device = CASES[name], source.shape[1] // length, source.device
    x, seed = (part[: rows * length].view(rows, length) for part in source)
    gain, labels = torch.rand(length, device=device, dtype=dtype) + 0.5, torch.randint(length, (rows,), device=device)
    functions = {"pentode": partial(case, ops), "eager": partial(case, functional)}
    functions |= {"compiled": torch.compile(functions["eager"], dynamic=False)} if compiles else {}
    sides = {key: passes(f, x.requires_grad_(), gain.requires_grad_(), labels, seed) for key, f in functions.items()}
    exact = passes(functions["eager"], x.float(), gain.float(), labels, seed.float())
    for got, wanted in zip(*((forward(), *backward()) for forward, backward in (sides["pentode"], exact)), strict=True):
        assert wanted is None or (got - wanted).norm() <= max(torch.finfo(dtype).eps, 1e-4) * wanted.norm(), name
    return [(count * x.nbytes, {key: own[i] for key, own in sides.items()}) for i, count in enumerate(traffic)]


def main():
    options = parsed_options(__doc__)
    torch._dynamo.config.recompile_limit, torch._functorch.config.donated_buffer = 64, False
    device, names = options.device, [name for name in CASES if re.search(options.only, name)]
    elements, calls = (2**28, 5) if device == "cuda" else (2**24, 1)
    for title, name in itertools.product(options.dtypes.split(","), names):
        source = torch.randn(2, elements, dtype=(dtype := getattr(torch, title)), device=device)
        copy = partial(torch.empty_like(source[0]).copy_, source[0])
        ready = {length: comparisons(name, dtype, length, source, not options.no_compile) for length in LENGTHS}
        print(f"{name}, {title}: forward and backward ms, share of copy bandwidth, speed over eager and compiled")
        for length, pair in ready.items():
            line = f"  {length:7}"
            for nbytes, functions in pair:
                runners = {key: repeated(f, [], calls, device) for key, f in (functions | {"copy": copy}).items()}
                ours, *rivals, copying = (median / calls for median, _, _ in time_in_turns(runners, rounds=7).values())
                line += f"{ours * 1e3:10.2f}{nbytes / ours / (source.nbytes / copying):6.0%}"
                line += "".join(f"{rival / ours:6.2f}x" for rival in rivals)
            print(line, flush=True)


if __name__ == "__main__":
    main()

"""Formulas over rows, forward and backward, beside a copy, eager PyTorch, torch.compile and Liger-Kernel.

python benchmarks/rows.py [--device cuda] [--dtypes float32,bfloat16] [--only PATTERN] [--no-compile]

Liger-Kernel is timed on a GPU, and must be installed there. Its cross-entropy makes the gradient in its forward pass,
so it is compared on both passes together, in the place of the backward one.
"""

import itertools
import re
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from formulas import parsed_options
from torch.nn import functional
from workloads import repeated, time_in_turns

from pentode import ops

LENGTHS = 768, 4096, 32_128, 256_000
EXAMPLES = runpy.run_path(Path(__file__).parents[1] / "examples/kernels.py")


class Case(NamedTuple):
    ours: Callable
    eager: Callable
    takes: str  # x and y are rows, gain and bias are one row, and the rest want no gradient
    traffic: tuple[int, int]  # tensors of x's size that the forward and the backward pass must move


def both(function):
    return partial(function, ops), partial(function, functional)


def add_and_norm(x, y, gain):
    total = x + y
    return total, functional.rms_norm(total, gain.shape, gain, 1e-6)


def distillation_loss(student, teacher):
    p, q = (functional.log_softmax(x / 2, -1) for x in (teacher, student))
    return functional.kl_div(q, p, reduction="batchmean", log_target=True) * 4


CASES = {
    "softmax": Case(*both(lambda f, x: f.softmax(x, -1)), "x", (2, 3)),
    "log_softmax": Case(*both(lambda f, x: f.log_softmax(x, -1)), "x", (2, 3)),
    "layer_norm": Case(*both(lambda f, x, gain, bias: f.layer_norm(x, gain.shape, gain, bias)), "x gain bias", (2, 3)),
    "rms_norm": Case(
        lambda x, gain: ops.rms_norm(x, gain, 1e-6),
        lambda x, gain: functional.rms_norm(x, gain.shape, gain, 1e-6),
        "x gain",
        (2, 3),
    ),
    "cross_entropy": Case(ops.cross_entropy, functional.cross_entropy, "x labels", (1, 2)),
    "add_and_norm": Case(EXAMPLES["add_and_norm"], add_and_norm, "x y gain", (4, 4)),
    "distillation_loss": Case(EXAMPLES["distillation_loss"], distillation_loss, "x teacher", (2, 3)),
}


def liger(name, length):
    from liger_kernel.transformers import functional as kernels

    if name == "cross_entropy":
        return kernels.liger_cross_entropy
    functions = {
        "softmax": kernels.liger_softmax,
        "layer_norm": partial(kernels.liger_layer_norm, eps=1e-5),
        "rms_norm": partial(kernels.liger_rms_norm, eps=1e-6, in_place=False),
    }
    return functions.get(name) if length <= 2**16 or name == "softmax" else None  # its norms refuse longer rows


def tensors_for(case, length, source):
    """The arguments, and the gradient of any result that is not a loss."""
    rows = source.shape[1] // length
    x, y, seed = (part[: rows * length].view(rows, length) for part in source)
    learnt = {"x": x, "y": y, "gain": y[0] + 1, "bias": y[1]}
    given = {name: one.detach().requires_grad_() for name, one in learnt.items()}
    given |= {"teacher": y, "labels": torch.randint(length, (rows,), device=x.device)}
    return [given[name] for name in case.takes.split()], seed


def passes(function, arguments, seed):
    results = results if isinstance(results := function(*arguments), tuple) else (results,)
    seeds = [seed.to(y.dtype) if y.dim() else torch.ones_like(y) for y in results]
    backward = partial(torch.autograd.grad, results, [x for x in arguments if x.requires_grad], seeds, True)
    return partial(function, *(x.detach() for x in arguments)), backward


def outcome(function, arguments, seed):
    forward, backward = passes(function, arguments, seed)
    return *(results if isinstance(results := forward(), tuple) else [results]), *backward()


def prepared(name, length, source, compiles):
    """Each side's function, which has run once. Ours is checked against float32's."""
    case = CASES[name]
    arguments, seed = tensors_for(case, length, source)
    functions = {"pentode": case.ours, "eager": case.eager}
    functions |= {"compiled": torch.compile(case.eager, dynamic=False)} if compiles else {}
    if source.is_cuda and (rival := liger(name, length)):
        functions["Liger"] = rival
    for function in functions.values():
        outcome(function, [x.detach().clone().requires_grad_(x.requires_grad) for x in arguments], seed)
    check(case, arguments, seed)
    return functions


def check(case, arguments, seed):
    wide = [x.float() if x.is_floating_point() else x for x in arguments]
    for got, wanted in zip(outcome(case.ours, arguments, seed), outcome(case.eager, wide, seed), strict=True):
        assert (got - wanted).norm() <= max(torch.finfo(seed.dtype).eps, 1e-4) * wanted.norm()


def report(name, length, source, functions):
    case, device, calls = CASES[name], source.device.type, 20 if source.is_cuda else 1
    arguments, seed = tensors_for(case, length, source)
    fused = functions.pop("Liger", None) if name == "cross_entropy" else None
    sides = {key: passes(function, arguments, seed) for key, function in functions.items()}
    if fused:
        x, labels = arguments[0].detach().clone(), arguments[1]  # which it overwrites
        sides["Liger"] = (
            partial(fused, x, labels),
            lambda: passes(fused, [x.detach().requires_grad_(), labels], seed)[1](),
        )
    copy, line, forward = partial(torch.empty_like(source[0]).copy_, source[0]), f"  {length:7}", 0
    for direction, count in enumerate(case.traffic):
        timed = {key: own[direction] for key, own in sides.items()} | {"copy": copy}
        runners = {key: repeated(f, [], calls, device) for key, f in timed.items()}
        times = {key: median / calls for key, (median, _, _) in time_in_turns(runners, 3 if calls > 1 else 7).items()}
        ours, copying = times.pop("pentode"), times.pop("copy")
        if fused:
            times["Liger"], forward = times["Liger"] * ours / (ours + forward), ours
        line += f"{ours * 1e3:10.3f}{count * seed.nbytes / ours / (2 * source[0].nbytes / copying):6.0%}"
        line += "".join(f" {key} {rival / ours:.2f}x" for key, rival in times.items())
    print(line, flush=True)


def main():
    options = parsed_options(__doc__)
    torch._dynamo.config.recompile_limit, torch._functorch.config.donated_buffer = 64, False
    device, names = options.device, [name for name in CASES if re.search(options.only, name)]
    for title, name in itertools.product(options.dtypes.split(","), names):
        dtype = getattr(torch, title)
        source = torch.randn(3, 2**29 // dtype.itemsize if device == "cuda" else 2**24, dtype=dtype, device=device)
        ready = {length: prepared(name, length, source, not options.no_compile) for length in LENGTHS}
        print(f"{name}, {title}: forward and backward ms, share of copy bandwidth, and speed over each rival")
        for length, functions in ready.items():
            report(name, length, source, functions)


if __name__ == "__main__":
    main()

"""Compile formula kernels of every shape of loop, for a card that need not be present, and report on their PTX.

Run as a script: Triton cannot compile in a process that has used its interpreter.
"""

import json
import re
import sys

import torch
from triton.backends.compiler import GPUTarget

import pentode
from pentode import math as pm
from pentode.backends.triton.compiler import specialize_loop
from pentode.backends.triton.loops import kernels_of


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pentode.kernel
def every_function(x, n, flag):
    unary = [name for name in pm.__all__ if getattr(pm, name).__code__.co_varnames[:2] == ("x",)]
    total = sum(getattr(pm, name)(x) for name in unary) + pm.atan2(x, n) + x**x
    return pm.where(flag, total, pm.cast(x, torch.float16)), pm.cast(x, torch.int8) << n, ~flag


@pentode.kernel(inplace="x")
def update(x, y, rate):
    return x * rate + y / pm.sqrt(y) + pm.floor(y)


@pentode.kernel
def sums(x, w):
    return x * w, pm.sum(x, per=0), pm.mean(x, per=-1), pm.sum(x > w), pm.mean(x > w, per=0)


@pentode.kernel
def rows(x, w):
    return x * w - pm.logsumexp(x, axis=-1), pm.sum(pm.min(pm.where(pm.index(x, -1) > 2, x, w), axis=-1))


def formula_kernels(largest_cluster=1):
    half = meta(999, 77, dtype=torch.bfloat16)
    cases = {
        "functions": every_function.lower(half, meta(dtype=torch.uint8), meta(77, dtype=torch.bool)),
        "flat": update.lower(meta(999), meta(999), 0.5),
        "list": update.lower([meta(9), meta(99)], [meta(9), meta(99)], meta()),
        "transposed": update.lower(half, meta(77, 999).T, 2),
        "sums": sums.lower(meta(5, 999, 777), meta(777)),
        "rows": rows.lower(half, meta(77)),
        "long rows": rows.lower(meta(9, 40_000), meta(40_000)),
    }
    cases |= {f"{name} backward": cases[name].backward() for name in ("rows", "long rows")}
    return {name: kernels_of(lowered._layout.jobs, largest_cluster) for name, lowered in cases.items()}


def main(architecture, *names):
    report, target, kernels = (
        {},
        GPUTarget("cuda", int(architecture), 32),
        formula_kernels(8 if architecture == "90" else 1),
    )
    for name in names:
        ptx = "".join(specialize_loop(kernel).compile(target).asm["ptx"] for kernel in kernels[name])
        report[name] = sorted(set(re.findall(r"\b(?:ld|st)\.global\S*|\b(?:div|sqrt|fma|cvt\.rmi)\.\S*f32", ptx)))
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])

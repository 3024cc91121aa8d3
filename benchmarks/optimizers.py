"""One optimizer step over flan-t5-base's tensors, host time included, beside torch.optim and a copy.

    python benchmarks/optimizers.py [--device cuda] [--only PATTERN] [--no-compile]

On a GPU, steps are timed one at a time, each from an idle device to its end; and ten in a row, where the host prepares
one while the device runs another, as it does behind a backward pass.
"""

import argparse
import re
from functools import partial

import torch
import transformers
from torch import optim as theirs
from workloads import repeated, time_in_turns

from pentode import optim as ours

_ATTENTION, _FEED_FORWARD = [(768, 768)] * 4 + [(768,)], [(2048, 768), (2048, 768), (768, 2048), (768,)]
SHAPES = [(32128, 768), (32, 12), (768,)] * 2 + (3 * _ATTENTION + 2 * _FEED_FORWARD) * 12

# Ours, the float32 values that it moves for each weight, and the rival if there is one.
OPTIMIZERS = {
    "AdamW": (ours.AdamW, 7, partial(theirs.AdamW, fused=True)),
    "SGD with momentum": (partial(ours.SGD, momentum=0.9), 5, partial(theirs.SGD, momentum=0.9, fused=True)),
    "Adagrad": (ours.Adagrad, 5, partial(theirs.Adagrad, foreach=True, initial_accumulator_value=0.1)),
    "Adadelta": (ours.Adadelta, 7, partial(theirs.Adadelta, foreach=True)),
    "Adamax": (ours.Adamax, 7, partial(theirs.Adamax, foreach=True)),
    "RMSProp centered": (
        partial(ours.RMSProp, centered=True, eps=1e-12),
        7,
        partial(theirs.RMSprop, lr=1e-3, alpha=0.9, centered=True, foreach=True),
    ),
    "GradientDescent": (ours.GradientDescent, 3, partial(theirs.SGD, foreach=True)),
    "ProximalGradientDescent": (partial(ours.ProximalGradientDescent, l1=0.01, l2=0.01), 3, None),
    "ProximalAdagrad": (partial(ours.ProximalAdagrad, l1=0.01, l2=0.01), 5, None),
    "AdagradDA": (partial(ours.AdagradDA, l1=0.01, l2=0.01), 9, None),
    "Ftrl": (partial(ours.Ftrl, l1=0.01, l2=0.01), 7, None),
    "AddSign": (ours.AddSign, 5, None),
    "PowerSign": (ours.PowerSign, 5, None),
    "Adafactor": (ours.Adafactor, 6, transformers.Adafactor),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="")
    parser.add_argument("--no-compile", action="store_true")
    options = parser.parse_args()
    device = options.device

    weights, grads = ([torch.randn(shape, device=device) for shape in SHAPES] for _ in range(2))
    source, target = torch.rand(2, 2**27, device=device)
    count = sum(weight.numel() for weight in weights)
    print(f"{count / 1e6:.0f}M weights in {len(weights)} tensors: steps, ms, GB/s, share of a copy's, rivals")

    def stepper(kind):
        params = [torch.nn.Parameter(weight.clone()) for weight in weights]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        return kind(params).step, params

    for name, (kind, values, rival) in OPTIMIZERS.items():
        if not re.search(options.only, name):
            continue
        step, params = stepper(kind)
        steps = {"pentode": step}
        if rival:
            steps["rival"], wanted = stepper(rival)
            step(), steps["rival"]()
            assert (params[0] - wanted[0]).norm() <= 1e-2 * (weights[0] - wanted[0]).norm(), name
            if not options.no_compile and name != "Adafactor":
                steps["compiled"] = torch.compile(steps["rival"])
        for calls in (1, 10) if device == "cuda" else (1,):
            runners = {key: repeated(function, [], calls, device) for key, function in steps.items()}
            runners["copy"] = repeated(target.copy_, [source], calls, device)
            rounds = 30 // calls + 2 if device == "cuda" else 5
            times = {key: median / calls for key, (median, _, _) in time_in_turns(runners, rounds).items()}
            ours_time, copy = times["pentode"], 2 * source.nbytes / times["copy"]
            speed = 4 * values * count / ours_time
            rivals = "".join(
                f"  {key} {times[key] * 1e3:.2f} ({times[key] / ours_time:.2f}x)" for key in list(steps)[1:]
            )
            print(
                f"  {name:<26}{calls:3}{ours_time * 1e3:8.2f}{speed / 1e9:8.1f}{speed / copy:7.0%}{rivals}", flush=True
            )
        del step, steps, runners, params
        torch.compiler.reset()


if __name__ == "__main__":
    main()

"""Every formula operator on large tensors, beside a copy, eager PyTorch and torch.compile; then on tiny ones.

python benchmarks/formulas.py [--device cuda] [--dtypes float32,float16] [--only PATTERN] [--no-compile]
"""

import argparse
import itertools
import re
from functools import partial

import torch
from workloads import print_table, repeated, time_in_turns

import pentode
from pentode.bench.case import Setting
from pentode.bench.checks import Reference, tensors_in
from pentode.bench.formula_cases import FORMULA_CASES


def large(cases, dtype, device, compiles):
    width, calls = (8192, 10) if device == "cuda" else (5792, 1)
    source, target = torch.rand(2, width, width, device=device)
    print(f"\n{dtype}, {width} x {width}: GB/s, the share of a copy's, and the speed over eager and over torch.compile")
    for case in cases:
        if dtype != torch.float32 and case.name.startswith(("fake_quant", "logical")):
            continue
        inputs = case.inputs(Setting(torch.device(device), dtype, width * (2 if case.name == "logical_or" else 1)))
        arguments, reference = inputs.ours, Reference(case, inputs)
        assert reference.error(case.operator, arguments) <= reference.tolerance, case.name
        nbytes = pentode.cost(case.operator, *arguments).bytes
        torch.compiler.reset()
        functions = {"pentode": case.operator, "eager": case.plain}
        functions |= {"compiled": torch.compile(case.plain, fullgraph=True, dynamic=False)} if compiles else {}
        runners = {key: repeated(function, arguments, calls, device) for key, function in functions.items()}
        times = {key: median for key, (median, _, _) in time_in_turns(runners, rounds=5).items()}
        rivals = "".join(f"{times[key] / times['pentode']:7.2f}x" for key in functions if key != "pentode")
        # These two are quick, so they get more turns.
        pair = {"pentode": runners["pentode"], "copy": repeated(target.copy_, [source], calls, device)}
        ours, copying = (median / calls for median, _, _ in time_in_turns(pair, rounds=31).values())
        speed, copy = nbytes / ours, 2 * source.nbytes / copying
        print(f"  {case.name:<52}{speed / 1e9:8.1f}{speed / copy:7.0%}{rivals}", flush=True)


def tiny(cases):
    print("\nMicroseconds for a call on 16 elements, and eager PyTorch's")
    for case in cases:
        arguments = case.inputs(Setting(torch.device("cpu"), torch.float32, width=4)).ours
        runners = {f: repeated(f, arguments, 200, "cpu") for f in (case.operator, case.plain)}
        times = time_in_turns(runners, rounds=51).values()
        print(f"  {case.name:<52}" + "".join(f"{median / 200 * 1e6:7.1f}" for median, _, _ in times))


def learnt_ranges(device):
    """Per-channel fake quantization of a T5-XXL matrix, forward and backward: alone, and as ten layers of one model."""
    grad_output = torch.randn(10240, 4096, device=device)
    for axis, layers in itertools.product((0, 1), (1, 10) if device == "cuda" else (1,)):
        xs = [torch.randn_like(grad_output, requires_grad=True) for _ in range(layers)]
        settings = {
            "range": "learnt",
            "min": -2,
            "max": 2,
            "channels": grad_output.shape[axis],
            "axis": axis,
            "device": device,
        }
        modules = [pentode.nn.FakeQuant(**settings) for _ in xs]
        grids = [[torch.full_like(modules[0].min, value, requires_grad=True) for value in (4 / 255, 128)] for _ in xs]
        learnable = partial(torch._fake_quantize_learnable_per_channel_affine, axis=axis, quant_min=0, quant_max=255)
        sides = {
            "pentode": ([partial(m, x) for m, x in zip(modules, xs, strict=True)], [[m.min, m.max] for m in modules]),
            "torch": ([partial(learnable, x, *grid) for x, grid in zip(xs, grids, strict=True)], grids),
        }

        def step(forwards, inputs):
            torch.autograd.grad([forward() for forward in forwards], inputs, [grad_output] * len(forwards))

        runners = {name: repeated(step, [f, xs + tensors_in(ends)], 1, device) for name, (f, ends) in sides.items()}
        # Autograd hands a GPU's backward pass to another thread, and one short layer cannot hide its waking.
        for threaded in (True, False) if device == "cuda" and layers == 1 else (True,):
            with torch.autograd.set_multithreading_enabled(threaded):
                times = time_in_turns(runners, rounds=30 if device == "cuda" else 3)
            print_table(f"Learnt ranges along axis {axis}, layers: {layers}, threaded: {threaded}", times, "torch")


def parsed_options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", default="float32,bfloat16")
    parser.add_argument("--only", default="")
    parser.add_argument("--no-compile", action="store_true")
    return parser.parse_args()


def main():
    options = parsed_options(__doc__)
    cases = [case for case in FORMULA_CASES if re.search(options.only, case.name)]
    for dtype in filter(None, options.dtypes.split(",")):
        large(cases, getattr(torch, dtype), options.device, not options.no_compile)
    if options.device == "cpu":
        tiny(cases)
    if any("per_channel" in case.name for case in cases):
        learnt_ranges(options.device)


if __name__ == "__main__":
    main()

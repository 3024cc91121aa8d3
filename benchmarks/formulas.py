"""Every formula operator on large tensors, beside a copy, eager PyTorch and torch.compile; then on tiny ones.

python benchmarks/formulas.py [--device cuda] [--dtypes float32,float16] [--only PATTERN] [--no-compile]
"""

import argparse
import ast
import itertools
import re
from functools import partial

import torch
from plain_operators import OPERATORS
from torch.utils._pytree import tree_leaves, tree_map_only
from workloads import print_table, repeated, time_in_turns

import pentode
from pentode import ops

CHANNELS = 4096


def arguments_for(words, shape, dtype, device):
    def parse(word):
        if word.startswith("["):
            return [parse(part) for part in word[1:-1].split(",")]
        if word in "lhLH":
            return torch.full(shape[-1:] if word.isupper() else [1], -0.2 if word in "lL" else 0.7, device=device)
        if word in "xXb":
            values = torch.empty(shape, device=device).uniform_(0.1, 0.9)
            return values > 0.5 if word == "b" else (values + (word == "X")).to(dtype)
        return ast.literal_eval(word)

    return [parse(word) for word in words.split()]


def tensors_in(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def checked_bytes(name, plain, arguments):
    """The bytes that the operator must move. Its answers must be the plain version's."""
    wide = tree_map_only(torch.Tensor, lambda x: x.float().clone() if x.is_floating_point() else x.clone(), arguments)
    results, answers = tensors_in(getattr(ops, name)(*arguments)), plain(*wide)
    for got, wanted in zip(results, tensors_in(wide if results[0] is arguments[0] else answers), strict=False):
        tolerance = 2**-7 if got.itemsize == 2 else 1e-3  # a few fake-quantised ties may fall the other way
        assert (got.float() - wanted.float()).norm() <= tolerance * wanted.float().norm(), name
    read = tensors_in(arguments)[name == "apply_adagrad_da" :]
    return sum(x.nbytes for x in read + results)


def large(names, dtype, device, compiles):
    shape, calls = ((2**14, CHANNELS), 10) if device == "cuda" else ((2**13, CHANNELS), 1)
    source, target = torch.rand(2, *shape, device=device)
    print(f"\n{dtype}, {shape}: GB/s, the share of a copy's, and the speed over eager and over torch.compile")
    for name in names:
        words, plain = OPERATORS[name]
        if dtype != torch.float32 and name.startswith(("fake_quant", "logical")):
            continue
        arguments = arguments_for(words, (shape[0] * (4 if name == "logical_or" else 1), shape[1]), dtype, device)
        nbytes = checked_bytes(name, plain, arguments)
        torch.compiler.reset()
        functions = {"pentode": getattr(ops, name), "eager": plain}
        functions |= {"compiled": torch.compile(plain, fullgraph=True, dynamic=False)} if compiles else {}
        runners = {key: repeated(function, arguments, calls, device) for key, function in functions.items()}
        times = {key: median for key, (median, _, _) in time_in_turns(runners, rounds=5).items()}
        rivals = "".join(f"{times[key] / times['pentode']:7.2f}x" for key in functions if key != "pentode")
        # These two are quick, so they get more turns.
        pair = {"pentode": runners["pentode"], "copy": repeated(target.copy_, [source], calls, device)}
        ours, copying = (median / calls for median, _, _ in time_in_turns(pair, rounds=31).values())
        speed, copy = nbytes / ours, 2 * source.nbytes / copying
        print(f"  {name:<52}{speed / 1e9:8.1f}{speed / copy:7.0%}{rivals}", flush=True)


def tiny(names):
    print("\nMicroseconds for a call on 16 elements, and eager PyTorch's")
    for name in names:
        words, plain = OPERATORS[name]
        arguments = arguments_for(words, (4, 4), torch.float32, "cpu")
        runners = {f: repeated(f, arguments, 200, "cpu") for f in (getattr(ops, name), plain)}
        times = time_in_turns(runners, rounds=51).values()
        print(f"  {name:<52}" + "".join(f"{median / 200 * 1e6:7.1f}" for median, _, _ in times))


def learnt_ranges(device):
    """Per-channel fake quantisation of a T5-XXL matrix, forward and backward: alone, and as ten layers of one model."""
    pull = torch.randn(10240, 4096, device=device)
    for axis, layers in itertools.product((0, 1), (1, 10) if device == "cuda" else (1,)):
        xs = [torch.randn_like(pull, requires_grad=True) for _ in range(layers)]
        settings = {
            "range": "learnt",
            "min": -2,
            "max": 2,
            "channels": pull.shape[axis],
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
            torch.autograd.grad([forward() for forward in forwards], inputs, [pull] * len(forwards))

        runners = {name: repeated(step, [f, xs + tensors_in(ends)], 1, device) for name, (f, ends) in sides.items()}
        # Autograd hands a GPU's backward pass to another thread, and one short layer cannot hide its waking.
        for threaded in (True, False) if device == "cuda" and layers == 1 else (True,):
            with torch.autograd.set_multithreading_enabled(threaded):
                times = time_in_turns(runners, rounds=30 if device == "cuda" else 3)
            print_table(f"Learnt ranges along axis {axis}, layers: {layers}, threaded: {threaded}", times, "torch")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", default="float32,bfloat16")
    parser.add_argument("--only", default="")
    parser.add_argument("--no-compile", action="store_true")
    options = parser.parse_args()
    names = [name for name in OPERATORS if re.search(options.only, name)]
    for dtype in filter(None, options.dtypes.split(",")):
        large(names, getattr(torch, dtype), options.device, not options.no_compile)
    if options.device == "cpu":
        tiny(names)
    if any("per_channel" in name for name in names):
        learnt_ranges(options.device)


if __name__ == "__main__":
    main()

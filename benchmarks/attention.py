"""Attention with T5's bias, and the dense bias itself, beside PyTorch's best.

    python benchmarks/attention.py [--device cuda]

12 heads of 64, in bfloat16 on a GPU and float32 on the CPU.
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from workloads import compare

from pentode import ops

HEADS = 12


def compare_both_ways(title, functions, baseline, device):
    compare(title, functions, baseline, device)
    if device == "cuda":
        compare("The same from a CUDA graph", functions, baseline, device, in_graph=True)


def attention(batch, length, device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    q, k, v, grad_output = (0.4 * torch.randn(batch, HEADS, length, 64, device=device, dtype=dtype) for _ in range(4))
    table = torch.randn(32, HEADS, device=device)
    dense = ops.relative_position_bias(table.to(dtype), length, is_bidirectional=True)
    buckets = ops.relative_position_bucket(torch.arange(-length, length, device=device), is_bidirectional=True).int()
    compiled_flex = torch.compile(flex_attention, dynamic=False)

    def with_dense_bias(bias):
        with sdpa_kernel(
            SDPBackend.CUDNN_ATTENTION if device == "cuda" else [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
        ):
            return F.scaled_dot_product_attention(q, k, v, bias, scale=1.0)

    def learnt():
        if device == "cpu":
            return with_dense_bias(ops.relative_position_bias(table, length, is_bidirectional=True))
        line = table[buckets].T.contiguous()
        return compiled_flex(q, k, v, lambda score, _, head, i, j: score + line[head, j - i + length], scale=1.0)

    ours = partial(ops.relative_attention, q, k, v, table)
    torch.testing.assert_close(ours(), with_dense_bias(dense), rtol=0.02, atol=0.005)
    forwards = {"pentode": ours, "SDPA, dense bias": partial(with_dense_bias, dense)}
    compare_both_ways(f"Forward, batch {batch}, length {length}", forwards, "SDPA, dense bias", device)

    inputs = [x.requires_grad_() for x in (q, k, v, table)]
    rival = "FlexAttention" if device == "cuda" else "SDPA, learnt bias"
    steps = {
        name: lambda f=f: torch.autograd.grad(f(), inputs, grad_output)
        for name, f in (("pentode", ours), (rival, learnt))
    }
    for got, wanted in zip(steps["pentode"](), steps[rival](), strict=True):
        assert (got - wanted).float().norm() <= 0.03 * wanted.float().norm()
    compare("With the backward pass and the table's gradient", steps, rival, device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    for batch, length in [(2, 4096), (16, 512)] if device == "cuda" else [(1, 2048)]:
        attention(batch, length, device)
    table = torch.randn(32, HEADS, device=device).half()
    for length in (2048, 4096):
        make = partial(ops.relative_position_bias, table, length, is_bidirectional=True)
        makers = {"pentode": make, "fill": partial(make().fill_, 1)}
        compare_both_ways(f"The float16 bias, length {length}", makers, "fill", device)


if __name__ == "__main__":
    main()

"""The host's time for one call of an operator on a GPU, beside PyTorch's nearest operator.

python benchmarks/overhead.py

The tensors are small, and the clock does not wait for the device.
"""

from functools import partial

import torch
import torch.nn.functional as F
from workloads import time_in_turns

import pentode
from pentode import ops

CALLS, WIDTH, HEADS, LENGTH = 200, 1024, 12, 128


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def with_backward(function, *inputs, **options):
    inputs = [x.detach().requires_grad_() for x in inputs]
    gradient = torch.ones_like(function(*inputs, **options))
    return lambda: torch.autograd.grad(function(*inputs, **options), inputs, gradient)


def cases():
    """A title, Pentode's call, and PyTorch's call and its name."""
    x, weight, gain = normal(64, WIDTH), normal(WIDTH, WIDTH), normal(WIDTH)
    packed, blocks = pentode.pack(weight, "q4_0"), ops.ggml_quantize(weight, "Q4_0")
    for rows in (x[:1], x):
        ours = partial(ops.quantized_linear, rows, packed)
        yield f"quantized_linear, M = {len(rows)}", ours, partial(F.linear, rows, weight), "linear"
    ours = partial(ops.ggml_gemm, ops.ggml_quantize(x[:1], "Q8_1"), blocks, "Q8_1", "Q4_0")
    yield "ggml_gemm", ours, partial(F.linear, x[:1], weight), "linear"

    (q, k, v), table = (normal(1, HEADS, LENGTH, 64) for _ in range(3)), normal(32, HEADS)
    bias = partial(ops.relative_position_bias, table, LENGTH, is_bidirectional=True)
    sdpa = partial(F.scaled_dot_product_attention, attn_mask=bias(), scale=1.0)
    attention, mask = partial(ops.relative_attention, q, k, v, table), torch.ones(1, LENGTH, device="cuda").bool()
    yield "relative_attention", attention, partial(sdpa, q, k, v), "SDPA"
    yield "  with a key mask", partial(attention, key_mask=mask), partial(sdpa, q, k, v), "SDPA"
    ours = with_backward(ops.relative_attention, q, k, v, bias_table=table)
    yield "  with the backward pass", ours, with_backward(sdpa, q, k, v), "SDPA"
    positions = torch.arange(LENGTH, device="cuda")
    buckets = ops.relative_position_bucket(positions - positions[:, None], is_bidirectional=True)

    def learnt(q, k, v, table):
        return sdpa(q, k, v, attn_mask=F.embedding(buckets, table).permute(2, 0, 1).contiguous()[None])

    both = (with_backward(function, q, k, v, table) for function in (ops.relative_attention, learnt))
    yield "  and the table's gradient", *both, "SDPA"
    yield "relative_position_bias", bias, partial(table.new_full, bias().shape, 1), "full"

    def norm(x, gain, eps):
        return F.rms_norm(x, (WIDTH,), gain, eps)

    yield "rms_norm", partial(ops.rms_norm, x, gain, 1e-6), partial(F.rms_norm, x, (WIDTH,), gain, 1e-6), "rms_norm"
    both = (with_backward(function, x, gain, eps=1e-6) for function in (ops.rms_norm, norm))
    yield "  with the backward pass", *both, "rms_norm"

    codes, scales = ops.quantize_grouped(weight, WIDTH)
    ours = partial(ops.dequantize, codes, scales, WIDTH, WIDTH, WIDTH, 0)
    yield "dequantize", ours, partial(torch.mul, codes, scales), "mul"
    yield "ggml_dequantize", partial(ops.ggml_dequantize, blocks, "Q4_0"), codes.float, "float"
    yield "ggml_quantize", partial(ops.ggml_quantize, weight, "Q8_0"), weight.char, "char"
    yield "atan2", partial(ops.atan2, q, k), partial(torch.atan2, q, k), "atan2"


def queued(function):
    def run():
        for _ in range(CALLS):
            function()

    return run


def main():
    for title, ours, theirs, name in cases():
        runners = {"ours": queued(ours), "theirs": queued(theirs)}
        times = time_in_turns(runners, rounds=21, rest=0.002)  # in which the device catches up
        own, other = (times[side].median / CALLS * 1e6 for side in runners)
        print(f"{title:<28}{own:7.1f} us   {name:<10}{other:7.1f} us {other / own:6.2f}x", flush=True)


if __name__ == "__main__":
    main()

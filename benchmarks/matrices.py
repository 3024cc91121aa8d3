"""Batched matmuls beside torch.bmm, and grouped int8 beside a copy of as many bytes.

python benchmarks/matrices.py [--device cuda]
"""

import argparse
from functools import partial

import torch
from workloads import compare

from pentode import ops


def products(batch, m, n, k, device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x, y, out = (torch.randn(batch, *shape, device=device, dtype=dtype) for shape in ((m, k), (k, n), (m, n)))
    flat = "N", "N", n, m, k, 1, y.view(-1), n, k * n, x.view(-1), k, m * k, 0, out.view(-1), n, m * n, batch
    torch.testing.assert_close(ops.gemm_strided_batched(*flat).view_as(out), x @ y)
    functions = {
        "gemm_strided_batched": partial(ops.gemm_strided_batched, *flat),
        "bmm": partial(ops.bmm, x, y),
        "torch.bmm": partial(torch.bmm, x, y),
    }
    compare(f"{batch} matmuls of {m} x {k} by {k} x {n}", functions, "torch.bmm", device)


def dequantizing(groups, dtype, device):
    rows, columns = (12288, 20480) if device == "cuda" else (6144, 10240)
    codes = torch.randint(-128, 128, (rows, columns), dtype=torch.int8, device=device)
    expand = partial(ops.dequantize, codes, torch.rand(groups, device=device), columns, rows, groups, 0, dtype)
    source, target = torch.rand(2, codes.numel() * (1 + dtype.itemsize) // 8, device=device)
    compare(
        f"{groups} groups to {dtype}", {"dequantize": expand, "copy": partial(target.copy_, source)}, "copy", device
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    for shape in [(64, 2048, 2048, 2048), (192, 1024, 1024, 64)] if device == "cuda" else [(16, 512, 512, 512)]:
        products(*shape, device)
    # Groups of whole columns, of parts of a column, and of neither.
    for groups, dtype in [(64, torch.float32), (64, torch.float16), (20480 * 48, torch.float16), (96, torch.float16)]:
        dequantizing(groups, dtype, device)


if __name__ == "__main__":
    main()

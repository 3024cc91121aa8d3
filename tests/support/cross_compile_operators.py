"""Compile the GPU kernels of the operators, with a formula for every function and every shape of loop."""

import json
import sys

import torch
from cross_compile_formulas import formula_kernels
from offline import offline_backend

import pentode
from pentode import ops
from pentode.backends.select import backends
from pentode.formats import GGML_FORMATS
from pentode.formats.float8 import FLOAT8_FORMATS
from pentode.formats.k_quants import Q5_K, Q6_K
from pentode.ir.plan import Embed, Linear


def main(card):
    backend = backends[torch.device("cpu")] = offline_backend(card)
    for kernels in formula_kernels().values():  # first, so that a run of first variants compiles every function
        for kernel in kernels:
            backend.launcher(kernel)

    table, mask = torch.ones(32, 2, requires_grad=True), torch.ones(1, 99, dtype=torch.bool)
    for dtype, size, bias, settings in [
        (torch.bfloat16, 128, table, {"key_mask": mask, "dropout_p": 0.1}),
        (torch.float16, 64, table, {}),
        (torch.float32, 72, None, {"causal": True}),
    ]:
        q = torch.ones(1, 2, 99, size, dtype=dtype, requires_grad=True)
        ops.relative_attention(q, q, q, bias, **settings).sum().backward()
    ops.relative_position_bias(table, 99)

    for name, block_format in GGML_FORMATS.items():
        ops.ggml_dequantize(torch.ones(block_format.block_bytes, dtype=torch.uint8), name)
    ops.dequantize(torch.ones(99, 64, dtype=torch.int8), torch.ones(3), 64, 99, 3, 0, torch.bfloat16)
    x = torch.ones(99, 64, dtype=torch.float16)
    inputs, weights = ops.ggml_quantize(x, "Q8_1"), ops.ggml_quantize(x, "Q4_0")
    grouped = pentode.PackedTensor.from_bytes(inputs, "int8")
    for rows in (1, 99):
        ops.ggml_gemm(inputs[:rows], weights, "Q8_1", "Q4_0")
        ops.quantized_linear(x[:rows], grouped)
    grouped.dequantize()
    q5_k, q6_k, float8 = (
        backend.lay_out(torch.ones(99, stored_as.bytes_for(256), dtype=torch.uint8), stored_as)
        for stored_as in (Q5_K, Q6_K, FLOAT8_FORMATS[torch.float8_e4m3fn])
    )
    rows, ids = torch.ones(99, 256, dtype=torch.bfloat16), torch.ones(99, dtype=torch.int32)
    backend.compile([Embed(q6_k, ids, rows), Embed(float8, ids, rows), Linear(rows, q5_k, torch.ones(99, 99))])

    print(json.dumps({"kernels": list(backend.kernels.values())}))


if __name__ == "__main__":
    main(sys.argv[1])

"""The packed matmuls of compute capability 8.0, run from their PTX on a later card, beside Triton's GEMM and cuBLAS.

cuBLAS uses the card's own instructions, so on Hopper it has about twice the peak rate of the other two.
"""

from functools import partial

import torch
import torch.nn.functional as F
from quantized import DEPTH, FEATURES, check, copies, in_turn
from workloads import compare

from pentode.backends.triton.linear import ROUTES
from pentode.backends.work import PackedMatmul
from pentode.formats import Q8_0


def multiply(backend, x, weights):
    backend.perform(PackedMatmul(x, weights, out := x.new_empty(len(x), FEATURES), Q8_0))
    return out


def main():
    from support.older_card import sm_80_backend

    backends = {name: sm_80_backend(most_sms=1000) for name in ("tiled_matmul", "Triton")}
    backends["Triton"].routes = lambda step: ROUTES
    blocks = Q8_0.encode(torch.randn(FEATURES, DEPTH, device="cuda") / 64)
    packed, dense = copies(backends["Triton"].lay_out(blocks, Q8_0).data), copies(Q8_0.decode(blocks).bfloat16())
    for rows in (64, 128, 256):
        x = torch.randn(rows, DEPTH, dtype=torch.bfloat16, device="cuda")
        products = {name: in_turn(partial(multiply, backend, x), packed) for name, backend in backends.items()}
        for product in products.values():
            check(product, x, dense[0])
        products["cuBLAS"] = in_turn(partial(F.linear, x), dense)
        compare(f"{rows} rows", products, "Triton", "cuda", in_graph=True)


if __name__ == "__main__":
    main()

"""`ggml_gemm` for few rows, through block_matmul.cu. Triton's kernel of the same name is its partner."""

from math import gcd

from pentode.backends.cuda.compilers import CudaKernel
from pentode.backends.triton.block_matmul import block_matmul_arguments
from pentode.backends.triton.launch import Launch
from pentode.backends.work import BlockMatmul
from pentode.core.sizes import ceil_div

MOST_ROWS = 256

_WORDS = {16: "uint4", 8: "uint2", 4: "unsigned", 2: "short"}
_WARPS = 4


def block_matmul_launches(work: BlockMatmul) -> list[Launch]:
    batch, rows, n = work.out.shape
    width = gcd(16, *(n for x in (work.a, work.b) for n in (x.data_ptr(), *x.stride()[:2], x.shape[2])))
    kernel = CudaKernel("block_matmul.cu", "block_matmul", (("Word", _WORDS[width]), ("WARPS", _WARPS)))
    programs = batch * ceil_div(rows, 8) * ceil_div(n, 16)
    return [Launch(kernel, (programs,), block_matmul_arguments(work), _WARPS)]

"""`ggml_gemm`: Q8_1 blocks times Q4_0 blocks, both as GGML stores them. Each pair's sum is an exact integer."""

from typing import Any

import triton
import triton.language as tl

from pentode.backends.triton.launch import Launch
from pentode.backends.work import BlockMatmul
from pentode.core.sizes import ceil_div
from pentode.formats import Q4_0, Q8_1

_Q4_BYTES, _Q8_BYTES = tl.constexpr(Q4_0.block_bytes), tl.constexpr(Q8_1.block_bytes)
_Q4_HEADER, _Q8_HEADER = tl.constexpr(Q4_0.header_bytes), tl.constexpr(Q8_1.header_bytes)


def block_matmul_arguments(work: BlockMatmul) -> dict[str, Any]:
    a, b, (batch, tokens, n) = work.a, work.b, work.out.shape
    return {
        "a": a,
        "a_batch": a.stride(0),
        "a_stride": a.stride(1),
        "b": b,
        "b_batch": b.stride(0),
        "b_stride": b.stride(1),
        "out": work.out,
        "tokens": tokens,
        "n": n,
        "blocks": b.shape[2] // Q4_0.block_bytes,
        "sharers": batch // len(b),
    }


def block_matmul_launches(work: BlockMatmul) -> list[Launch]:
    batch, tokens, n = work.out.shape
    height, width = (16, 32) if tokens <= 16 else (64, 64)
    programs = batch * ceil_div(tokens, height) * ceil_div(n, width)
    return [Launch(block_matmul, (programs,), dict(block_matmul_arguments(work), HEIGHT=height, WIDTH=width))]


@triton.jit(do_not_specialize=["tokens", "blocks", "sharers"])
def block_matmul(
    a: tl.tensor, a_batch: tl.tensor, a_stride: tl.tensor,
    b: tl.tensor, b_batch: tl.tensor, b_stride: tl.tensor,
    out: tl.tensor, tokens: tl.tensor, n: tl.tensor, blocks: tl.tensor, sharers: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    down, across = tl.cdiv(tokens, HEIGHT), tl.cdiv(n, WIDTH)
    strip = tl.program_id(0) // down
    matrix = (strip // across).to(tl.int64)
    rows = tl.program_id(0) % down * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = strip % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    a += matrix * a_batch + tl.minimum(rows, tokens - 1).to(tl.int64) * a_stride
    b += matrix // sharers * b_batch + tl.minimum(columns, n - 1).to(tl.int64) * b_stride

    places, sums = tl.arange(0, 32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for _ in range(blocks):
        inputs = tl.load(a + _Q8_HEADER + places[None, :]).to(tl.int8, bitcast=True)
        nibbles = tl.load(b + _Q4_HEADER + places[:, None] % 16) >> places[:, None] // 16 * 4 & 15
        dots = tl.dot(inputs, (nibbles - 8).to(tl.int8), out_dtype=tl.int32)
        sums += dots.to(tl.float32) * (_scale(a) * _scale(b))
        a += _Q8_BYTES
        b += _Q4_BYTES
    tl.store(out + (matrix * tokens + rows) * n + columns, sums, mask=(rows < tokens) & (columns < n))


@triton.jit
def _scale(block: tl.tensor) -> tl.tensor:
    return tl.load(block.to(tl.pointer_type(tl.float16))).to(tl.float32)

"""GGML's matmul, on floats or on raw blocks, and its facts and cost from sizes that may be symbols."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.backends.work import BlockMatmul
from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.core.facts import FLOATS, dtype_name
from pentode.formats import BLOCK, GGML_FORMATS, Q4_0, Q8_1
from pentode.kernels.replays import replayed
from pentode.ops.checks import plain, require_dense, require_device, require_tensor, require_type
from pentode.ops.ggml import require_blocks, with_even_rows
from pentode.ops.operator import custom_op

Size = Any  # an int, a name, a SymPy expression or a torch.SymInt

_RESULT_TYPES = {(name, name): name for name in map(dtype_name, FLOATS)} | {(Q8_1.name, Q4_0.name): "float32"}


@replayed
def ggml_gemm(a: Tensor, b: Tensor, a_qtype: str | None = None, b_qtype: str | None = None) -> Tensor:
    """[..., M, K] times [..., N, K], along the last axis of both: floats of one dtype, or Q8_1 and Q4_0 blocks.

    On a batch axis, `a` has size 1, or a multiple of `b`'s size, and then its neighbours share a matrix of `b`.
    """
    a_type, b_type = _type_of("a", a, a_qtype), _type_of("b", b, b_qtype)
    _result_type("ggml_gemm", a_type, b_type)
    require_device("ggml_gemm: b", b, a)
    if a_qtype is None:
        return _multiply_floats(a, b, _result_shape("ggml_gemm", a.shape, b.shape))
    require_blocks("ggml_gemm: a", a, Q8_1.block_bytes, "bytes")
    require_blocks("ggml_gemm: b", b, Q4_0.block_bytes, "bytes")
    return _multiply_blocks(a, b)


def ggml_gemm_facts(
    a_shape: Sequence[Size], a_type: str, b_shape: Sequence[Size], b_type: str
) -> tuple[tuple[Size, ...], str]:
    """The shape and type of `ggml_gemm`'s result. Shapes count values, not bytes, and a size may be a symbol."""
    return _facts("ggml_gemm_facts", a_shape, a_type, b_shape, b_type)


def ggml_gemm_cost(a_shape: Sequence[Size], a_type: str, b_shape: Sequence[Size], b_type: str) -> tuple[Size, str]:
    """The number of `ggml_gemm`'s multiply-adds, and their type. With symbols, the number is an expression."""
    shape, result_type = _facts("ggml_gemm_cost", a_shape, a_type, b_shape, b_type)
    return prod(map(_expression, (*shape, _sizes("ggml_gemm_cost", "a_shape", a_shape)[-1]))), result_type


def _facts(
    title: str, a_shape: Sequence[Size], a_type: str, b_shape: Sequence[Size], b_type: str
) -> tuple[tuple[Size, ...], str]:
    require_type(f"{title}: a_type", a_type, str)
    require_type(f"{title}: b_type", b_type, str)
    a_shape, b_shape = _sizes(title, "a_shape", a_shape), _sizes(title, "b_shape", b_shape)
    result_type, shape = _result_type(title, a_type.lower(), b_type.lower()), _result_shape(title, a_shape, b_shape)
    if a_type.lower() == Q8_1.name and _is_surely(_expression(a_shape[-1]) % BLOCK > 0):
        raise ArgumentError(f"{title}: K is {a_shape[-1]}, but must be whole blocks of {BLOCK}")
    return shape, result_type


def _sizes(title: str, name: str, shape: Sequence[Size]) -> list[Size]:
    require_type(f"{title}: {name}", shape, tuple, list)
    sizes = [n if hasattr(n, "free_symbols") else plain(f"{title}: a size in {name}", n, int, str) for n in shape]
    if any(_is_surely(_expression(size) < 0) for size in sizes):
        raise ArgumentError(f"{title}: {name} is {sizes}, but no size may be negative")
    return sizes


def _type_of(name: str, x: Tensor, qtype: str | None) -> str:
    if qtype is None:
        require_dense(f"ggml_gemm: {name}", x)
        return dtype_name(x.dtype)
    require_type(f"ggml_gemm: {name}_qtype", qtype, str)
    if qtype.lower() not in GGML_FORMATS:
        raise ArgumentError(f"ggml_gemm: {name}_qtype is {qtype!r}, which is no block format")
    require_tensor(f"ggml_gemm: {name}, being {qtype},", x, [torch.uint8])
    return qtype.lower()


def _result_type(title: str, a_type: str, b_type: str) -> str:
    if (a_type, b_type) in _RESULT_TYPES:
        return _RESULT_TYPES[a_type, b_type]
    if b_type == Q4_0.name:
        raise ArgumentTypeError(f"{title}: Q4_0 weights need Q8_1 activations, not {a_type}")
    raise ArgumentTypeError(f"{title}: unsupported type combination: {a_type} and {b_type}")


def _result_shape(title: str, a: Sequence[Size], b: Sequence[Size]) -> tuple[Size, ...]:
    if len(a) != len(b) or len(a) < 2:
        raise ArgumentError(f"{title}: a and b must have the same rank, 2 or more, not {list(a)} and {list(b)}")
    if _expression(a[-1]) != _expression(b[-1]):
        raise ArgumentError(f"{title}: K is {a[-1]} in a, but {b[-1]} in b")
    batch = []
    for of_a, of_b in zip(a[:-2], b[:-2], strict=True):
        if of_a != 1 and _is_surely((_expression(of_a) % _expression(of_b) if of_b != 0 else _expression(of_a)) > 0):
            raise ArgumentError(f"{title}: on a batch axis, a's size must be 1 or a multiple of {of_b}, not {of_a}")
        batch.append(of_b if of_a == 1 else of_a)
    return *batch, a[-2], b[-2]


def _expression(size: Size) -> Size:
    if not isinstance(size, str):
        return size
    import sympy  # which is slow to load

    return sympy.Symbol(size)


def _is_surely(condition: Any) -> bool:
    """A condition that depends on a symbol's value is taken to be false."""
    return not getattr(condition, "free_symbols", None) and bool(condition)


def _multiply_floats(a: Tensor, b: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Matrices of `a` that share one of `b` are stacked into one, so `b` is never repeated."""
    rank, parted = a.dim() - 2, []
    for size, of_b in zip(shape[:rank], b.shape, strict=False):
        parted += [of_b, size // of_b if of_b else 1]
    order = [*range(0, 2 * rank, 2), *range(1, 2 * rank, 2), 2 * rank, 2 * rank + 1]
    rows = a.expand(*shape[:-1], a.shape[-1]).reshape(*parted, *a.shape[-2:]).permute(order)
    with torch.autocast("cpu" if a.is_meta else a.device.type, enabled=False):
        product = rows.flatten(rank, -2) @ b.mT
    restored = [order.index(axis) for axis in range(len(order))]
    return product.view(*rows.shape[:-1], shape[-1]).permute(restored).reshape(shape).contiguous()


def _block_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    a_shape, b_shape = (*a.shape[:-1], Q8_1.values_in(a.shape[-1])), (*b.shape[:-1], Q4_0.values_in(b.shape[-1]))
    return _result_shape("ggml_gemm", a_shape, b_shape)


def _run_blocks(a: Tensor, b: Tensor) -> Tensor:
    out = backend_for(a.device).result(_block_shape(a, b), torch.float32)
    if not (out.numel() and a.shape[-1]):
        return out.zero_()
    _fill(with_even_rows(a).expand(*out.shape[:-1], -1), with_even_rows(b), out)
    return out


def _fill(a: Tensor, b: Tensor, out: Tensor) -> None:
    """Kernels have one batch axis. Others join it where the pairs stay right, and are otherwise taken one by one."""
    if a.dim() <= 3 or a.shape[:-3] == b.shape[:-3] or prod(b.shape[1:-2]) == 1:
        flat = [x.reshape(-1, *x.shape[-2:]) for x in (a, b, out)]
        backend_for(a.device).perform(BlockMatmul(*flat))
    else:
        for index in range(len(a)):
            _fill(a[index], b[index // (len(a) // len(b))], out[index])


_multiply_blocks = custom_op(
    "ggml_gemm",
    "(Tensor a, Tensor b) -> Tensor",
    _run_blocks,
    fake=lambda a, b: a.new_empty(_block_shape(a, b), dtype=torch.float32),
    flops=lambda a, b, out_shape: 2 * prod(out_shape) * Q8_1.values_in(a[-1]),
)

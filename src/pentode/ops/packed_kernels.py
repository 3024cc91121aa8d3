"""The registered operators behind a PackedTensor. Each takes the bytes of its layout, and the name of its format."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.backends.work import Expansion, PackedMatmul
from pentode.formats import PACKED_FORMATS
from pentode.ir.plan import Matrix, has_aligned_rows
from pentode.kernels.replays import replayed
from pentode.ops.operator import custom_op


def _allocate_matmul(x: Tensor, laid_out: Tensor, format: str, width: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], width)


@replayed
def _run_matmul(x: Tensor, laid_out: Tensor, format: str, out_features: int) -> Tensor:
    backend = backend_for(x.device)
    out = backend.result((*x.shape[:-1], out_features), x.dtype)
    if not (x.numel() and out_features):
        return out.zero_()
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    if not has_aligned_rows(rows):
        rows = rows.clone(memory_format=torch.contiguous_format)
    backend.perform(
        PackedMatmul(rows, laid_out, out if x.dim() == 2 else out.view(-1, out_features), PACKED_FORMATS[format])
    )
    return out


def _run_transposed(grad_output: Tensor, laid_out: Tensor, format: str, columns: int) -> Tensor:
    """grad_output @ weights. It has many rows when it is wanted, so BLAS does it, a slab of weights at a time."""
    if not (grad_output.numel() and columns):
        return _allocate_matmul(grad_output, laid_out, format, columns).zero_()
    backend = backend_for(grad_output.device)
    matrix = Matrix(grad_output.shape[-1], columns, PACKED_FORMATS[format], laid_out)
    rows = grad_output.reshape(-1, matrix.rows).to(backend.activation_dtype(grad_output.dtype))
    total = rows.new_empty(*grad_output.shape[:-1], columns)
    for out_features, weights in backend.slabs(matrix, rows.dtype):
        total.view(-1, columns).addmm_(rows[:, out_features], weights, beta=out_features.start > 0)
    return total.to(grad_output.dtype)


def _run_unpack(laid_out: Tensor, format: str, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    backend = backend_for(laid_out.device)
    out = backend.result((rows, columns), dtype)
    if out.numel():
        backend.perform(Expansion(laid_out, out, PACKED_FORMATS[format], rows, 0))
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, laid_out, ctx.format, _ = inputs
    ctx.width = x.shape[-1]
    ctx.save_for_backward(laid_out)


def _flops(x: torch.Size, _: torch.Size, format: str, width: int, **__: object) -> int:
    return 2 * prod(x) * width


_SCHEMA = "(Tensor x, Tensor laid_out, str format, SymInt width) -> Tensor"
# Both are linear, and each is the other's derivative.
multiply: Callable[..., Tensor] = custom_op(
    "quantized_linear",
    _SCHEMA,
    _run_matmul,
    fake=_allocate_matmul,
    setup_context=_save,
    backward=lambda ctx, grad: (_multiply_transposed(grad, *ctx.saved_tensors, ctx.format, ctx.width), *[None] * 3),
    flops=_flops,
)
_multiply_transposed: Callable[..., Tensor] = custom_op(
    "quantized_linear_backward",
    _SCHEMA,
    _run_transposed,
    fake=_allocate_matmul,
    setup_context=_save,
    backward=lambda ctx, grad: (multiply(grad, *ctx.saved_tensors, ctx.format, ctx.width), *[None] * 3),
    flops=_flops,
)
unpack = custom_op(
    "unpack",
    "(Tensor laid_out, str format, SymInt rows, SymInt columns, ScalarType dtype) -> Tensor",
    _run_unpack,
    fake=lambda laid_out, format, rows, columns, dtype: laid_out.new_empty(rows, columns, dtype=dtype),
)

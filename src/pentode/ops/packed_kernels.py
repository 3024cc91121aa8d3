"""The registered operators behind a PackedTensor. Each takes the bytes of its layout, and the name of its format."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.backends.work import Expansion, Product
from pentode.formats import PACKED_FORMATS
from pentode.ir.plan import Matrix, has_aligned_rows
from pentode.ops.operator import custom_op


def _allocate_product(x: Tensor, laid_out: Tensor, format: str, width: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], width)


def _run_product(x: Tensor, laid_out: Tensor, format: str, features: int) -> Tensor:
    backend = backend_for(x.device)
    out = backend.result((*x.shape[:-1], features), x.dtype)
    if not (x.numel() and features):
        return out.zero_()
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    if not has_aligned_rows(rows):
        rows = rows.clone(memory_format=torch.contiguous_format)
    backend.perform(Product(rows, laid_out, out if x.dim() == 2 else out.view(-1, features), PACKED_FORMATS[format]))
    return out


def _run_transposed(pull: Tensor, laid_out: Tensor, format: str, columns: int) -> Tensor:
    """pull @ weights. It has many rows when it is wanted, so BLAS does it, on a slab of the weights at a time."""
    if not (pull.numel() and columns):
        return _allocate_product(pull, laid_out, format, columns).zero_()
    backend, matrix = backend_for(pull.device), Matrix(pull.shape[-1], columns, PACKED_FORMATS[format], laid_out)
    rows = pull.reshape(-1, matrix.rows).to(backend.activation_dtype(pull.dtype))
    total = rows.new_empty(*pull.shape[:-1], columns)
    for features, weights in backend.slabs(matrix, rows.dtype):
        total.view(-1, columns).addmm_(rows[:, features], weights, beta=features.start > 0)
    return total.to(pull.dtype)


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
    _run_product,
    fake=_allocate_product,
    setup_context=_save,
    backward=lambda ctx, grad: (_multiply_transposed(grad, *ctx.saved_tensors, ctx.format, ctx.width), *[None] * 3),
    flops=_flops,
)
_multiply_transposed: Callable[..., Tensor] = custom_op(
    "quantized_linear_backward",
    _SCHEMA,
    _run_transposed,
    fake=_allocate_product,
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

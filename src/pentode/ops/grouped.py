"""DeepSpeed's grouped int8 weights.

The rows form 2^merge_count stacked matrices. Each is cut into `groups` equal runs in column-major order, and the scales
are laid out as [groups, 2^merge_count].
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pentode.backends.base import DequantizingBackend
from pentode.backends.select import backend_for
from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.core.facts import FLOATS
from pentode.formats import BLOCK, INT8
from pentode.formats.writable import divide
from pentode.formula import Expr
from pentode.formula.approximations import ROUNDER
from pentode.formula.expression import apply
from pentode.formula.functions import cast, where
from pentode.kernels import kernel
from pentode.kernels.replays import replayed
from pentode.ops.checks import plain, require_device, require_tensor
from pentode.ops.operator import composite_op, custom_op


@replayed
def dequantize(
    input: Tensor,
    qscale: Tensor,
    output_size: int,
    hidden_dim: int,
    groups: int,
    merge_count: int,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """int8 [hidden_dim, output_size], times the scale of each element's group."""
    given = {"output_size": output_size, "hidden_dim": hidden_dim, "groups": groups, "merge_count": merge_count}
    sizes = [plain(f"dequantize: {name}", size, int) for name, size in given.items()]
    return _dequantize_op(input, qscale, *sizes, dtype)


def quantize_grouped(weight: Tensor, groups: int, merge_count: int = 0) -> tuple[Tensor, Tensor]:
    """The int8 codes and float32 scales that `dequantize` takes. Each group's largest magnitude gets the code 127."""
    groups = plain("quantize_grouped: groups", groups, int)
    merge_count = plain("quantize_grouped: merge_count", merge_count, int)
    return _quantize_op(weight, groups, merge_count)


def grouped_blocks(title: str, codes: Tensor, qscale: Tensor, groups: int, merge_count: int) -> Tensor:
    """The matrix's transpose as blocks of the format INT8."""
    require_tensor(f"{title}: input", codes, [torch.int8])
    if codes.dim() != 2:
        raise ArgumentError(f"{title}: input must be [hidden_dim, output_size], not {list(codes.shape)}")
    _check_scales(title, codes, qscale, groups, merge_count)
    (hidden, columns), rows = codes.shape, len(codes) >> merge_count
    if rows % BLOCK or (run := rows * columns // groups) % BLOCK:
        sizes = f"{rows} and {rows * columns // groups}"
        raise ArgumentError(f"{title}: a merged matrix's depth and a group must be multiples of {BLOCK}, not {sizes}")
    by_matrix = qscale.detach().reshape(groups, 1, -1).expand(-1, run // BLOCK, -1).reshape(columns, rows // BLOCK, -1)
    scales = by_matrix.mT.reshape(columns, hidden // BLOCK, 1)
    return INT8.join(scales, INT8.pack(codes.T.contiguous().view(columns, -1, BLOCK)))


def _expand(code: Expr, scale: Expr, dtype: torch.dtype) -> Expr:
    return cast(code * scale, dtype)


def _round(value: Expr, scale: Expr, dtype: torch.dtype) -> Expr:
    """`round`, `clamp` and `cast` guard against numbers that cannot arise here, and would be half of the work."""
    ratio = value / scale
    ratio = where(abs(ratio) < math.inf, ratio, 0)  # where the scale is 0
    ratio = where(ratio < 127, ratio, 127)  # a subnormal scale may have been rounded far down
    return cast(apply("to_bits", where(ratio > -127, ratio, -127) + ROUNDER), dtype)


def _kernels(function: Callable[[Expr, Expr, torch.dtype], Expr]) -> tuple[Any, Any]:
    """For blocks of rows in which each column has one scale, and for those in which it may pass to the next."""

    def across_runs(x: Expr, scale: Expr, next_scale: Expr, row: Expr, left: Expr, dtype: torch.dtype) -> Expr:
        return function(x, where(row < left, scale, next_scale), dtype)

    return kernel(function), kernel(across_runs)


_EXPAND, _ROUND = _kernels(_expand), _kernels(_round)


def _scaled(kernels: tuple[Any, Any], x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`scales` is [matrices, groups]."""
    (matrices, groups), (hidden, columns) = scales.shape, x.shape
    rows = hidden // matrices
    run, x = rows * columns // groups, x.unflatten(0, (matrices, rows))
    if run % rows == 0:
        per_column = scales[:, :, None].expand(-1, -1, run // rows).reshape(matrices, 1, columns)
        result = kernels[0](x, per_column, dtype)
    elif rows % run == 0:
        per_block = scales.unflatten(1, (columns, 1, rows // run)).transpose(1, 3).contiguous()
        result = kernels[0](x.unflatten(1, (-1, run)), per_block, dtype)
    else:
        # In a block no taller than a run, a column has two groups at most: that of its top, and that of the next top.
        height, count = min(run, rows), partial(torch.arange, device=x.device)
        places = count(0, rows + height, height).clamp(max=rows - 1)[:, None, None] + count(0, rows * columns, rows)
        owners, padding = places // run, -rows % height
        at_tops = scales.index_select(1, owners.flatten()).view(matrices, -1, 1, columns)
        row, left = count(height, dtype=torch.int32)[:, None], (owners[1:] * run - places[:-1]).int()
        blocks = (torch.nn.functional.pad(x, (0, 0, 0, padding)) if padding else x).unflatten(1, (-1, height))
        result = kernels[1](blocks, at_tops[:, :-1], at_tops[:, 1:], row, left, dtype).flatten(1, 2)[:, :rows]
    matrix: Tensor = result.reshape(hidden, columns).contiguous()
    return matrix


def _check_groups(title: str, hidden_dim: int, output_size: int, groups: int, merge_count: int) -> None:
    if min(hidden_dim, output_size, groups) < 1 or not 0 <= merge_count < 63:
        raise ArgumentError(f"{title}: the sizes and groups must be at least 1, and merge_count from 0 to 62")
    if hidden_dim % (1 << merge_count):
        raise ArgumentError(f"{title}: {hidden_dim} rows do not make 2^{merge_count} equal matrices")
    if (count := hidden_dim // (1 << merge_count) * output_size) % groups:
        raise ArgumentError(f"{title}: a matrix of {count} elements does not make {groups} equal groups")


def _check_scales(title: str, codes: Tensor, qscale: Tensor, groups: int, merge_count: int) -> None:
    require_tensor(f"{title}: qscale", qscale, [torch.float32])
    require_device(f"{title}: qscale", qscale, codes)
    _check_groups(title, codes.shape[0], codes.shape[1], groups, merge_count)
    if qscale.numel() != groups << merge_count:
        raise ArgumentError(f"{title}: qscale must have {groups << merge_count} scales, not {qscale.numel()}")


def _dequantize(
    codes: Tensor,
    qscale: Tensor,
    output_size: int,
    hidden_dim: int,
    groups: int,
    merge_count: int,
    dtype: torch.dtype | None = None,
) -> Tensor:
    require_tensor("dequantize: input", codes, [torch.int8], (hidden_dim, output_size))
    if dtype is not None and dtype not in FLOATS:
        raise ArgumentTypeError(f"dequantize: dtype must be float32, float16 or bfloat16, not {dtype!r}")
    _check_scales("dequantize", codes, qscale, groups, merge_count)
    return _expand_groups(codes, qscale.reshape(groups, -1), dtype or torch.float32)


def _run_expansion(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`scales` is [groups, matrices]."""
    if not isinstance(backend := backend_for(codes.device), DequantizingBackend):
        return _scaled(_EXPAND, codes, scales.detach().T, dtype)
    out = backend.result(codes.shape, dtype)
    backend.dequantize(codes if codes.stride(1) == 1 else codes.contiguous(), scales.contiguous(), out)
    return out


def _save_codes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.groups, ctx.matrices = inputs[1].shape


def _scales_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    terms = (gradient.float() * ctx.saved_tensors[0]).unflatten(0, (ctx.matrices, -1))
    return None, terms.mT.reshape(ctx.matrices, ctx.groups, -1).sum(2).T, None


def _quantize(weight: Tensor, groups: int, merge_count: int = 0) -> tuple[Tensor, Tensor]:
    require_tensor("quantize_grouped: weight", weight, FLOATS)
    if weight.dim() != 2:
        raise ArgumentError(f"quantize_grouped: weight must be [hidden_dim, output_size], not {list(weight.shape)}")
    _check_groups("quantize_grouped", weight.shape[0], weight.shape[1], groups, merge_count)
    scales = divide(_group_maxima(weight.detach().unflatten(0, (1 << merge_count, -1)), groups), 127)
    return _scaled(_ROUND, weight.detach(), scales, torch.int8), scales.T.flatten()


_group_maxima: Callable[[Tensor, int], Tensor] = custom_op(
    "group_maxima",
    "(Tensor x, int groups) -> Tensor",
    lambda x, groups: backend_for(x.device).group_maxima(x, groups),
    fake=lambda x, groups: x.new_empty(x.shape[0], groups, dtype=torch.float32),
)
_expand_groups: Callable[[Tensor, Tensor, torch.dtype], Tensor] = custom_op(
    "expand_groups",
    "(Tensor codes, Tensor scales, ScalarType dtype) -> Tensor",
    _run_expansion,
    fake=lambda codes, scales, dtype: codes.new_empty(codes.shape, dtype=dtype),
    setup_context=_save_codes,
    backward=_scales_gradient,
)
_dequantize_op = composite_op(
    "dequantize",
    "(Tensor input, Tensor qscale, SymInt output_size, SymInt hidden_dim, int groups, int merge_count, "
    "ScalarType? dtype=None) -> Tensor",
    _dequantize,
)
_quantize_op = composite_op(
    "quantize_grouped", "(Tensor weight, int groups, int merge_count=0) -> (Tensor, Tensor)", _quantize
)

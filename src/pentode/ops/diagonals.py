"""The diagonals of a batch of matrices. These only copy, which PyTorch does exactly through a strided view."""

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError
from pentode.ops.checks import require_device, require_tensor
from pentode.ops.declare import ANY
from pentode.ops.operator import composite_op


def matrix_diag_part(input_diagonal: Tensor, input_help: Tensor | None = None) -> Tensor:
    """The diagonals of [..., M, N]. input_help is a mask of that shape, which is not read."""
    return _diag_part_op(input_diagonal, input_help)


def matrix_set_diag(input_matrix: Tensor, input_diagonal: Tensor, input_help: Tensor | None = None) -> Tensor:
    """A copy of [..., M, N] with the diagonals [..., min(M, N)]. input_help is a mask, which is not read."""
    return _set_diag_op(input_matrix, input_diagonal, input_help)


def _diag_part(matrix: Tensor, mask: Tensor | None = None) -> Tensor:
    _check_matrix("matrix_diag_part", matrix, mask)
    return matrix.diagonal(0, -2, -1).clone(memory_format=torch.contiguous_format)


def _set_diag(matrix: Tensor, diagonal: Tensor, mask: Tensor | None = None) -> Tensor:
    _check_matrix("matrix_set_diag", matrix, mask)
    shape = matrix.diagonal(0, -2, -1).shape
    require_tensor("matrix_set_diag: input_diagonal", diagonal, [matrix.dtype], shape)
    require_device("matrix_set_diag: input_diagonal", diagonal, matrix)
    result = matrix.clone(memory_format=torch.contiguous_format)
    result.diagonal(0, -2, -1).copy_(diagonal)
    return result


def _check_matrix(title: str, matrix: Tensor, mask: Tensor | None) -> None:
    require_tensor(f"{title}: the matrix", matrix, ANY)
    if matrix.dim() < 2:
        raise ArgumentError(f"{title}: the matrix needs at least 2 axes, but is {list(matrix.shape)}")
    if mask is not None:
        require_tensor(f"{title}: input_help", mask, ANY, matrix.shape)
        require_device(f"{title}: input_help", mask, matrix)


_diag_part_op = composite_op(
    "matrix_diag_part", "(Tensor input_diagonal, Tensor? input_help=None) -> Tensor", _diag_part
)
_set_diag_op = composite_op(
    "matrix_set_diag", "(Tensor input_matrix, Tensor input_diagonal, Tensor? input_help=None) -> Tensor", _set_diag
)

"""Batched matmuls. The arithmetic is the vendor's BLAS, on views that copy nothing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError
from pentode.core.facts import FLOATS
from pentode.ops.checks import plain, plain_float32, require_device, require_tensor, require_type
from pentode.ops.operator import composite_op, custom_op

_TITLE = "gemm_strided_batched"


def bmm(x: Tensor, y: Tensor) -> Tensor:
    """[batch, M, K] times [batch, K, N]. Nothing broadcasts, and autocast does not apply."""
    return _bmm_op(x, y)


def gemm_strided_batched(
    transa: str, transb: str, m: int, n: int, k: int, alpha: float,
    a: Tensor, lda: int, stride_a: int,
    b: Tensor, ldb: int, stride_b: int,
    beta: float, c: Tensor, ldc: int, stride_c: int,
    batch_count: int,
) -> Tensor:  # fmt: skip
    """C = alpha op(A) op(B) + beta C, for each of a batch of column-major matrices in flat buffers, as in cuBLAS."""
    for name, flag in (("transa", transa), ("transb", transb)):
        require_type(f"{_TITLE}: {name}", flag, str)
        if flag not in ("N", "T"):
            raise ArgumentError(f"{_TITLE}: {name} must be 'N' or 'T', not {flag!r}")
    alpha, beta = plain_float32(f"{_TITLE}: alpha", alpha), plain_float32(f"{_TITLE}: beta", beta)
    m, n, k, batch_count = _sizes(m=m, n=n, k=k, batch_count=batch_count)
    lda, ldb, ldc = _sizes(lda=lda, ldb=ldb, ldc=ldc)
    stride_a, stride_b, stride_c = _sizes(stride_a=stride_a, stride_b=stride_b, stride_c=stride_c)
    require_tensor(f"{_TITLE}: a", a, FLOATS)
    in_a = _Matrices(batch_count, *((m, k) if transa == "N" else (k, m)), lda, stride_a).checked("a", a, a)
    in_b = _Matrices(batch_count, *((k, n) if transb == "N" else (n, k)), ldb, stride_b).checked("b", b, a)
    in_c = _Matrices(batch_count, m, n, ldc, stride_c).checked("c", c, a)
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or c.requires_grad):
        raise ArgumentError(f"{_TITLE} overwrites c and has no gradient: use bmm, or call it in torch.no_grad()")
    if m and n and batch_count:
        are_apart = stride_c >= (n - 1) * ldc + m or (stride_c >= m and (batch_count - 1) * stride_c + m <= ldc)
        if batch_count > 1 and not are_apart:
            raise ArgumentError(f"{_TITLE}: with stride_c {stride_c} and ldc {ldc}, the matrices of c overlap")
        _gemm(transa, transb, m, n, k, alpha, a, *in_a, b, *in_b, beta, c, *in_c, batch_count)
    return c


def _sizes(**given: int) -> list[int]:
    sizes = [plain(f"{_TITLE}: {name}", size, int) for name, size in given.items()]
    for name, size in zip(given, sizes, strict=True):
        if size < 0:
            raise ArgumentError(f"{_TITLE}: {name} must be at least 0, not {size}")
    return sizes


class _Matrices(NamedTuple):
    batch: int
    rows: int
    columns: int
    leading: int
    stride: int

    def checked(self, name: str, buffer: Tensor, first: Tensor) -> tuple[int, int]:
        """The leading dimension and the stride. One that is never stepped along may be huge, and is made small."""
        require_tensor(f"{_TITLE}: {name}", buffer, [first.dtype])
        require_device(f"{_TITLE}: {name}", buffer, first)
        if buffer.dim() != 1 or not buffer.is_contiguous():
            raise ArgumentError(f"{_TITLE}: {name} must be a contiguous buffer with one axis")
        if self.leading < max(1, self.rows):
            raise ArgumentError(f"{_TITLE}: ld{name} must be at least {max(1, self.rows)}, not {self.leading}")
        if not (self.batch and self.rows and self.columns):
            return 1, 0
        needed = (self.batch - 1) * self.stride + (self.columns - 1) * self.leading + self.rows
        if needed > buffer.numel():
            layout = f"{self.batch} matrices with stride_{name} {self.stride} and ld{name} {self.leading}"
            raise ArgumentError(f"{_TITLE}: {layout} need {needed} elements, but {name} has {buffer.numel()}")
        leading = self.leading if self.columns > 1 else self.rows
        return leading, self.stride if self.batch > 1 else leading * self.columns


def _run_gemm(
    transa: str, transb: str, m: int, n: int, k: int, alpha: float,
    a: Tensor, lda: int, stride_a: int,
    b: Tensor, ldb: int, stride_b: int,
    beta: float, c: Tensor, ldc: int, stride_c: int,
    batch_count: int,
) -> None:  # fmt: skip
    for name, other in (("a", a), ("b", b)):
        if max(c.data_ptr(), other.data_ptr()) < min(c.data_ptr() + c.nbytes, other.data_ptr() + other.nbytes):
            raise ArgumentError(f"{_TITLE}: c is overwritten, but shares memory with {name}")
    # Read by rows, each buffer holds transposes, and C' = op(B)' op(A)'.
    out = c.as_strided((batch_count, n, m), (stride_c, ldc, 1))
    if alpha and k:
        left = b.as_strided((batch_count, n, k), (stride_b, ldb, 1) if transb == "N" else (stride_b, 1, ldb))
        right = a.as_strided((batch_count, k, m), (stride_a, lda, 1) if transa == "N" else (stride_a, 1, lda))
        out.baddbmm_(left, right, beta=beta, alpha=alpha)
    elif beta:
        out.mul_(beta)
    else:
        out.zero_()


def _gemm_flops(_: str, __: str, m: int, n: int, k: int, alpha: float, *rest: Any, **___: object) -> int:
    return 2 * m * n * k * int(rest[-1]) if alpha else 0


def _bmm(x: Tensor, y: Tensor) -> Tensor:
    require_tensor("bmm: x", x, FLOATS)
    require_tensor("bmm: y", y, [x.dtype])
    require_device("bmm: y", y, x)
    if x.dim() != 3 or y.dim() != 3 or x.shape[0] != y.shape[0] or x.shape[2] != y.shape[1]:
        raise ArgumentError(f"bmm takes [batch, M, K] and [batch, K, N], not {list(x.shape)} and {list(y.shape)}")
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return torch.bmm(x, y)
    with torch.autocast(x.device.type, enabled=False):
        return torch.bmm(x, y)


_bmm_op = composite_op("bmm", "(Tensor x, Tensor y) -> Tensor", _bmm)
_gemm = custom_op(
    _TITLE,
    "(str transa, str transb, SymInt m, SymInt n, SymInt k, float alpha, Tensor a, SymInt lda, SymInt stride_a, "
    "Tensor b, SymInt ldb, SymInt stride_b, float beta, Tensor(a!) c, SymInt ldc, SymInt stride_c, "
    "SymInt batch_count) -> ()",
    _run_gemm,
    fake=lambda *_: None,
    flops=_gemm_flops,
)

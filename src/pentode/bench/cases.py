"""Every case. Those of matmuls, blocks, attention and the other operators that are not formulas are written here."""

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from pentode.bench.case import Case, Inputs, Setting
from pentode.bench.formula_cases import FORMULA_CASES
from pentode.formats import GGML_FORMATS, PACKED_FORMATS, Q4_0, Q8_0, Q8_1, BlockFormat
from pentode.ops.packed import pack

_HEADS, _HEAD_SIZE, _BUCKETS, _MAX_DISTANCE = 12, 64, 32, 128
_ROWS = 1, 32, 512  # one sequence's step, a batch's, and an encoder's pass
_ROUNDED_INPUT = 0.02  # a packed matmul may round its input to 8 bits


def _bucket(relative: Tensor, buckets: int, max_distance: int, bidirectional: bool) -> Tensor:
    count = buckets // 2 if bidirectional else buckets
    distance, exact = relative.abs() if bidirectional else (-relative).clamp(min=0), count // 2
    # The nudge keeps a logarithm that should be whole from falling short.
    far = exact + ((distance / exact).log() * ((count - exact) / math.log(max_distance / exact)) + 1e-4).long()
    bucket = torch.where(distance < exact, distance, far.clamp(max=count - 1))
    return bucket + count * (relative > 0) if bidirectional else bucket


def _bias(table: Tensor, queries: int, keys: int, max_distance: int, bidirectional: bool) -> Tensor:
    relative = torch.arange(keys, device=table.device) - torch.arange(queries, device=table.device)[:, None]
    return F.embedding(_bucket(relative, len(table), max_distance, bidirectional), table).permute(2, 0, 1)[None]


def _attention(batch: int, queries: int, s: Setting) -> Inputs:
    """PyTorch is handed a ready dense bias."""
    keys, table = s.width // 2, s.normal(_BUCKETS, _HEADS)
    q, k, v = (s.normal(batch, _HEADS, n, _HEAD_SIZE, deviation=0.4) for n in (queries, keys, keys))
    return Inputs([q, k, v, table], [q, k, v, _bias(table, queries, keys, _MAX_DISTANCE, True).contiguous()])


def _position_cases() -> Iterator[Case]:
    attend = partial(F.scaled_dot_product_attention, scale=1.0)
    for name, inputs in ("encode", lambda s: _attention(1, s.width // 2, s)), ("decode", partial(_attention, 8, 1)):
        yield Case(f"relative_attention.{name}", attend, inputs, matmul="dense", in_graph=True)
    yield Case(
        "relative_position_bias",
        _bias,
        lambda s: Inputs([s.normal(_BUCKETS, _HEADS), s.width // 2, s.width // 2, _MAX_DISTANCE, True]),
    )
    yield Case(
        "relative_position_bucket",
        _bucket,
        lambda s: Inputs([s.integers(-200, 200, s.width, s.width, dtype=torch.int64), _BUCKETS, _MAX_DISTANCE, True]),
    )


def _layer(rows: int, s: Setting) -> tuple[Tensor, Tensor]:
    """The input and the weights of a feed-forward layer, in the proportions of T5-XL and T5-XXL."""
    return s.normal(rows, s.width), s.normal(s.width * 5 // 2, s.width, deviation=s.width**-0.5)


def _packed_matmul(block_format: BlockFormat, rows: int, s: Setting) -> Inputs:
    x, weight = _layer(rows, s)
    packed = pack(weight, block_format.name)
    return Inputs([x, packed], [x, block_format.decode(packed.to_bytes()).to(s.dtype)], [x, weight])


def _block_matmul(rows: int, s: Setting) -> Inputs:
    x, weight = _layer(rows, s)
    a, b = Q8_1.encode(x), Q4_0.encode(weight)
    return Inputs([a, b, Q8_1.name, Q4_0.name], [Q8_1.decode(a).to(s.dtype), Q4_0.decode(b).to(s.dtype)], [x, weight])


def _batches(count: int, s: Setting) -> list[Tensor]:
    return [s.normal(16, s.width // 4, s.width // 4) for _ in range(count)]


def _strided_matmul(s: Setting) -> Inputs:
    """BLAS's matrices are column-major, so the factors change places."""
    x, y, out = _batches(3, s)
    batch, n, _ = x.shape
    a, b, c = ((matrices.view(-1), n, n * n) for matrices in (y, x, out))
    return Inputs(["N", "N", n, n, n, 1, *a, *b, 0, *c, batch], [y, x, out])


def _matmul_cases() -> Iterator[Case]:
    for block_format in PACKED_FORMATS.values():
        for rows in _ROWS:
            name, inputs = f"quantized_linear.{block_format}.rows{rows}", partial(_packed_matmul, block_format, rows)
            yield Case(name, F.linear, inputs, matmul="packed", in_graph=True, slack=_ROUNDED_INPUT)
    for rows in _ROWS:
        yield Case(f"ggml_gemm.q4_0.rows{rows}", F.linear, partial(_block_matmul, rows), matmul="packed", in_graph=True)
    yield Case("ggml_gemm.float", lambda a, b: a @ b.mT, lambda s: Inputs(_batches(2, s)), matmul="dense")
    yield Case("bmm", torch.bmm, lambda s: Inputs(_batches(2, s)), matmul="dense")
    yield Case(
        "gemm_strided_batched",
        lambda y, x, out: torch.bmm(x, y, out=out),
        _strided_matmul,
        in_place=True,
        matmul="dense",
    )


def _dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes.T.reshape(len(scales), -1) * scales[:, None]).view(codes.T.shape).T.to(dtype)


def _grouped(groups: int, s: Setting) -> Inputs:
    rows, columns = s.width * 3 // 2, s.width
    codes, scales = s.integers(-128, 128, rows, columns, dtype=torch.int8), torch.rand(groups, device=s.device)
    return Inputs([codes, scales, columns, rows, groups, 0, s.dtype], [codes, scales, s.dtype])


def _quantize_grouped(weight: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    runs = weight.T.reshape(groups, -1).float()
    scales = runs.abs().amax(1) / 127
    return (runs / scales[:, None]).round().to(torch.int8).view(weight.T.shape).T, scales


def _values(name: str, s: Setting) -> Inputs:
    return Inputs([s.normal(s.width, s.width), name])


def _blocks(block_format: BlockFormat, s: Setting) -> Inputs:
    """With bytes under 64, every scale is finite."""
    return Inputs([s.integers(0, 64, s.width, block_format.bytes_for(s.width), dtype=torch.uint8), block_format.name])


def _codec_cases() -> Iterator[Case]:
    encoders = {one.name: one.encode for one in (Q4_0, Q8_0, Q8_1)}
    for name in encoders:
        yield Case(f"ggml_quantize.{name}", lambda x, name: encoders[name](x), partial(_values, name))
    for name, one in GGML_FORMATS.items():
        yield Case(f"ggml_dequantize.{name}", lambda data, name: GGML_FORMATS[name].decode(data), partial(_blocks, one))
    # A group is some whole columns, a part of one, or neither.
    yield Case("dequantize.columns", _dequantize, partial(_grouped, 64))
    yield Case("dequantize.parts", _dequantize, lambda s: _grouped(12 * s.width, s))
    yield Case("dequantize.straddling", _dequantize, partial(_grouped, 96))
    # A tie may fall to either code.
    yield Case("quantize_grouped", _quantize_grouped, lambda s: Inputs([s.normal(s.width, s.width), 64]), slack=0.008)


def _row_cases() -> Iterator[Case]:
    def rows(s: Setting) -> Tensor:
        return s.normal(s.width, s.width)

    yield Case("softmax", F.softmax, lambda s: Inputs([rows(s), -1]))
    yield Case("log_softmax", F.log_softmax, lambda s: Inputs([rows(s), -1]))
    yield Case("layer_norm", F.layer_norm, lambda s: Inputs([rows(s), [s.width], *s.normal(2, s.width)]))
    yield Case(
        "cross_entropy",
        F.cross_entropy,
        lambda s: Inputs([rows(s), s.integers(0, s.width, s.width, dtype=torch.int64)]),
    )


def _small_matrices(s: Setting) -> Tensor:
    """In larger ones, a diagonal would use few of the bytes in each cache line."""
    return s.normal(s.width**2 // 16, 4, 4)


_CASES = [
    *FORMULA_CASES,
    Case(
        "rms_norm",
        lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps),
        lambda s: Inputs([s.normal(s.width, s.width), s.normal(s.width), 1e-6]),
    ),
    *_row_cases(),
    Case("matrix_diag_part", lambda x: x.diagonal(0, 1, 2).contiguous(), lambda s: Inputs([_small_matrices(s)])),
    Case(
        "matrix_set_diag",
        lambda x, diagonal: x.diagonal_scatter(diagonal, 0, 1, 2),
        lambda s: Inputs([x := _small_matrices(s), s.normal(*x.shape[:2])]),
    ),
    *_position_cases(),
    *_codec_cases(),
    *_matmul_cases(),
]
CASES = {case.name: case for case in _CASES}

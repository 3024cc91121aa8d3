"""GGML's block formats as plain bytes: to them from floats, and back."""

from math import prod

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.backends.work import Decoding, Encoding
from pentode.core.errors import ArgumentError
from pentode.core.facts import FLOATS
from pentode.formats import BLOCK, GGML_FORMATS, Q4_0, Q8_0, Q8_1, named_format
from pentode.kernels.replays import replayed
from pentode.ops.checks import require_tensor
from pentode.ops.operator import custom_op

_ENCODERS = {block_format.name: block_format for block_format in (Q4_0, Q8_0, Q8_1)}


@replayed
def ggml_quantize(x: Tensor, qtype: str) -> Tensor:
    """Finite floats [..., K] as blocks of Q4_0, Q8_0 or Q8_1 along the last axis, byte for byte as GGML makes them."""
    require_tensor("ggml_quantize: x", x, FLOATS)
    block_format = named_format(qtype, _ENCODERS, "ggml_quantize")
    require_blocks("ggml_quantize: x", x, BLOCK, "values")
    return _quantize(x.detach(), block_format.name)


@replayed
def ggml_dequantize(data: Tensor, qtype: str) -> Tensor:
    """uint8 blocks along the last axis, as float32 [..., K]."""
    require_tensor("ggml_dequantize: data", data, [torch.uint8])
    block_format = named_format(qtype, GGML_FORMATS, "ggml_dequantize")
    require_blocks("ggml_dequantize: data", data, block_format.block_bytes, "bytes")
    return _dequantize(data, block_format.name)


def require_blocks(what: str, x: Tensor, size: int, unit: str) -> None:
    if not x.dim() or x.shape[-1] % size:
        raise ArgumentError(f"{what} is {list(x.shape)}, but its last axis must be whole blocks of {size} {unit}")


def with_even_rows(data: Tensor) -> Tensor:
    """Kernels read a block's float16 fields whole."""
    is_even = data.data_ptr() % 2 == 0 and not any(stride % 2 for stride in data.stride()[:-1])
    return data if is_even and data.stride(-1) == 1 else data.clone(memory_format=torch.contiguous_format)


def _quantized_shape(x: Tensor, qtype: str) -> tuple[int, ...]:
    return *x.shape[:-1], _ENCODERS[qtype].bytes_for(x.shape[-1])


def _run_quantize(x: Tensor, qtype: str) -> Tensor:
    backend, block_format = backend_for(x.device), _ENCODERS[qtype]
    out = backend.result(_quantized_shape(x, qtype), torch.uint8)
    if out.numel():
        backend.perform(Encoding(x.contiguous().view(-1, BLOCK), out.view(-1, block_format.block_bytes), block_format))
    return out


def _run_dequantize(data: Tensor, qtype: str) -> Tensor:
    backend, block_format = backend_for(data.device), GGML_FORMATS[qtype]
    out = backend.result(block_format.decoded_shape(data.shape), torch.float32)
    if out.numel():
        blocks = with_even_rows(data.contiguous().view(-1, block_format.block_bytes))
        backend.perform(Decoding(blocks, out.view(-1, block_format.values), block_format))
    return out


_quantize = custom_op(
    "ggml_quantize",
    "(Tensor x, str qtype) -> Tensor",
    _run_quantize,
    fake=lambda x, qtype: x.new_empty(_quantized_shape(x, qtype), dtype=torch.uint8),
    flops=lambda x, qtype, out_shape: 2 * prod(x),  # a comparison and a product for each value
)
_dequantize = custom_op(
    "ggml_dequantize",
    "(Tensor data, str qtype) -> Tensor",
    _run_dequantize,
    fake=lambda data, qtype: data.new_empty(GGML_FORMATS[qtype].decoded_shape(data.shape), dtype=torch.float32),
    flops=lambda data, qtype, out_shape: prod(out_shape),
)

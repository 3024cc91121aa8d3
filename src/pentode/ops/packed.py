"""Weights that stay packed, in the one layout that their device's kernels read."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.core.facts import FLOATS, dtype_name, require_float
from pentode.core.torch_private import (
    aten_to_copy,
    make_wrapper_subclass,
    no_subclass_torch_function,
    return_and_correct_aliasing,
)
from pentode.formats import BLOCK, PACKED_FORMATS, WritableFormat, named_format
from pentode.ir.plan import Matrix
from pentode.kernels.replays import replayed
from pentode.ops import packed_kernels
from pentode.ops.checks import plain, require_device, require_tensor
from pentode.ops.ggml import ggml_quantize, require_blocks
from pentode.ops.grouped import grouped_blocks, quantize_grouped

STORED_VERSION = 1

aten = torch.ops.aten
# For the operators that these are the likeliest callers of.
_CURES = {"split": ", or give it to FSDP2 in ignored_params", "view": ", or give DDP init_sync=False"}


class PackedTensor(Tensor):
    """A quantized matrix [out_features, in_features] that passes for a float one. Make it with `pentode.pack`.

    It can be moved, copied, saved, made a parameter and given to `torch.nn.functional.linear`. It is never trained.
    """

    format: str
    _laid_out: Tensor
    _sizes: tuple[int, int]  # its shape, which would take microseconds to ask for

    @staticmethod
    def __new__(cls, laid_out: Tensor, format: str, sizes: tuple[int, int], dtype: torch.dtype) -> "PackedTensor":
        return make_wrapper_subclass(cls, sizes, dtype=dtype, device=laid_out.device)

    def __init__(self, laid_out: Tensor, format: str, sizes: tuple[int, int], dtype: torch.dtype) -> None:
        self._laid_out, self.format, self._sizes = laid_out, format, sizes

    @staticmethod
    def from_bytes(data: Tensor, format: str, dtype: torch.dtype = torch.float32) -> "PackedTensor":
        """From rows of canonical blocks, as `to_bytes`, `ggml_quantize` or a GGUF file gives them."""
        title = "PackedTensor.from_bytes"
        require_tensor(f"{title}: data", data, [torch.uint8])
        require_float(f"{title}: dtype", dtype)
        block_format = named_format(format, PACKED_FORMATS, title)
        _require_matrix(f"{title}: data", data, block_format.block_bytes, "bytes")
        sizes = len(data), block_format.values_in(data.shape[1])
        if _has_values(data):
            is_aligned = data.is_contiguous() and data.storage_offset() % block_format.scale_dtype.itemsize == 0
            canonical = data if is_aligned else data.clone(memory_format=torch.contiguous_format)
            data = backend_for(data.device).lay_out(canonical, block_format).data
        return PackedTensor(data, block_format.name, sizes, dtype)

    @staticmethod
    def from_grouped(
        input: Tensor, qscale: Tensor, groups: int, merge_count: int = 0, dtype: torch.dtype = torch.float32
    ) -> "PackedTensor":
        """The transpose of what `ops.dequantize` makes of these, in the format "int8", with nothing lost."""
        title = "PackedTensor.from_grouped"
        groups, merge_count = plain(f"{title}: groups", groups, int), plain(f"{title}: merge_count", merge_count, int)
        blocks = grouped_blocks(title, input, qscale, groups, merge_count)
        return PackedTensor.from_bytes(blocks, "int8", dtype)

    def to_bytes(self) -> Tensor:
        """uint8 [out_features, bytes]: the canonical blocks, which are the same on every device."""
        if not _has_values(self._laid_out):
            return self._laid_out
        return backend_for(self.device).canonical(Matrix(*self._sizes, PACKED_FORMATS[self.format], self._laid_out))

    def dequantize(self) -> Tensor:
        """Its values, in its dtype."""
        return packed_kernels.unpack(self._laid_out, self.format, *self._sizes, self.dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedTensor({self.format}, {list(self._sizes)}, {dtype_name(self.dtype)}, on {self.device})"

    def share_memory_(self) -> "PackedTensor":
        self._laid_out.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self._laid_out.is_shared())

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        """Tensor's own operators would swallow the error, and Python would then compare identities."""
        raise ArgumentTypeError("a PackedTensor has no arithmetic and no elements: call its dequantize() first")

    __add__ = __radd__ = __iadd__ = __sub__ = __rsub__ = __isub__ = __matmul__ = __rmatmul__ = _refuse
    __mul__ = __rmul__ = __imul__ = __truediv__ = __rtruediv__ = __itruediv__ = __pow__ = __rpow__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    numpy = tolist = apply_ = map_ = map2_ = __dlpack__ = _refuse  # these would read its memory without asking
    __hash__ = Tensor.__hash__

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return restore, (STORED_VERSION, self.to_bytes(), self.format, self.dtype, is_parameter)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_laid_out"], (self.format, self._sizes, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *_: object) -> "PackedTensor":
        return PackedTensor(inner["_laid_out"], *context)

    def _stable_hash_for_caching(self) -> str:
        """All that a compiled graph depends on."""
        return f"{self!r} in {list(self._laid_out.shape)}, {self.requires_grad}"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear:
            return linear(*args, **(kwargs or {}))
        with no_subclass_torch_function():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _OPERATIONS:
            return return_and_correct_aliasing(func, args, kwargs, _OPERATIONS[func](*args, **kwargs))
        if func is aten.is_pinned.default:  # which torch.distributed.checkpoint asks
            return False
        if (result := func.decompose(*args, **kwargs)) is NotImplemented:
            name = func.overloadpacket.__name__
            raise ArgumentTypeError(f"a PackedTensor has no {name}: call its dequantize() first{_CURES.get(name, '')}")
        return result


def pack(tensor: Tensor, format: str, *, groups: int | None = None, merge_count: int = 0) -> PackedTensor:
    """Quantize a linear layer's weight [out_features, in_features] to "q4_0", "q8_0" or "int8".

    For "int8", `groups` and `merge_count` are those of `ops.quantize_grouped(tensor.T, ...)`: by default, a row each.
    A weight that would not come back finite is refused.
    """
    if isinstance(tensor, PackedTensor):
        raise ArgumentTypeError(f"pack: the tensor is already packed, as {tensor.format}: pack its dequantize()")
    require_tensor("pack: tensor", tensor, FLOATS)
    name = named_format(format, PACKED_FORMATS, "pack").name
    _require_matrix("pack: tensor", tensor, BLOCK, "values")
    merge_count = plain("pack: merge_count", merge_count, int)
    if name == "int8":
        groups = len(tensor) if groups is None else plain("pack: groups", groups, int)
        data = grouped_blocks("pack", *quantize_grouped(tensor.T, groups, merge_count), groups, merge_count)
    elif groups is not None or merge_count:
        raise ArgumentError(f"pack: groups and merge_count are for 'int8'. In {name}, each block has its own scale.")
    else:
        data = ggml_quantize(tensor, name)
    if _has_values(data) and not _decodes_finite(data, PACKED_FORMATS[name], tensor.dtype):
        raise ArgumentError(
            f"pack: tensor holds NaN, infinity or values too large for {name} in {dtype_name(tensor.dtype)}"
        )
    return PackedTensor.from_bytes(data, name, tensor.dtype)


def quantized_linear(x: Tensor, weight: PackedTensor) -> Tensor:
    """x @ weight.T, in x's dtype or autocast's. It has x's gradient, and may round x to 8-bit blocks."""
    if not isinstance(weight, PackedTensor):
        raise ArgumentTypeError(f"quantized_linear: weight must be PackedTensor, not {type(weight).__name__}")
    if (kind := weight._laid_out.device.type) != "meta" and torch.is_autocast_enabled(kind):
        require_tensor("quantized_linear: x", x, FLOATS)
        x = x.to(torch.get_autocast_dtype(kind))
    return _multiply(x, weight._laid_out, weight.format, *weight._sizes)


@replayed
def _multiply(x: Tensor, laid_out: Tensor, format: str, out_features: int, columns: int) -> Tensor:
    require_tensor("quantized_linear: x", x, FLOATS)
    require_device("quantized_linear: x", x, laid_out)
    if not x.dim() or x.shape[-1] != columns:
        raise ArgumentError(f"quantized_linear: x is {list(x.shape)}, but the weight has {columns} columns")
    return packed_kernels.multiply(x, laid_out, format, out_features)


def linear(input: Tensor, weight: PackedTensor, bias: Tensor | None = None) -> Tensor:
    product = quantized_linear(input, weight)
    return product if bias is None else product + bias.to(product.dtype)


def restore(version: int, data: Tensor, format: str, dtype: torch.dtype, is_parameter: bool) -> Tensor:
    """Pickles name this function, so it must stay where it is."""
    if version > STORED_VERSION:
        raise ArgumentError(f"this PackedTensor was saved in version {version} of its form: upgrade Pentode")
    return _frozen(PackedTensor.from_bytes(data, format, dtype), is_parameter)


def _frozen(packed: PackedTensor, is_parameter: bool) -> Tensor:
    return torch.nn.Parameter(packed, requires_grad=False) if is_parameter else packed


def _send(x: PackedTensor) -> Any:
    """Another process shares the layout's own memory. A temporary of `to_bytes` would be gone before it arrived."""
    return _receive, (x._laid_out, x.format, x._sizes, x.dtype, isinstance(x, torch.nn.Parameter))


def _receive(laid_out: Tensor, format: str, sizes: tuple[int, int], dtype: torch.dtype, is_parameter: bool) -> Tensor:
    return _frozen(PackedTensor(laid_out, format, sizes, dtype), is_parameter)


torch.serialization.add_safe_globals([restore])
ForkingPickler.register(PackedTensor, _send)


def _require_matrix(what: str, x: Tensor, block_size: int, unit: str) -> None:
    if x.dim() != 2:
        raise ArgumentError(f"{what} must be a matrix, not {list(x.shape)}")
    require_blocks(what, x, block_size, unit)


def _has_values(data: Tensor) -> bool:
    """Without any, the canonical form stands for the layout."""
    return not data.is_meta and data.numel() > 0


def _decodes_finite(data: Tensor, block_format: WritableFormat, dtype: torch.dtype) -> bool:
    """The block with the largest scale answers for all. Rounding leaves a NaN in the scale, and `argmax` picks it."""
    blocks = data.view(-1, block_format.block_bytes)
    largest = blocks[int(block_format.split(blocks)[0].abs().argmax())]
    return bool(block_format.decode(largest.cpu()).to(dtype).isfinite().all())


def _like(x: PackedTensor, laid_out: Tensor, dtype: torch.dtype | None = None) -> PackedTensor:
    require_float("a PackedTensor's dtype", dtype or x.dtype)
    return PackedTensor(laid_out, x.format, x._sizes, dtype or x.dtype)


def _alias(x: PackedTensor) -> PackedTensor:
    with torch.inference_mode(x.is_inference()):  # a view must be of the same kind as its base
        return _like(x, x._laid_out)


def _empty_like(x: PackedTensor, dtype: Any = None, device: Any = None, **_: object) -> PackedTensor:
    row_bytes = PACKED_FORMATS[x.format].bytes_for(x._sizes[1])
    data = torch.zeros(x._sizes[0], row_bytes, dtype=torch.uint8, device=device or x.device)
    return PackedTensor.from_bytes(data, x.format, dtype or x.dtype)


def _to_copy(x: PackedTensor, dtype: Any = None, device: Any = None, **_: object) -> PackedTensor:
    if device is None or device == x.device:
        return _like(x, x._laid_out.clone(), dtype)
    if device.type == "meta":
        return _empty_like(x, dtype, device)
    return PackedTensor.from_bytes(x.to_bytes().to(device), x.format, dtype or x.dtype)


def _copy_(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if isinstance(source, PackedTensor) and not isinstance(x, PackedTensor) and x.dtype in FLOATS:
        return x.copy_(_like(source, source._laid_out, x.dtype).dequantize())  # as when a float model loads it
    is_alike = isinstance(x, PackedTensor) and isinstance(source, PackedTensor) and x.format == source.format
    if not is_alike or x.shape != source.shape:
        raise ArgumentTypeError("copy_ takes a PackedTensor only to floats, or to another of its format and shape")
    x._laid_out.copy_(source.to(x.device)._laid_out)  # type: ignore[attr-defined]
    return x


_OPERATIONS: dict[Any, Callable[..., Tensor]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.clone.default: _to_copy,
    aten_to_copy: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy_,
}

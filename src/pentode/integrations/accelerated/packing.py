"""Frozen linear layers in packed form, which transformers, PEFT and DDP still take for float ones."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch.nn.functional import linear

from pentode.core.errors import ArgumentError, ModelError
from pentode.core.facts import FLOATS
from pentode.core.torch_private import COMPILED_MODULE, DDP_IGNORES, save_own_state, submodules
from pentode.formats import BLOCK, PACKED_FORMATS, named_format
from pentode.nn.linear import QuantizedLinear
from pentode.ops.packed import PackedTensor, pack
from pentode.ops.packed_kernels import unpack

_MATRICES = "q", "k", "v", "o", "wi", "wi_0", "wi_1", "wo"
# By torch.compile, and by PEFT.
_WRAPPED_AS = [
    compiled + adapted
    for compiled in ("", f"{COMPILED_MODULE}.")
    for adapted in ("", "base_model.", "base_model.model.")
]


class PackedLinear(QuantizedLinear):
    """Its `state_dict` holds the packed tensor, which has a float weight's shape and dtype. It loads floats too."""

    def forward(self, input: Tensor) -> Tensor:
        if self.weight.requires_grad and torch.is_grad_enabled():
            cure = "keep it frozen, or choose what trains, as with PEFT, before calling accelerate with quant"
            raise ModelError(f"a packed weight requires a gradient, but cannot be trained: {cure}")
        if not self.training or input.dtype not in FLOATS or input.is_meta:
            return super().forward(input)
        weight, kind = self.weight, input.device.type
        x = input.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else input
        out: Tensor = _ExpandedMatmul.apply(x, weight._laid_out, weight.format, weight._sizes)
        return out if self.bias is None else out + self.bias.to(out.dtype)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        save_own_state(self, destination, prefix, keep_vars)

    def _loaded(self, stored: Any, keeps_device: bool) -> PackedTensor:
        own = self.weight
        if isinstance(stored, PackedTensor) and stored.format != own.format:
            stored = stored.to(torch.float32).dequantize()
        if type(stored) in (Tensor, torch.nn.Parameter) and stored.is_floating_point():
            if stored.shape != own.shape:
                raise ArgumentError(f"this layer's weight is {list(own.shape)}, not {list(stored.shape)}")
            stored = pack(stored if keeps_device else stored.to(own.device), own.format)
        return super()._loaded(stored, keeps_device)


class _ExpandedMatmul(torch.autograd.Function):
    """For training. `quantized_linear` may round its input to 8 bits, which moves gradients by several per cent."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, laid_out: Tensor, format: str, sizes: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(laid_out)  # and not the expanded weight
        ctx.format, ctx.width = format, sizes[1]
        return linear(x, unpack(laid_out, format, *sizes, x.dtype))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = torch.ops.pentode.quantized_linear_backward(grad_output, *ctx.saved_tensors, ctx.format, ctx.width)
        return grad_x, None, None, None


def packed_layers(parents: Iterable[Module], quant: str) -> list[tuple[Module, str, Module]]:
    """For each layer to be packed: its parent, its name there, and what is to take its place."""
    format = named_format(quant, PACKED_FORMATS, "accelerate").name
    places = [_innermost(parent, name) for parent in parents for name in _MATRICES if name in submodules(parent)]
    layers = [(parent, name, layer) for parent, name in places if isinstance(layer := getattr(parent, name), Linear)]
    chosen = [place for place in layers if not place[2].weight.requires_grad] or layers
    for _, name, layer in chosen:
        weight = layer.weight
        if isinstance(weight, PackedTensor) and weight.format != format:
            raise ModelError(f"accelerate: the model is already packed, as {weight.format}")
        if not isinstance(weight, PackedTensor) and (type(weight) is not torch.nn.Parameter or weight.is_meta):
            raise ModelError(
                f"accelerate: {name} is offloaded, sharded or quantized, and only plain weights are packed"
            )
    fitting = [place for place in chosen if place[2].in_features % BLOCK == 0]
    if not fitting:
        raise ModelError(f"accelerate: no frozen layer can be packed, since none has rows of whole blocks of {BLOCK}")
    return [
        (parent, name, PackedLinear.from_linear(layer, format))
        for parent, name, layer in fitting
        if not isinstance(layer.weight, PackedTensor)
    ]


def _innermost(parent: Any, name: str) -> tuple[Module, str]:
    """Inside any of PEFT's adapters."""
    layer = getattr(parent, name)
    return _innermost(layer, "base_layer") if "base_layer" in submodules(layer) else (parent, name)


def save_pretrained(model: Any, stock: Any, state_dict: Any = None, **given: Any) -> Any:
    """Packed weights are saved as the floats that they stand for, so the checkpoint is an ordinary one."""
    if _packed_names(model):
        state = model.state_dict() if state_dict is None else state_dict
        state_dict = {name: x.dequantize().cpu() if isinstance(x, PackedTensor) else x for name, x in state.items()}
    return stock(model, state_dict=state_dict, **given)


def ignored_by_ddp(model: Any) -> list[str]:
    """DDP would broadcast them, though every rank has packed the same checkpoint. It asks the outermost module."""
    names = [prefix + name for name in _packed_names(model) for prefix in _WRAPPED_AS]
    return [*vars(model).get(DDP_IGNORES, ()), *names]


def ignore_in_ddp(model: Any, names: Iterable[str]) -> None:
    vars(model)[DDP_IGNORES] = names


def _packed_names(model: Module) -> list[str]:
    return [name for name, weight in model.named_parameters() if isinstance(weight, PackedTensor)]

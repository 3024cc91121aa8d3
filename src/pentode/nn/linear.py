"""A linear layer over packed weights."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from pentode.core.errors import ArgumentError, PentodeError
from pentode.formats import BLOCK
from pentode.ops.checks import plain, require_type
from pentode.ops.packed import STORED_VERSION, PackedTensor, linear, pack


class QuantizedLinear(torch.nn.Linear):
    """A `torch.nn.Linear` whose weight is a frozen `PackedTensor`. Gradients reach its input and its bias.

    Its `state_dict` holds the weight as plain uint8 blocks, which load on any device.
    """

    _version = STORED_VERSION
    weight: Any  # a PackedTensor that is a Parameter

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "q4_0",
    ) -> None:
        in_features = plain("QuantizedLinear: in_features", in_features, int)
        out_features = plain("QuantizedLinear: out_features", out_features, int)
        if in_features % BLOCK or min(in_features, out_features) < 1:
            sizes = f"{in_features} and {out_features}"
            raise ArgumentError(
                f"QuantizedLinear: sizes must be above 0, and in_features a multiple of {BLOCK}: {sizes}"
            )
        super().__init__(in_features, out_features, bias, device, dtype)
        self.weight = Parameter(pack(self.weight, format), requires_grad=False)

    @classmethod
    def from_linear(cls, layer: torch.nn.Linear, format: str = "q4_0", **grouping: int) -> "QuantizedLinear":
        """With the layer's weight packed as by `pentode.pack`, and its bias shared."""
        require_type("QuantizedLinear.from_linear: layer", layer, torch.nn.Linear)
        packed = pack(layer.weight, format, **grouping)
        made = cls(layer.in_features, layer.out_features, device="meta").train(layer.training)
        made.weight, made.bias = Parameter(packed, requires_grad=False), layer.bias
        return made

    def reset_parameters(self) -> None:
        if not isinstance(self.weight, PackedTensor):
            return super().reset_parameters()
        has_bias = self.bias is not None
        sizes = self.in_features, self.out_features
        fresh = QuantizedLinear(*sizes, has_bias, self.weight.device, self.weight.dtype, format=self.weight.format)
        self.load_state_dict(fresh.state_dict())
        return None

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.weight.format}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            destination[f"{prefix}weight"] = self.weight.to_bytes()

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        key, errors = f"{prefix}weight", rest[-1]
        try:
            if metadata.get("version", STORED_VERSION) > STORED_VERSION:
                raise ArgumentError("it was saved by a later release: upgrade Pentode")
            if key in state:
                state = {**state, key: self._loaded(state[key], metadata.get("assign_to_params_buffers", False))}
        except PentodeError as error:
            errors.append(f"{key}: {error}")
        else:
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _loaded(self, stored: Any, keeps_device: bool) -> PackedTensor:
        own, shape = self.weight, self.weight.to("meta").to_bytes().shape
        if isinstance(stored, PackedTensor) and stored.format == own.format:
            stored = stored.to_bytes()
        if not isinstance(stored, Tensor) or stored.dtype != torch.uint8:
            raise ArgumentError(f"it must be {own.format} blocks. To quantize floats, use QuantizedLinear.from_linear.")
        if stored.shape != shape:
            raise ArgumentError(f"{own.format} blocks for this layer are {list(shape)}, not {list(stored.shape)}")
        return PackedTensor.from_bytes(stored if keeps_device else stored.to(own.device), own.format, own.dtype)

"""Float8 weights, and the scales that ComfyUI's files keep beside them."""

import math
from collections.abc import Mapping

from torch import Tensor

from pentode.core.errors import ModelError
from pentode.formats.float8 import FLOAT8_FORMATS
from pentode.runtime.files.stored import Float8, Stored

_WEIGHT_SCALES = "scale_weight", "weight_scale"
_FOR_FLOAT8_ARITHMETIC = "scale_input", "input_scale", "comfy_quant"  # Pentode's is wider, and needs none
_MARKER = "scaled_fp8"
_TABLES = "shared", "embed", "attention_bias"  # which a scaled file may leave unscaled


def with_scales(tensors: Mapping[str, Tensor], where: str) -> dict[str, Stored]:
    """A float8 weight's scale is one number, and a wider weight's is 1. Any other stays as it is, to be refused."""
    weights: dict[str, Stored] = {name: x for name, x in tensors.items() if name != _MARKER}
    is_scaled = any(name.endswith(_WEIGHT_SCALES) for name in tensors)
    for name, data in tensors.items():
        if not name.endswith(".weight"):
            continue
        layer, is_float8 = name.removesuffix("weight"), data.dtype in FLOAT8_FORMATS
        found = [layer + end for end in _WEIGHT_SCALES if layer + end in tensors]
        has_scale = len(found) == 1 and tensors[found[0]].numel() == 1 and tensors[found[0]].is_floating_point()
        scale = float(tensors[found[0]]) if has_scale else 1.0
        if not is_float8 and scale != 1:
            continue
        if has_scale:
            del weights[found[0]]
        is_matrix = data.dim() == 2 and not any(word in name for word in _TABLES)
        is_lost = is_float8 and is_scaled and is_matrix and not found
        if is_lost or not math.isfinite(scale):
            raise ModelError(f"{where}: the scale of {name} is missing or not finite")
        for end in _FOR_FLOAT8_ARITHMETIC:
            weights.pop(layer + end, None)
        weights[name] = Float8(data, scale) if is_float8 else data
    return weights

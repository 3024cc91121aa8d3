"""A residual sublayer as one node, when its modules are plain enough to be bypassed.

Otherwise it runs as transformers wrote it, and its modules still use Pentode's kernels.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from pentode.core.facts import FLOATS
from pentode.core.torch_private import submodules
from pentode.integrations.accelerated.bypass import (
    Forward,
    activation_of,
    is_bare,
    is_patched,
    linear_of,
    matmul_dtype,
    rate_of,
)
from pentode.integrations.accelerated.layers import AttentionCall
from pentode.integrations.accelerated.stack import HIDDEN_KEYS
from pentode.kernels.call import is_watched
from pentode.ops.sublayers import forms, sublayer

_STORED = (*FLOATS, torch.uint8)


def attention(module: Any, stock: Forward, hidden_states: Tensor, **given: Any) -> Any:
    if HIDDEN_KEYS in given:
        parts = submodules(module)
        layer = parts["SelfAttention" if "SelfAttention" in parts else "EncDecAttention"]
        if found := _operands(module, layer, "qkvo", hidden_states):
            (residual, tensors), call = found, AttentionCall(layer, hidden_states, given)
            others = call.hidden_keys, call.table, call.memory
            if _are_plain([x for x in others if x is not None]):
                form = forms.Attention(residual, call.settings, call.heads)
                return call.results(sublayer(form, *others, *tensors))
    return stock(module, hidden_states, **given)


def feed_forward(module: Any, stock: Forward, hidden_states: Tensor) -> Any:
    if is_patched(layer := submodules(module)["DenseReluDense"]):
        parts = submodules(layer)
        names = ("wi_0", "wi_1", "wo") if "wi_0" in parts else ("wi", "wo")
        activation, rate = activation_of(parts.get("act")), rate_of(parts["dropout"])
        if activation and rate is not None and (found := _operands(module, layer, names, hidden_states)):
            return sublayer(forms.FeedForward(found[0], activation, rate), *found[1])
    return stock(module, hidden_states)


def _operands(module: Any, layer: Any, names: Iterable[str], x: Tensor) -> tuple[forms.Residual, list[Tensor]] | None:
    """With x and the tensors of the norm and of the named layers, if none of the modules needs to be called."""
    outer, inner = submodules(module), submodules(layer)
    norm, rate = outer["layer_norm"], rate_of(outer["dropout"])
    if rate is None or not (is_patched(layer) and is_patched(norm) and is_bare(layer) and is_bare(norm)):
        return None
    linears, tensors = [], [x, norm.weight]
    for name in names:
        if (found := linear_of(inner[name])) is None:
            return None
        linears.append(found.form)
        tensors += found.tensors
        last_dtype = found.dtype
    if x.dim() != 3 or not _are_plain(tensors):
        return None
    dtype = matmul_dtype(tensors[1].dtype, x.device)
    last_dtype = torch.float32 if dtype == torch.float16 else matmul_dtype(last_dtype, x.device)  # see widening.py
    return forms.Residual(norm.variance_epsilon, rate, tuple(linears), dtype, last_dtype), tensors


def _are_plain(tensors: list[Tensor]) -> bool:
    """A tensor whose memory FSDP2 has freed has no address."""
    if is_dynamo_compiling():
        return all(type(x) in (Tensor, Parameter) and x.dtype in _STORED and x.numel() > 0 for x in tensors)
    return not is_watched(tensors) and all(x.dtype in _STORED and x.data_ptr() and x.numel() for x in tensors)

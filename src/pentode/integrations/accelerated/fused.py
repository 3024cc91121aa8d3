"""A residual sublayer as one node, when its modules are plain enough to be bypassed.

Otherwise it runs as transformers wrote it, and its modules still use Pentode's kernels.
"""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from pentode.core.facts import FLOATS
from pentode.integrations.accelerated.bypass import (
    Forward,
    activation_of,
    is_bare,
    is_patched,
    product_dtype,
    rate_of,
    weights_of,
)
from pentode.integrations.accelerated.layers import AttentionCall
from pentode.integrations.accelerated.stack import HIDDEN_KEYS
from pentode.kernels.call import is_watched
from pentode.ops.sublayers import Residual, attention_sublayer, feed_forward_sublayer


def self_attention(sublayer: Any, stock: Forward, hidden_states: Tensor, **given: Any) -> Any:
    return _attend(sublayer, sublayer.SelfAttention, hidden_states, given) or stock(sublayer, hidden_states, **given)


def cross_attention(sublayer: Any, stock: Forward, hidden_states: Tensor, **given: Any) -> Any:
    return _attend(sublayer, sublayer.EncDecAttention, hidden_states, given) or stock(sublayer, hidden_states, **given)


def feed_forward(sublayer: Any, stock: Forward, hidden_states: Tensor) -> Any:
    layer = sublayer.DenseReluDense
    if not is_compiling() and is_patched(layer):
        names = ("wi_0", "wi_1", "wo") if "wi_0" in layer._modules else ("wi", "wo")
        activation, rate = activation_of(layer.act), rate_of(layer.dropout)
        if activation and rate is not None and (found := _operands(sublayer, layer, names, hidden_states)):
            return feed_forward_sublayer(found[0], activation, rate, *found[1])
    return stock(sublayer, hidden_states)


def _attend(sublayer: Any, layer: Any, x: Tensor, given: dict[str, Any]) -> Any:
    if is_compiling() or HIDDEN_KEYS not in given or not is_patched(layer):
        return None
    if not (found := _operands(sublayer, layer, "qkvo", x)):
        return None
    (residual, tensors), call = found, AttentionCall(layer, x, given)
    others = call.hidden_keys, call.table, call.memory
    if not _are_plain([tensor for tensor in others if tensor is not None]):
        return None
    residual = residual._replace(last_dtype=residual.first_dtype)
    return call.results(attention_sublayer(residual, call.settings, call.heads, *others, *tensors))


def _operands(sublayer: Any, layer: Any, names: Any, x: Tensor) -> tuple[Residual, list[Tensor]] | None:
    """The input, the norm's weight and those of the named layers, if none of the modules needs to be called."""
    norm, rate = sublayer.layer_norm, rate_of(sublayer.dropout)
    if rate is None or not (is_patched(norm) and is_bare(norm) and is_bare(layer)):
        return None
    if (weights := weights_of([layer._modules[name] for name in names])) is None:
        return None
    tensors = [x, gain := norm.weight, *weights]
    if not (_are_plain(tensors) and x.dim() == 3 and gain.shape == x.shape[2:] and gain.device == x.device):
        return None
    return Residual(norm.variance_epsilon, rate, product_dtype(weights[0]), product_dtype(weights[-1])), tensors


def _are_plain(tensors: list[Tensor]) -> bool:
    """An empty tensor has no address, nor has one whose memory FSDP2 has freed."""
    return not is_watched(tensors) and all(x.dtype in FLOATS and x.data_ptr() and x.numel() for x in tensors)

"""A residual sublayer as one node, when its modules are plain enough to be bypassed.

Otherwise it runs as transformers wrote it, and its modules still use Pentode's kernels. This is most of what the host
does in a forward pass, so it reads `_modules`, which is much quicker than `Module.__getattr__`.
"""

from collections.abc import Iterable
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
from pentode.ops.sublayer_passes import AttentionForm, FeedForwardForm, Residual
from pentode.ops.sublayers import attention_sublayer, feed_forward_sublayer


def attention(sublayer: Any, stock: Forward, hidden_states: Tensor, **given: Any) -> Any:
    if not is_compiling() and HIDDEN_KEYS in given:
        layer = sublayer._modules["SelfAttention" if "SelfAttention" in sublayer._modules else "EncDecAttention"]
        if found := _operands(sublayer, layer, "qkvo", hidden_states):
            (residual, tensors), call = found, AttentionCall(layer, hidden_states, given)
            others = call.hidden_keys, call.table, call.memory
            if residual.first_dtype == residual.last_dtype and _are_plain([x for x in others if x is not None]):
                form = AttentionForm(residual, call.settings, call.heads)
                return call.results(attention_sublayer(form, *others, *tensors))
    return stock(sublayer, hidden_states, **given)


def feed_forward(sublayer: Any, stock: Forward, hidden_states: Tensor) -> Any:
    if not is_compiling():
        layer = sublayer._modules["DenseReluDense"]
        names = ("wi_0", "wi_1", "wo") if "wi_0" in layer._modules else ("wi", "wo")
        if found := _operands(sublayer, layer, names, hidden_states):
            activation, rate = activation_of(layer._modules.get("act")), rate_of(layer._modules["dropout"])
            if activation and rate is not None:
                return feed_forward_sublayer(FeedForwardForm(found[0], activation, rate), *found[1])
    return stock(sublayer, hidden_states)


def _operands(sublayer: Any, layer: Any, names: Iterable[str], x: Tensor) -> tuple[Residual, list[Tensor]] | None:
    """The input, the norm's weight and those of the named layers, if none of the modules needs to be called."""
    norm, rate = sublayer._modules["layer_norm"], rate_of(sublayer._modules["dropout"])
    if rate is None or not (is_patched(layer) and is_patched(norm) and is_bare(layer) and is_bare(norm)):
        return None
    if (weights := weights_of([layer._modules[name] for name in names])) is None:
        return None
    if x.dim() != 3 or not _are_plain(tensors := [x, norm.weight, *weights]):
        return None
    return Residual(norm.variance_epsilon, rate, product_dtype(weights[0]), product_dtype(weights[-1])), tensors


def _are_plain(tensors: list[Tensor]) -> bool:
    """A tensor whose memory FSDP2 has freed has no address."""
    return not is_watched(tensors) and all(x.dtype in FLOATS and x.data_ptr() and x.numel() for x in tensors)

"""Attention, the feed-forward layers and the norm, each on its own kernels.

They call their linear layers, so those may be anything: LoRA's, packed, or sharded.
"""

from typing import Any

import torch
from torch import Tensor

from pentode.core.errors import ModelError
from pentode.core.facts import FLOATS
from pentode.integrations.accelerated.bypass import Forward, activation_of, matmul_dtype, rate_of
from pentode.integrations.accelerated.notices import say_once
from pentode.integrations.accelerated.stack import HIDDEN_KEYS
from pentode.integrations.accelerated.widening import WidenedAttention, call_in_float32
from pentode.ops.activation import activate
from pentode.ops.attention import LEAST_SCALE, Settings, attend, check_tensors
from pentode.ops.norm import rms_norm


class AttentionCall:
    """What a call of an attention layer, or of its sublayer, asks for."""

    def __init__(self, layer: Any, x: Tensor, given: dict[str, Any]) -> None:
        self.memory = given.get("key_value_states", given.get("encoder_hidden_states"))
        self.heads, is_causal = layer.n_heads, layer.is_decoder and self.memory is None
        hidden = given[HIDDEN_KEYS][0 if self.memory is None else 1]
        if hidden is not None and hidden.shape != (x if self.memory is None else self.memory).shape[:2]:
            raise ModelError(f"an attention layer's keys no longer match their mask of {list(hidden.shape)}")
        self.hidden_keys = None if hidden is None else hidden.to(x.device, torch.float32)  # FSDP2 may have cast it
        # In T5 and mT5 the first layer has the table, and hands it on in place of the dense bias. In UMT5 each has one.
        self._hands_on, self.table = "position_bias" in given, given.get("position_bias")
        if self.table is None and layer.has_relative_attention_bias:
            buckets = torch.arange(layer.relative_attention_num_buckets, device=x.device)
            self.table = layer.relative_attention_bias(buckets)
        if self.table is not None:
            if self.table.shape[1:] != (self.heads,):
                raise ModelError(f"an attention layer needs a table of biases for its {self.heads} heads")
            self.table = self.table.to(x.device, torch.float32)  # in which its gradient adds up over the layers
        rate, scale = float(layer.dropout) if layer.training else 0.0, float(layer.scaling)
        if not scale >= LEAST_SCALE:
            raise ModelError(f"an attention layer's scaling must be at least {LEAST_SCALE}, not {scale}")
        self.settings = Settings(is_causal, not layer.is_decoder, layer.relative_attention_max_distance, 0, scale, rate)

    def results(self, out: Tensor) -> tuple[Tensor | None, ...]:
        return (out, self.table, None) if self._hands_on else (out, None)


def attention(layer: Any, stock: Forward, hidden_states: Tensor, **given: Any) -> Any:
    if _is_float16(hidden_states):
        layer = WidenedAttention(layer)
    if HIDDEN_KEYS not in given:
        return stock(layer, hidden_states, **given)
    call, heads = AttentionCall(layer, hidden_states, given), (layer.n_heads, layer.key_value_proj_dim)
    source = hidden_states if call.memory is None else call.memory
    q, k, v = (
        x.unflatten(2, heads).transpose(1, 2) for x in (layer.q(hidden_states), layer.k(source), layer.v(source))
    )
    check_tensors(q, k, v)
    context = attend(q, k, v, call.table, call.hidden_keys, call.settings)
    return call.results(layer.o(context.transpose(1, 2).flatten(2)))


def dense(layer: Any, stock: Forward, hidden_states: Tensor) -> Any:
    activation, rate = activation_of(layer.act), rate_of(layer.dropout)
    if activation is None or rate is None:
        say_once(layer, "a feed-forward layer's activation or dropout has a hook, or has no kernel")
    is_float16 = _is_float16(hidden_states)
    if not is_float16 and (activation is None or rate is None or hidden_states.dtype not in FLOATS):
        return stock(layer, hidden_states)
    is_gated = hasattr(layer, "wi_0")
    gate, up = (layer.wi_0(hidden_states), layer.wi_1(hidden_states)) if is_gated else (layer.wi(hidden_states), None)
    if activation is None or rate is None:
        opened = layer.act(gate.float())
        return call_in_float32(layer.wo, layer.dropout(opened if up is None else opened * up))
    if is_float16:
        return call_in_float32(layer.wo, activate(gate, up, activation, rate, torch.float32))
    last = layer.wo.weight
    dtype = matmul_dtype(last.dtype, gate.device) if isinstance(last, Tensor) and last.dtype in FLOATS else gate.dtype
    return layer.wo(activate(gate, up, activation, rate, dtype))


def norm(layer: Any, stock: Forward, hidden_states: Tensor) -> Any:
    weight = layer.weight
    if hidden_states.dtype not in FLOATS or weight.dtype not in FLOATS:
        return stock(layer, hidden_states)  # the stack has said so
    return rms_norm(hidden_states, weight, layer.variance_epsilon, out_dtype=weight.dtype)


def _is_float16(x: Tensor) -> bool:
    """Whether the linear layers that read it compute in float16. Autocast leaves float64 alone."""
    return x.dtype in FLOATS and matmul_dtype(x.dtype, x.device) == torch.float16

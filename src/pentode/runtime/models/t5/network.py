"""T5, written once as plans. Nothing here runs a kernel or asks what device it is on."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pentode.backends.base import Backend
from pentode.core.errors import ModelError
from pentode.formula.epilogues import add_residual
from pentode.ir.plan import Attend, DecodeAttention, Embed, Linear, Norm, Normalize, Plan, Spans, Step
from pentode.ir.slots import Field, Slots
from pentode.runtime.models.t5.config import Config
from pentode.runtime.models.t5.weights import CrossAttention, Decoder, FeedForward, Joined, SelfAttention, Weights


@dataclass(frozen=True)
class Tokens:
    """Sequences packed end to end."""

    ids: Tensor  # int32 [rows]
    spans: Spans


@dataclass(frozen=True)
class Network:
    config: Config
    weights: Weights
    backend: Backend
    activation_dtype: torch.dtype
    cache_dtype: torch.dtype

    def require_decoder(self) -> Decoder:
        if self.weights.decoder is None:
            raise ModelError("this checkpoint holds only an encoder: it can encode, but not generate or score")
        return self.weights.decoder

    def encode(self, source: Tokens, out: Tensor, key_mask: Tensor | None = None) -> Plan:
        """out: [source rows, width]"""
        rows, plan = self._encoder_layers(source, key_mask)
        return [*plan, Normalize(rows.residual, self.weights.encoder.norm, out)]

    def memorize(self, source: Tokens, memories: list[Tensor], key_mask: Tensor | None = None) -> Plan:
        """Encode, and project each decoder layer's cross-attention keys and values into its memory."""
        rows, plan = self._encoder_layers(source, key_mask)
        for (_, cross, _), memory in zip(self.require_decoder().layers, memories, strict=True):
            plan += rows.project(cross.key_value, memory, self.weights.encoder.norm)
        return plan

    def decode(self, target: Tokens, source: Tokens, memories: list[Tensor], logits: Tensor) -> Plan:
        """Teacher forcing: every position of the targets at once. logits: [target rows, vocabulary]"""
        rows, heads = _Rows(self, len(target.ids)), self.config.heads
        plan: Plan = [Embed(self.require_decoder().embedding, target.ids, rows.residual)]
        for (own, cross, feed_forward), memory in zip(self.require_decoder().layers, memories, strict=True):
            keys, values = memory.chunk(2, -1)
            plan += rows.self_attention(own, rows.attend_within(target.spans, own.bias, causal=True))
            plan += rows.cross_attention(
                cross, Attend(rows.queries, keys, values, rows.context, heads, target.spans, source.spans)
            )
            plan += rows.feed_forward(feed_forward)
        return [*plan, self._head(rows, logits)]

    def step(self, slots: Slots, caches: list[Tensor], memories: list[Tensor], logits: Tensor) -> Plan:
        """One position of every slot. logits: [slots, vocabulary]"""
        rows, heads = _Rows(self, slots.count), self.config.heads
        plan: Plan = [Embed(self.require_decoder().embedding, slots.state[:, Field.TOKEN], rows.residual)]
        layers = self.require_decoder().layers
        for (own, cross, feed_forward), cache, memory in zip(layers, caches, memories, strict=True):
            plan += rows.self_attention(
                own, DecodeAttention(rows.queries, cache, rows.context, heads, slots, rows.keys_values, own.bias)
            )
            plan += rows.cross_attention(cross, DecodeAttention(rows.queries, memory, rows.context, heads, slots))
            plan += rows.feed_forward(feed_forward)
        return [*plan, self._head(rows, logits)]

    def key_value_buffers(self, rows: int) -> Tensor:
        """A matrix for each decoder layer, to be its memory of the source or its cache."""
        shape = len(self.require_decoder().layers), rows, 2 * self.config.attention_width
        return self.backend.empty(*shape, dtype=self.cache_dtype)

    @property
    def key_value_bytes(self) -> int:
        """Of one token, over all decoder layers."""
        return self.config.decoder_layers * 2 * self.config.attention_width * self.cache_dtype.itemsize

    @property
    def activation_bytes(self) -> int:
        """Of one token: an estimate, with room for the backend's scratch."""
        return 4 * (self.config.width + 4 * self.config.attention_width + 2 * self.config.feed_forward_width)

    def _encoder_layers(self, source: Tokens, key_mask: Tensor | None = None) -> tuple["_Rows", Plan]:
        rows = _Rows(self, len(source.ids))
        plan: Plan = [Embed(self.weights.embedding, source.ids, rows.residual)]
        for own, feed_forward in self.weights.encoder.layers:
            plan += rows.self_attention(own, rows.attend_within(source.spans, own.bias, key_mask=key_mask))
            plan += rows.feed_forward(feed_forward)
        return rows, plan

    def _head(self, rows: "_Rows", logits: Tensor) -> Step:
        decoder = self.require_decoder()
        # Rounding the head's input to 8 bits would double the KL of a q8_0 model.
        return rows.linear(rows.residual, decoder.head, logits, decoder.norm, fine_input=True)


class _Rows:
    """The activations of a stack, reused by every layer, and the three sublayers over them."""

    def __init__(self, network: Network, count: int) -> None:
        config, empty, dtype = network.config, network.backend.empty, network.activation_dtype
        self._heads, inner = config.heads, config.attention_width
        # Flan-T5's residual stream reaches 330,000, and the feed-forward's hidden values are nearly as unbounded.
        self.residual = empty(count, config.width, dtype=torch.float32)
        self._hidden = empty(count, config.feed_forward_width, dtype=torch.float32 if dtype == torch.float16 else dtype)
        self._projected = empty(count, 3 * inner, dtype=dtype)
        self.queries, self.keys_values = self._projected[:, :inner], self._projected[:, inner:]
        self.context = empty(count, inner, dtype=dtype)
        self.linear = partial(Linear, precision=dtype)

    def attend_within(self, spans: Spans, bias: Tensor, causal: bool = False, key_mask: Tensor | None = None) -> Step:
        keys, values = self.keys_values.chunk(2, -1)
        return Attend(self.queries, keys, values, self.context, self._heads, spans, spans, bias, causal, key_mask)

    def project(self, matrices: Joined, out: Tensor, norm: Norm) -> Plan:
        shares = out.split([matrix.rows for matrix in matrices], 1)
        return [self.linear(self.residual, matrix, share, norm) for matrix, share in zip(matrices, shares, strict=True)]

    def self_attention(self, weights: SelfAttention, attend: Step) -> Plan:
        return [
            *self.project(weights.query_key_value, self._projected, weights.norm),
            attend,
            self.linear(self.context, weights.output, self.residual, epilogue=add_residual),
        ]

    def cross_attention(self, weights: CrossAttention, attend: Step) -> Plan:
        return [
            self.linear(self.residual, weights.query, self.queries, weights.norm),
            attend,
            self.linear(self.context, weights.output, self.residual, epilogue=add_residual),
        ]

    def feed_forward(self, weights: FeedForward) -> Plan:
        ups = zip(weights.up, weights.epilogues, strict=True)
        return [
            *(self.linear(self.residual, up, self._hidden, weights.norm, epilogue) for up, epilogue in ups),
            self.linear(self._hidden, weights.down, self.residual, epilogue=add_residual),
        ]

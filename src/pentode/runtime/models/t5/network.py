"""T5, written once as plans. Nothing here runs a kernel or asks what device it is on."""

from functools import cached_property, partial

import torch
from torch import Tensor

from pentode.backends.base import Backend
from pentode.formats import Q8_0
from pentode.formula.epilogues import add_residual
from pentode.ir.plan import Attend, DecodeAttention, Embed, Linear, Norm, Normalize, Plan, Screen, Step, StoreKV
from pentode.ir.slots import Field, Slots
from pentode.runtime.models.t5.coarse_head import CoarseHead, coarse_head
from pentode.runtime.models.t5.config import Config
from pentode.runtime.models.t5.weights import CrossAttention, Decoder, FeedForward, Joined, SelfAttention, Weights
from pentode.runtime.network import Network, Screening, Stack, Targets, Tokens

_FEWEST_SCREENED = 4096  # tokens. With fewer, rescoring would read much of the head anyway.


class T5(Network):
    config: Config

    def __init__(
        self,
        config: Config,
        weights: Weights,
        backend: Backend,
        activation_dtype: torch.dtype,
        cache_dtype: torch.dtype,
    ) -> None:
        self.config, self.weights, self.backend = config, weights, backend
        self.activation_dtype, self.cache_dtype = activation_dtype, cache_dtype
        self.has_decoder, self.classifier = weights.decoder is not None, weights.classifier
        has_q8_head = weights.decoder is not None and weights.decoder.head.format == Q8_0
        self.screens = backend.screens and has_q8_head and config.vocabulary >= _FEWEST_SCREENED
        self.kv_bytes = config.decoder_layers * 2 * config.attention_width * cache_dtype.itemsize
        self.activation_bytes = 4 * (config.width + 4 * config.attention_width + 2 * config.feed_forward_width)

    def encoder(self, source: Tokens) -> Stack:
        rows = _Rows(self, len(source.ids))
        plan: Plan = [Embed(self.weights.embedding, source.ids, rows.residual)]
        for own, feed_forward in self.weights.encoder.layers:
            plan += rows.self_attention(
                own, rows.attend_within(source, own.bias, may_round=own.output.has_integer_codes)
            )
            plan += rows.feed_forward(feed_forward)
        return Stack(plan, rows.residual, rows.projected)

    def encoder_output(self, encoder: Stack, out: Tensor) -> Plan:
        return [Normalize(encoder.states, self.weights.encoder.norm, out)]

    def decoder(self, targets: Targets, source: Tokens, encoder: Stack) -> Stack:
        rows = _Rows(self, len(targets.tokens.ids))
        plan, projections, cross_kv = self._cross_kv(encoder)
        plan += [Embed(self._decoder.embedding, targets.tokens.ids, rows.residual)]
        for (own, cross, feed_forward), projection in zip(self._decoder.layers, projections, strict=True):
            plan += rows.self_attention(own, rows.attend_within(targets.tokens, own.bias, causal=True))
            plan += rows.cross_attention(cross, *projection, rows.attend_across(targets, cross_kv, source.key_mask))
            plan += rows.feed_forward(feed_forward)
        return Stack(plan, rows.residual, rows.projected)

    def cached_decoder(self, targets: Targets, cache_rows: Tensor, kv_cache: Tensor) -> Stack:
        rows = _Rows(self, len(targets.tokens.ids))
        plan: Plan = [Embed(self._decoder.embedding, targets.tokens.ids, rows.residual)]
        for (own, cross, feed_forward), cache in zip(self._decoder.layers, kv_cache, strict=True):
            store = StoreKV(rows.keys_values, cache_rows, cache)
            plan += rows.self_attention(own, store, rows.attend_within(targets.tokens, own.bias, causal=True))
            plan += rows.cross_attention(cross, rows.attend_across(targets, cache))
            plan += rows.feed_forward(feed_forward)
        return Stack(plan, rows.residual, rows.projected)

    def decoder_output(self, states: Tensor, out: Tensor) -> Plan:
        return [Normalize(states, self._decoder.norm, out)]

    def head(self, states: Tensor, logits: Tensor, screen: Screen | None = None) -> Plan:
        # Rounding the head's input to 8 bits would double the KL of a q8_0 model.
        head, norm = self._decoder.head, self._decoder.norm
        return [Linear(states, head, logits, norm, precision=self.activation_dtype, fine_input=True, screen=screen)]

    def kv_cache(self, rows: int) -> Tensor:
        shape = len(self._decoder.layers), rows, 2 * self.config.attention_width
        return self.backend.empty(*shape, dtype=self.cache_dtype)

    def store_cross_kv(self, encoder: Stack, cache_rows: Tensor, kv_cache: Tensor) -> Plan:
        plan, projections, cross_kv = self._cross_kv(encoder)
        for projection, cache in zip(projections, kv_cache, strict=True):
            plan += [*projection, StoreKV(cross_kv, cache_rows, cache)]
        return plan

    def step(
        self,
        slots: Slots,
        beams: int,
        kv_cache: Tensor,
        logits: Tensor,
        screening: Screening = Screening.NONE,
        has_forks: bool = False,
    ) -> Plan:
        rows, heads = _Rows(self, slots.count), self.config.heads
        plan: Plan = [Embed(self._decoder.embedding, slots.state[:, Field.TOKEN], rows.residual)]
        for (own, cross, feed_forward), cache in zip(self._decoder.layers, kv_cache, strict=True):
            attend = partial(DecodeAttention, rows.queries, cache, rows.context, heads, slots, has_forks=has_forks)
            plan += rows.self_attention(own, attend(rows.keys_values, own.bias))
            plan += rows.cross_attention(cross, attend(beams=beams))
            plan += rows.feed_forward(feed_forward)
        screen = None if screening is Screening.NONE else Screen(*self._coarse_head, slots, screening is Screening.ALL)
        return plan + self.head(rows.residual, logits, screen)

    @cached_property
    def _coarse_head(self) -> CoarseHead:
        return coarse_head(self.backend, self._decoder.head, self._decoder.norm)

    @property
    def _decoder(self) -> Decoder:
        assert self.weights.decoder is not None
        return self.weights.decoder

    def _cross_kv(self, encoder: Stack) -> tuple[Plan, list[Plan], Tensor]:
        """The steps that every layer needs first, each layer's own, and the buffer that those fill in turn."""
        dtype, out = self.activation_dtype, encoder.spare.view(self.cache_dtype)[:, : 2 * self.config.attention_width]
        x = self.backend.empty(*encoder.states.shape, dtype=dtype)
        projections = [_project(x, cross.key_value, out, None, dtype) for _, cross, _ in self._decoder.layers]
        return self.encoder_output(encoder, x), projections, out


def _project(x: Tensor, matrices: Joined, out: Tensor, norm: Norm | None, precision: torch.dtype) -> Plan:
    shares = out.split([matrix.rows for matrix in matrices], 1)
    return [Linear(x, matrix, share, norm, precision=precision) for matrix, share in zip(matrices, shares, strict=True)]


class _Rows:
    """The activations of a stack, reused by every layer, and the three sublayers over them."""

    def __init__(self, network: T5, count: int) -> None:
        config, empty, dtype = network.config, network.backend.empty, network.activation_dtype
        self._heads, inner = config.heads, config.attention_width
        # Flan-T5's residual stream reaches 330,000, and the feed-forward's hidden values are nearly as unbounded.
        self.residual = empty(count, config.width, dtype=torch.float32)
        self._hidden = empty(count, config.feed_forward_width, dtype=torch.float32 if dtype == torch.float16 else dtype)
        self.projected = empty(count, 3 * inner, dtype=dtype)
        self.queries, self.keys_values = self.projected[:, :inner], self.projected[:, inner:]
        self.context = empty(count, inner, dtype=dtype)
        self.linear = partial(Linear, precision=dtype)

    def attend_within(self, tokens: Tokens, bias: Tensor, causal: bool = False, may_round: bool = False) -> Step:
        (keys, values), (_, spans, key_mask) = self.keys_values.chunk(2, -1), tokens
        return Attend(
            self.queries, keys, values, self.context, self._heads, spans, spans, bias, causal, key_mask, may_round
        )

    def attend_across(self, targets: Targets, cross_kv: Tensor, key_mask: Tensor | None = None) -> Step:
        (keys, values), (_, by_source, sources) = cross_kv.chunk(2, -1), targets
        return Attend(self.queries, keys, values, self.context, self._heads, by_source, sources, key_mask=key_mask)

    def self_attention(self, weights: SelfAttention, *attend: Step) -> Plan:
        return [
            *_project(self.residual, weights.query_key_value, self.projected, weights.norm, self.projected.dtype),
            *attend,
            self.linear(self.context, weights.output, self.residual, epilogue=add_residual),
        ]

    def cross_attention(self, weights: CrossAttention, *attend: Step) -> Plan:
        return [
            self.linear(self.residual, weights.query, self.queries, weights.norm),
            *attend,
            self.linear(self.context, weights.output, self.residual, epilogue=add_residual),
        ]

    def feed_forward(self, weights: FeedForward) -> Plan:
        ups = zip(weights.up, weights.epilogues, strict=True)
        return [
            *(self.linear(self.residual, up, self._hidden, weights.norm, epilogue) for up, epilogue in ups),
            self.linear(self._hidden, weights.down, self.residual, epilogue=add_residual),
        ]

"""Every family's network, written once as plans. Nothing here runs a kernel or asks what device it is on."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pentode.backends.base import Backend
from pentode.formats import Q8_0
from pentode.formula import Formula, epilogues
from pentode.ir.plan import (
    Attend,
    DecodeAttention,
    Embed,
    Linear,
    Norm,
    Normalize,
    Plan,
    Positions,
    Screen,
    Step,
    StoreKV,
)
from pentode.ir.slots import Field, Slots
from pentode.runtime.models.coarse_head import CoarseHead, coarse_head
from pentode.runtime.models.spec import Config, Layers
from pentode.runtime.models.weights import (
    CrossAttention,
    Decoder,
    Embedding,
    FeedForward,
    Joined,
    Projection,
    SelfAttention,
    Weights,
)
from pentode.runtime.network import Network, Screening, Stack, Targets, Tokens

_FEWEST_SCREENED = 4096  # tokens. With fewer, rescoring would read much of the head anyway.


class Transformer(Network):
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
        has_q8_head = weights.decoder is not None and weights.decoder.head.weight.format == Q8_0
        self.screens = backend.screens and has_q8_head and config.vocabulary >= _FEWEST_SCREENED
        self._kv_width = 2 * config.decoder.attention_width
        self.kv_bytes = config.decoder.depth * self._kv_width * cache_dtype.itemsize
        residuals = config.width * (1 + config.family.is_post_norm)
        hidden = max(config.encoder.feed_forward_width, config.decoder.feed_forward_width)
        self.activation_bytes = 4 * (residuals + 2 * self._kv_width + 2 * hidden)

    def encoder(self, source: Tokens) -> Stack:
        rows = _Rows(self, self.config.encoder, len(source.ids))
        plan = rows.embed(self.weights.encoder.embedding, source.ids, source.positions)
        for own, feed_forward in self.weights.encoder.layers:
            may_round = own.output.weight.has_integer_codes
            plan += rows.self_attention(own, rows.attend_within(source, own.position_bias, may_round=may_round))
            plan += rows.feed_forward(feed_forward)
        return Stack(plan, rows.residual, rows.projected)

    def encoder_output(self, encoder: Stack, out: Tensor) -> Plan:
        return [Normalize(encoder.states, self.weights.encoder.norm, out)]

    def decoder(self, targets: Targets, source: Tokens, encoder: Stack) -> Stack:
        tokens, rows = targets.tokens, _Rows(self, self.config.decoder, len(targets.tokens.ids))
        plan, projections, cross_kv = self._cross_kv(encoder)
        plan += rows.embed(self._decoder.embedding, tokens.ids, tokens.positions)
        for (own, cross, feed_forward), projection in zip(self._decoder.layers, projections, strict=True):
            plan += rows.self_attention(own, rows.attend_within(tokens, own.position_bias, causal=True))
            plan += rows.cross_attention(cross, *projection, rows.attend_across(targets, cross_kv, source.key_mask))
            plan += rows.feed_forward(feed_forward)
        return Stack(plan, rows.residual, rows.projected)

    def cached_decoder(self, targets: Targets, cache_rows: Tensor, kv_cache: Tensor) -> Stack:
        tokens, rows = targets.tokens, _Rows(self, self.config.decoder, len(targets.tokens.ids))
        plan = rows.embed(self._decoder.embedding, tokens.ids, tokens.positions)
        for (own, cross, feed_forward), cache in zip(self._decoder.layers, kv_cache, strict=True):
            store = StoreKV(rows.keys_values, cache_rows, cache)
            plan += rows.self_attention(own, store, rows.attend_within(tokens, own.position_bias, causal=True))
            plan += rows.cross_attention(cross, rows.attend_across(targets, cache))
            plan += rows.feed_forward(feed_forward)
        return Stack(plan, rows.residual, rows.projected)

    def decoder_output(self, states: Tensor, out: Tensor) -> Plan:
        return [Normalize(states, self._decoder.norm, out)]

    def head(self, states: Tensor, logits: Tensor, screen: Screen | None = None) -> Plan:
        # Rounding the head's input to 8 bits would double the KL of a q8_0 model.
        head, norm = self._decoder.head, self._decoder.norm
        return [self.linear(states, head, logits, norm=norm, fine_input=True, screen=screen)]

    def kv_cache(self, rows: int) -> Tensor:
        return self.backend.empty(len(self._decoder.layers), rows, self._kv_width, dtype=self.cache_dtype)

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
        rows = _Rows(self, self.config.decoder, slots.count)
        plan = rows.embed(self._decoder.embedding, slots.state[:, Field.TOKEN], slots.state[:, Field.POSITION])
        for (own, cross, feed_forward), cache in zip(self._decoder.layers, kv_cache, strict=True):
            attend = rows.attend_to_cache(cache, slots, has_forks)
            plan += rows.self_attention(own, attend(rows.keys_values, own.position_bias))
            plan += rows.cross_attention(cross, attend(beams=beams))
            plan += rows.feed_forward(feed_forward)
        screen = None if screening is Screening.NONE else Screen(*self._coarse_head, slots, screening is Screening.ALL)
        return plan + self.head(rows.residual, logits, screen)

    def linear(self, x: Tensor, projection: Projection, out: Tensor, **fields: Any) -> Step:
        fields.setdefault("fine_input", projection.wants_fine_input)
        return Linear(x, projection.weight, out, precision=self.activation_dtype, bias=projection.bias, **fields)

    @cached_property
    def _coarse_head(self) -> CoarseHead:
        return coarse_head(self.backend, self._decoder.head.weight, self._decoder.norm)

    @property
    def _decoder(self) -> Decoder:
        assert self.weights.decoder is not None
        return self.weights.decoder

    def _cross_kv(self, encoder: Stack) -> tuple[Plan, list[Plan], Tensor]:
        """The steps that every layer needs first, each layer's own, and the buffer that those fill in turn."""
        out = encoder.spare.view(self.cache_dtype)[:, : self._kv_width]
        x = self.backend.empty(*encoder.states.shape, dtype=self.activation_dtype)
        layers = (_shares(cross.key_value, out) for _, cross, _ in self._decoder.layers)
        projections = [[self.linear(x, *share) for share in shares] for shares in layers]
        return self.encoder_output(encoder, x), projections, out


def _shares(joined: Joined, out: Tensor) -> list[tuple[Projection, Tensor]]:
    return [*zip(joined, out.split([projection.weight.rows for projection in joined], 1), strict=True)]


class _Rows:
    """The activations of a stack, reused by every layer, and the three sublayers over them."""

    def __init__(self, network: Transformer, layers: Layers, count: int) -> None:
        config, empty, dtype = network.config, network.backend.empty, network.activation_dtype
        self._heads, inner, self._linear = layers.heads, layers.attention_width, network.linear
        self._embedding_scale = config.width**0.5 if config.scales_embedding else 1.0
        self._score_scale = layers.head_size**-0.5 if config.family.scales_scores else 1.0
        self._skipped_token = config.skipped_token
        # Flan-T5's residual stream reaches 330,000, and the feed-forward's hidden values are nearly as unbounded.
        self.residual = empty(count, config.width, dtype=torch.float32)
        self._normed = empty(count, config.width, dtype=torch.float32) if config.family.is_post_norm else None
        self._hidden = empty(count, layers.feed_forward_width, dtype=torch.float32 if dtype == torch.float16 else dtype)
        self.projected = empty(count, 3 * inner, dtype=dtype)
        self._queries, self.keys_values = self.projected[:, :inner], self.projected[:, inner:]
        self._context = empty(count, inner, dtype=dtype)

    def embed(self, weights: Embedding, ids: Tensor, positions: Tensor) -> Plan:
        added = None if weights.positions is None else Positions(weights.positions, positions, self._skipped_token)
        return [Embed(weights.table, ids, self.residual, self._embedding_scale, added, weights.norm)]

    def attend_within(self, tokens: Tokens, bias: Tensor | None, causal: bool = False, may_round: bool = False) -> Step:
        attend = self._attend(self.keys_values)
        return attend(tokens.spans, tokens.spans, bias, causal, tokens.key_mask, may_round)

    def attend_across(self, targets: Targets, cross_kv: Tensor, key_mask: Tensor | None = None) -> Step:
        return self._attend(cross_kv)(targets.by_source, targets.sources, key_mask=key_mask)

    def attend_to_cache(self, cache: Tensor, slots: Slots, has_forks: bool) -> partial[DecodeAttention]:
        operands = self._queries, cache, self._context, self._heads, slots
        return partial(DecodeAttention, *operands, has_forks=has_forks, scale=self._score_scale)

    def self_attention(self, weights: SelfAttention, *attend: Step) -> Plan:
        inputs = [(*share, epilogues.plain) for share in _shares(weights.query_key_value, self.projected)]
        return [*self._read(weights.norm, inputs), *attend, self._add(self._context, weights.output)]

    def cross_attention(self, weights: CrossAttention, *attend: Step) -> Plan:
        inputs = [(weights.query, self._queries, epilogues.plain)]
        return [*self._read(weights.norm, inputs), *attend, self._add(self._context, weights.output)]

    def feed_forward(self, weights: FeedForward) -> Plan:
        inputs = [(up, self._hidden, epilogue) for up, epilogue in zip(weights.up, weights.epilogues, strict=True)]
        return [*self._read(weights.norm, inputs), self._add(self._hidden, weights.down)]

    def _attend(self, keys_values: Tensor) -> partial[Attend]:
        keys, values = keys_values.chunk(2, -1)
        return partial(Attend, self._queries, keys, values, self._context, self._heads, scale=self._score_scale)

    def _read(self, norm: Norm | None, inputs: list[tuple[Projection, Tensor, Formula]]) -> Plan:
        """A sublayer's first matmuls. In a post-norm stack, their normed input becomes the residual."""
        plan: Plan = []
        x, normed = self.residual, self._normed if norm else None
        for projection, out, epilogue in inputs:
            plan += [self._linear(x, projection, out, norm=norm, epilogue=epilogue, normed=None if plan else normed)]
        if normed is not None:
            self.residual, self._normed = normed, x
        return plan

    def _add(self, x: Tensor, output: Projection) -> Step:
        return self._linear(x, output, self.residual, epilogue=epilogues.add_residual)

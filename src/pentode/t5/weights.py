"""A T5's weights on a backend, with matrices that share an input joined into one."""

import logging
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from pentode.backends.base import Backend
from pentode.backends.plan import Matrix, Norm
from pentode.core.buckets import bias_line
from pentode.core.errors import ModelError
from pentode.files.stored import Blocks, Stored, floats, kind_of
from pentode.formats import BLOCK, FORMATS, Q8_0, BlockFormat, Format
from pentode.formula import Formula, epilogues
from pentode.t5 import checkpoint as names
from pentode.t5.checkpoint import Checkpoint, Sublayer
from pentode.t5.config import ACTIVATIONS

log = logging.getLogger("pentode")


@dataclass(frozen=True)
class SelfAttention:
    norm: Norm
    query_key_value: Matrix
    output: Matrix
    bias: Tensor


@dataclass(frozen=True)
class CrossAttention:
    norm: Norm
    query: Matrix
    key_value: Matrix
    output: Matrix


@dataclass(frozen=True)
class FeedForward:
    norm: Norm
    up: Matrix  # if gated, the rows alternate between gate and up
    activation: Formula
    down: Matrix


@dataclass(frozen=True)
class Encoder:
    layers: list[tuple[SelfAttention, FeedForward]]
    norm: Norm


@dataclass(frozen=True)
class Decoder:
    layers: list[tuple[SelfAttention, CrossAttention, FeedForward]]
    norm: Norm  # with a tied head's scale folded in
    head: Matrix


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    encoder: Encoder
    decoder: Decoder | None


def load_weights(checkpoint: Checkpoint, backend: Backend, quant: BlockFormat | None, dtype: torch.dtype) -> Weights:
    config, loader = checkpoint.config, _Loader(checkpoint, backend, quant, dtype)
    embedding = loader.vocabulary_matrix(names.EMBEDDING)
    encoder = Encoder(
        [
            (loader.self_attention("encoder", i), loader.feed_forward("encoder", i))
            for i in range(config.encoder_layers)
        ],
        loader.norm(names.final_norm("encoder")),
    )
    if not checkpoint.has_decoder:
        return Weights(embedding, encoder, None)
    is_tied = checkpoint.head_is_embedding
    is_scaled = is_tied if config.scales_output is None else config.scales_output
    if names.HEAD not in checkpoint.tensors and not is_scaled:
        log.warning("Using the embedding as the head. If this is a Flan, v1.1 or mT5 model, its %s is lost", names.HEAD)
    decoder = Decoder(
        [
            (loader.self_attention("decoder", i), loader.cross_attention(i), loader.feed_forward("decoder", i))
            for i in range(config.decoder_layers)
        ],
        loader.norm(names.final_norm("decoder"), scale=config.width**-0.5 if is_scaled else 1),
        embedding if is_tied else loader.vocabulary_matrix(names.HEAD),
    )
    return Weights(embedding, encoder, decoder)


@dataclass(frozen=True)
class _Loader:
    checkpoint: Checkpoint
    backend: Backend
    quant: BlockFormat | None
    dtype: torch.dtype
    _bias_lines: dict[Sublayer, Tensor] = field(default_factory=dict)  # by the sublayer that holds the table

    def self_attention(self, stack: str, layer: int) -> SelfAttention:
        sublayer = Sublayer(stack, layer, names.SELF_ATTENTION)
        owner = sublayer if self.checkpoint.has_bias_in_every_layer(stack) else Sublayer(stack, 0, sublayer.kind)
        if owner not in self._bias_lines:
            table = floats(self.checkpoint.tensors[owner.bias_table])
            line = bias_line(table, self.checkpoint.config.max_distance, bidirectional=stack == "encoder")
            self._bias_lines[owner] = line.to(self.backend.device)
        return SelfAttention(
            self.norm(sublayer.norm),
            self._body_matrix(sublayer, "q", "k", "v"),
            self._body_matrix(sublayer, "o"),
            self._bias_lines[owner],
        )

    def cross_attention(self, layer: int) -> CrossAttention:
        sublayer = Sublayer("decoder", layer, names.CROSS_ATTENTION)
        return CrossAttention(
            self.norm(sublayer.norm),
            self._body_matrix(sublayer, "q"),
            self._body_matrix(sublayer, "k", "v"),
            self._body_matrix(sublayer, "o"),
        )

    def feed_forward(self, stack: str, layer: int) -> FeedForward:
        sublayer = Sublayer(stack, layer, names.FEED_FORWARD)
        return FeedForward(
            self.norm(sublayer.norm),
            self._body_matrix(sublayer, *self.checkpoint.feed_forward_inputs, alternate=True),
            epilogues.activation(ACTIVATIONS[self.checkpoint.config.activation], self.checkpoint.is_gated),
            self._body_matrix(sublayer, "wo"),
        )

    def norm(self, name: str, scale: float = 1) -> Norm:
        weight = floats(self.checkpoint.tensors[name]).to(self.backend.device, torch.float32) * scale
        return Norm(weight, self.checkpoint.config.epsilon)

    def vocabulary_matrix(self, name: str) -> Matrix:
        # The head is the sensitive tensor: alone in Q4_0 it costs twice the KL of the whole body.
        return self._matrix([name], Q8_0 if self.quant else None)

    def _body_matrix(self, sublayer: Sublayer, *roles: str, alternate: bool = False) -> Matrix:
        return self._matrix([sublayer.matrix(role) for role in roles], self.quant, alternate)

    def _matrix(self, parts: list[str], quant: BlockFormat | None, alternate: bool = False) -> Matrix:
        tensors = [self.checkpoint.tensors[name] for name in parts]
        stored_as: Format = quant or self._own_format(parts)
        if quant and tensors[0].shape[1] % BLOCK:
            _warn_unquantized(tensors[0].shape[1])
            stored_as = self.dtype
        encoded = [self._encoded(tensor, stored_as) for tensor in tensors]
        joined = encoded[0] if len(encoded) == 1 else torch.stack(encoded, int(alternate)).flatten(0, 1)
        return self.backend.lay_out(joined, stored_as)

    def _own_format(self, parts: list[str]) -> Format:
        """Blocks stay as the file has them."""
        kinds = [kind_of(self.checkpoint.tensors[name]) for name in parts]
        if len(set(kinds)) > 1 or kinds[0] not in (*FORMATS, "float"):
            found = ", ".join(f"{name} is {kind}" for name, kind in zip(parts, kinds, strict=True))
            cure = "convert it while loading, with --quant q8_0 or in Python quant="
            raise ModelError(f"{self.checkpoint.where}: {found}, which Pentode's products do not read: {cure}")
        return FORMATS.get(kinds[0], self.dtype)

    def _encoded(self, tensor: Stored, stored_as: Format) -> Tensor:
        if isinstance(tensor, Blocks) and FORMATS.get(tensor.kind) == stored_as:
            return tensor.data.to(self.backend.device)
        return self.backend.encode(floats(tensor), stored_as)


@cache
def _warn_unquantized(columns: int) -> None:
    log.warning("Matrices with %d columns stay unquantised: a row must be whole blocks of %d", columns, BLOCK)

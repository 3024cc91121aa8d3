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
class Part:
    """Where one of the checkpoint's matrices went."""

    matrix: Matrix
    rows: slice


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    encoder: Encoder
    decoder: Decoder | None
    by_name: dict[str, Part | Tensor]  # with each of `Checkpoint.table`


def quantized_format(name: str, columns: int, quant: BlockFormat) -> BlockFormat | None:
    """Of one matrix in a model that is quantised to `quant`. None if it must stay dense."""
    if columns % BLOCK:
        _warn_unquantized(columns)
        return None
    # The head is the sensitive tensor: alone in Q4_0 it costs twice the KL of the whole body.
    return Q8_0 if name in (names.EMBEDDING, names.HEAD) else quant


def load_weights(checkpoint: Checkpoint, backend: Backend, quant: BlockFormat | None, dtype: torch.dtype) -> Weights:
    config, loader = checkpoint.config, _Loader(checkpoint, backend, quant, dtype)
    embedding = loader.matrix([names.EMBEDDING])
    encoder = Encoder(
        [
            (loader.self_attention("encoder", i), loader.feed_forward("encoder", i))
            for i in range(config.encoder_layers)
        ],
        loader.norm(names.final_norm("encoder")),
    )
    if not checkpoint.has_decoder:
        return Weights(embedding, encoder, None, loader.by_name)
    decoder = Decoder(
        [
            (loader.self_attention("decoder", i), loader.cross_attention(i), loader.feed_forward("decoder", i))
            for i in range(config.decoder_layers)
        ],
        loader.norm(names.final_norm("decoder")),
        embedding if checkpoint.head_is_embedding else loader.matrix([names.HEAD]),
    )
    return Weights(embedding, encoder, decoder, loader.by_name)


@dataclass(frozen=True)
class _Loader:
    checkpoint: Checkpoint
    backend: Backend
    quant: BlockFormat | None
    dtype: torch.dtype
    by_name: dict[str, Part | Tensor] = field(default_factory=dict)
    _bias_lines: dict[Sublayer, Tensor] = field(default_factory=dict)  # by the sublayer that holds the table

    def self_attention(self, stack: str, layer: int) -> SelfAttention:
        sublayer = Sublayer(stack, layer, names.SELF_ATTENTION)
        owner = sublayer if self.checkpoint.has_bias_in_every_layer(stack) else Sublayer(stack, 0, sublayer.kind)
        if owner not in self._bias_lines:
            table = self._table(owner.bias_table)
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

    def norm(self, name: str) -> Norm:
        return Norm(self._table(name).to(self.backend.device), self.checkpoint.config.epsilon)

    def matrix(self, parts: list[str], alternate: bool = False) -> Matrix:
        tensors = [self.checkpoint.tensors[name] for name in parts]
        rows, columns = tensors[0].shape
        if self.quant:
            stored_as: Format = quantized_format(parts[0], columns, self.quant) or self.dtype
        else:
            stored_as = self._own_format(parts)
        encoded = [self._encoded(tensor, stored_as) for tensor in tensors]
        joined = encoded[0] if len(encoded) == 1 else torch.stack(encoded, int(alternate)).flatten(0, 1)
        matrix = self.backend.lay_out(joined, stored_as)
        for index, name in enumerate(parts):
            place = slice(index, None, len(parts)) if alternate else slice(index * rows, (index + 1) * rows)
            self.by_name[name] = Part(matrix, place)
        return matrix

    def _table(self, name: str) -> Tensor:
        self.by_name[name] = table = self.checkpoint.table(name)
        return table

    def _body_matrix(self, sublayer: Sublayer, *roles: str, alternate: bool = False) -> Matrix:
        return self.matrix([sublayer.matrix(role) for role in roles], alternate)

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

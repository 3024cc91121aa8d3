"""A T5's weights on a backend, with matrices that share an input joined into one."""

import logging
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

from pentode.backends.base import Backend
from pentode.core.buckets import bias_line
from pentode.formats import BLOCK, Q8_0, BlockFormat, Format, WritableFormat
from pentode.formula import Formula, epilogues
from pentode.formula.activations import ACTIVATIONS
from pentode.ir.plan import Matrix, Norm
from pentode.runtime.files.stored import blocks_of, floats, format_of
from pentode.runtime.models.t5 import checkpoint as names
from pentode.runtime.models.t5.checkpoint import Checkpoint, Sublayer
from pentode.runtime.network import Classifier

log = logging.getLogger("pentode")

Joined = tuple[Matrix, ...]  # one, unless a file has its parts in different formats


@dataclass(frozen=True)
class SelfAttention:
    norm: Norm
    query_key_value: Joined
    output: Matrix
    bias: Tensor


@dataclass(frozen=True)
class CrossAttention:
    norm: Norm
    query: Matrix
    key_value: Joined
    output: Matrix


@dataclass(frozen=True)
class FeedForward:
    norm: Norm
    up: Joined  # where gate and up are in one matrix, its rows alternate between them
    epilogues: tuple[Formula, ...]  # for each of those
    down: Matrix


@dataclass(frozen=True)
class Encoder:
    layers: list[tuple[SelfAttention, FeedForward]]
    norm: Norm


@dataclass(frozen=True)
class Decoder:
    embedding: Matrix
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
    classifier: Classifier | None
    by_name: dict[str, Part | Tensor]  # with each of `Checkpoint.table`


def quantized_format(name: str, columns: int, quant: WritableFormat) -> WritableFormat | None:
    """Of one matrix in a model that is quantized to `quant`. None if it must stay dense."""
    if columns % BLOCK:
        _warn_unquantized(columns)
        return None
    # The head is the sensitive tensor: alone in Q4_0 it costs twice the KL of the whole body.
    return Q8_0 if name in names.BY_TOKEN else quant


def load_weights(
    checkpoint: Checkpoint, backend: Backend, quant: WritableFormat | None, dtype: torch.dtype, expands: bool = False
) -> Weights:
    """Without `quant`, the checkpoint's own blocks are kept, unless it `expands` them."""
    config, loader = checkpoint.config, _Loader(checkpoint, backend, quant, dtype, expands)
    # A matrix is in memory twice while it is laid out, so the largest go first.
    embedding = loader.matrix(names.EMBEDDING)
    head = embedding if checkpoint.head_is_embedding else loader.matrix(names.HEAD)
    has_own = names.DECODER_EMBEDDING in checkpoint.tensors
    decoder_embedding = loader.matrix(names.DECODER_EMBEDDING) if has_own else embedding
    encoder = Encoder(
        [
            (loader.self_attention("encoder", i), loader.feed_forward("encoder", i))
            for i in range(config.encoder_layers)
        ],
        loader.norm(names.final_norm("encoder")),
    )
    if not checkpoint.has_decoder:
        return Weights(embedding, encoder, None, None, loader.by_name)
    decoder = Decoder(
        decoder_embedding,
        [
            (loader.self_attention("decoder", i), loader.cross_attention(i), loader.feed_forward("decoder", i))
            for i in range(config.decoder_layers)
        ],
        loader.norm(names.final_norm("decoder")),
        head,
    )
    return Weights(embedding, encoder, decoder, loader.classifier(), loader.by_name)


@dataclass(frozen=True)
class _Loader:
    checkpoint: Checkpoint
    backend: Backend
    quant: WritableFormat | None
    dtype: torch.dtype
    expands: bool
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
            self._joined(sublayer, "q", "k", "v"),
            self.matrix(sublayer.matrix("o")),
            self._bias_lines[owner],
        )

    def cross_attention(self, layer: int) -> CrossAttention:
        sublayer = Sublayer("decoder", layer, names.CROSS_ATTENTION)
        return CrossAttention(
            self.norm(sublayer.norm),
            self.matrix(sublayer.matrix("q")),
            self._joined(sublayer, "k", "v"),
            self.matrix(sublayer.matrix("o")),
        )

    def feed_forward(self, stack: str, layer: int) -> FeedForward:
        sublayer = Sublayer(stack, layer, names.FEED_FORWARD)
        norm, function = self.norm(sublayer.norm), ACTIVATIONS[self.checkpoint.config.activation]
        up = self._joined(sublayer, *self.checkpoint.feed_forward_inputs, alternate=True)
        activate = epilogues.activation(function, gated=self.checkpoint.is_gated and len(up) == 1)
        finishes = (activate,) if len(up) == 1 else (activate, epilogues.scale_residual)
        return FeedForward(norm, up, finishes, self.matrix(sublayer.matrix("wo")))

    def classifier(self) -> Classifier | None:
        if not self.checkpoint.has_classifier:
            return None
        config, parts = self.checkpoint.config, [self._table(name).double() for name in names.CLASSIFIER]
        return Classifier((parts[0], parts[1]), (parts[2], parts[3]), config.labels, config.problem_type)

    def norm(self, name: str) -> Norm:
        return Norm(self._table(name).to(self.backend.device), self.checkpoint.config.epsilon)

    def matrix(self, *parts: str, alternate: bool = False) -> Matrix:
        """Of parts that have one format."""
        stored_as, (rows, _) = self._format(parts[0]), self.checkpoint.tensors[parts[0]].shape
        count = len(parts)
        places = [slice(i, None, count) if alternate else slice(i * rows, (i + 1) * rows) for i in range(count)]
        joined = first = self._encoded(parts[0], stored_as)
        if count > 1:
            joined = self.backend.empty(count * rows, first.shape[1], dtype=first.dtype)
            for name, place in zip(parts, places, strict=True):
                joined[place] = first if name == parts[0] else self._encoded(name, stored_as)
                self.checkpoint.release()
        matrix = self.backend.lay_out(joined, stored_as)
        self.checkpoint.release()
        self.by_name.update({name: Part(matrix, place) for name, place in zip(parts, places, strict=True)})
        return matrix

    def _table(self, name: str) -> Tensor:
        self.by_name[name] = table = self.checkpoint.table(name)
        return table

    def _joined(self, sublayer: Sublayer, *roles: str, alternate: bool = False) -> Joined:
        runs = groupby(map(sublayer.matrix, roles), key=self._format)
        return tuple(self.matrix(*parts, alternate=alternate) for _, parts in runs)

    def _format(self, name: str) -> Format:
        tensor = self.checkpoint.tensors[name]
        if self.quant:
            return quantized_format(name, tensor.shape[1], self.quant) or self.dtype
        if isinstance(own := format_of(tensor), BlockFormat):
            return self.dtype if self.expands else own
        return min(self.dtype, own, key=lambda dtype: dtype.itemsize)  # the kernels widen it exactly

    def _encoded(self, name: str, stored_as: Format) -> Tensor:
        tensor = self.checkpoint.tensors[name]
        if isinstance(stored_as, BlockFormat) and format_of(tensor) == stored_as:
            return blocks_of(tensor).to(self.backend.device)
        assert isinstance(stored_as, WritableFormat | torch.dtype)
        return self.backend.encode(floats(tensor), stored_as)


@cache
def _warn_unquantized(columns: int) -> None:
    log.warning("Matrices with %d columns stay unquantized: a row must be whole blocks of %d", columns, BLOCK)

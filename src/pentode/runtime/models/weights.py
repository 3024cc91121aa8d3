"""A checkpoint's weights on a backend, with matrices that share an input joined into one."""

from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from pentode.backends.base import Backend
from pentode.core.buckets import bias_line
from pentode.formats import BlockFormat, Format, WritableFormat
from pentode.formula import Formula, epilogues
from pentode.formula.activations import ACTIVATIONS
from pentode.ir.plan import Matrix, Norm
from pentode.runtime.files.pages import MappedFiles, trim_heap
from pentode.runtime.files.stored import blocks_of, data_of, floats, format_of, slabs
from pentode.runtime.models import names
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.names import CROSS_ATTENTION, FEED_FORWARD, SELF_ATTENTION, Sublayer, bias_of, weight_of
from pentode.runtime.models.precision import outliers_of, quantized_format
from pentode.runtime.models.spec import Relative
from pentode.runtime.network import Classifier


@dataclass(frozen=True)
class Projection:
    weight: Matrix
    bias: Tensor | None
    wants_fine_input: bool = False  # for its outliers


Joined = tuple[Projection, ...]  # one, unless a file has its parts in different formats


@dataclass(frozen=True)
class Embedding:
    table: Matrix
    positions: Tensor | None  # from the first on. After the last comes a row of zeros, for a skipped token.
    norm: Norm | None


@dataclass(frozen=True)
class SelfAttention:
    norm: Norm | None  # of its input, as `Checkpoint.norms` has it
    query_key_value: Joined
    output: Projection
    position_bias: Tensor | None


@dataclass(frozen=True)
class CrossAttention:
    norm: Norm | None
    query: Projection
    key_value: Joined
    output: Projection


@dataclass(frozen=True)
class FeedForward:
    norm: Norm | None
    up: Joined  # where gate and up are in one matrix, its rows alternate between them
    epilogues: tuple[Formula, ...]  # for each of those
    down: Projection


@dataclass(frozen=True)
class Encoder:
    embedding: Embedding
    layers: list[tuple[SelfAttention, FeedForward]]
    norm: Norm


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    layers: list[tuple[SelfAttention, CrossAttention, FeedForward]]
    norm: Norm  # with a tied head's scale folded in
    head: Projection


@dataclass(frozen=True)
class Part:
    """Where one of the checkpoint's matrices went."""

    matrix: Matrix
    rows: slice


@dataclass(frozen=True)
class Weights:
    encoder: Encoder
    decoder: Decoder | None
    classifier: Classifier | None
    by_name: dict[str, Part | Tensor]  # with each of `Checkpoint.table`


def load_weights(
    checkpoint: Checkpoint, backend: Backend, quant: WritableFormat | None, dtype: torch.dtype, expands: bool = False
) -> Weights:
    """Without `quant`, the checkpoint's own blocks are kept, unless it `expands` them."""
    config, loader = checkpoint.config, _Loader(checkpoint, backend, quant, dtype, expands)
    # A matrix may be in memory twice while it is laid out, so the largest go first.
    own = names.DECODER_EMBEDDING if names.DECODER_EMBEDDING in checkpoint.tensors else names.EMBEDDING
    by_token = {name: loader.by_token(name) for name in dict.fromkeys([names.EMBEDDING, checkpoint.head, own])}
    encoder = Encoder(
        loader.embedding("encoder", by_token[names.EMBEDDING]),
        [(loader.self_attention("encoder", i), loader.feed_forward("encoder", i)) for i in range(config.encoder.depth)],
        loader.last_norm("encoder"),
    )
    if not checkpoint.has_decoder:
        return Weights(encoder, None, None, loader.by_name)
    decoder = Decoder(
        loader.embedding("decoder", by_token[own]),
        [
            (loader.self_attention("decoder", i), loader.cross_attention(i), loader.feed_forward("decoder", i))
            for i in range(config.decoder.depth)
        ],
        loader.last_norm("decoder"),
        Projection(by_token[checkpoint.head], loader.logits_bias()),
    )
    return Weights(encoder, decoder, loader.classifier(), loader.by_name)


class _Loader:
    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, quant: WritableFormat | None, dtype: torch.dtype, expands: bool
    ) -> None:
        self._checkpoint, self._config, self._naming = checkpoint, checkpoint.config, checkpoint.naming
        self._backend, self._quant, self._dtype, self._expands = backend, quant, dtype, expands
        self.by_name: dict[str, Part | Tensor] = {}
        self._bias_lines: dict[Sublayer, Tensor] = {}  # by the sublayer that holds the table
        self._norms = {stack: checkpoint.norms(stack) for stack in names.SUBLAYERS}
        self._outliers, self._files = outliers_of(checkpoint), MappedFiles()

    def embedding(self, stack: str, table: Matrix) -> Embedding:
        return Embedding(table, self._positions(stack), self._optional_norm(self._norms[stack].of_embedding))

    def self_attention(self, stack: str, layer: int) -> SelfAttention:
        trim_heap()  # once for each layer
        sublayer = Sublayer(stack, layer, SELF_ATTENTION)
        bias, norm = self._position_bias(sublayer), self._input_norm(sublayer)
        return SelfAttention(norm, self._joined(sublayer, "q", "k", "v"), self._joined(sublayer, "o")[0], bias)

    def cross_attention(self, layer: int) -> CrossAttention:
        sublayer = Sublayer("decoder", layer, CROSS_ATTENTION)
        norm, (query,) = self._input_norm(sublayer), self._joined(sublayer, "q")
        return CrossAttention(norm, query, self._joined(sublayer, "k", "v"), self._joined(sublayer, "o")[0])

    def feed_forward(self, stack: str, layer: int) -> FeedForward:
        sublayer = Sublayer(stack, layer, FEED_FORWARD)
        norm, function = self._input_norm(sublayer), ACTIVATIONS[self._config.activation]
        up = self._joined(sublayer, *self._checkpoint.feed_forward_inputs, alternate=True)
        activate = epilogues.activation(function, gated=self._checkpoint.is_gated and len(up) == 1)
        finishes = (activate,) if len(up) == 1 else (activate, epilogues.scale_residual)
        return FeedForward(norm, up, finishes, self._joined(sublayer, "down")[0])

    def last_norm(self, stack: str) -> Norm:
        return self._norm(self._norms[stack].last)

    def logits_bias(self) -> Tensor | None:
        """Most checkpoints that have one never trained it."""
        if names.LOGITS_BIAS not in self._checkpoint.tensors or not (bias := self._table(names.LOGITS_BIAS)).any():
            return None
        return bias[0].to(self._backend.device)

    def classifier(self) -> Classifier | None:
        if not self._checkpoint.has_classifier:
            return None
        config, parts = self._config, [self._table(name).double() for name in names.CLASSIFIER]
        return Classifier((parts[0], parts[1]), (parts[2], parts[3]), config.labels, config.problem_type)

    def by_token(self, name: str) -> Matrix:
        """A few rows at a time: in float32, NLLB's embedding outweighs the whole packed model."""
        tensor, stored_as, backend = self._checkpoint.tensors[name], self._format(name), self._backend
        if not isinstance(stored_as, WritableFormat | torch.dtype) or format_of(tensor) == stored_as:
            return self._matrix(name)
        values = slabs(tensor, self._files, backend.slab_height(tensor.shape[1]))
        matrix = backend.lay_out_slabs((backend.encode(x, stored_as) for x in values), tensor.shape[0], stored_as)
        self.by_name[name] = Part(matrix, slice(matrix.rows))
        return matrix

    def _matrix(self, *parts: str, alternate: bool = False) -> Matrix:
        """Of parts that have one format."""
        stored_as, (rows, _) = self._format(parts[0]), self._checkpoint.tensors[parts[0]].shape
        count = len(parts)
        places = [slice(i, None, count) if alternate else slice(i * rows, (i + 1) * rows) for i in range(count)]
        joined = first = self._encoded(parts[0], stored_as)
        if count > 1:
            joined = self._backend.empty(count * rows, first.shape[1], dtype=first.dtype)
            for name, place in zip(parts, places, strict=True):
                joined[place] = first if name == parts[0] else self._encoded(name, stored_as)
                self._release(name)
        matrix = self._backend.lay_out(joined, stored_as)
        self._release(*parts)
        self.by_name.update({name: Part(matrix, place) for name, place in zip(parts, places, strict=True)})
        return matrix

    def _table(self, name: str) -> Tensor:
        self.by_name[name] = table = self._checkpoint.table(name)
        return table

    def _norm(self, name: str) -> Norm:
        device, has_bias = self._backend.device, self._config.family.has_layer_norm
        weight = self._table(name).to(device)
        return Norm(weight, self._config.epsilon, self._table(bias_of(name)).to(device) if has_bias else None)

    def _optional_norm(self, name: str | None) -> Norm | None:
        return None if name is None else self._norm(name)

    def _input_norm(self, sublayer: Sublayer) -> Norm | None:
        return self._optional_norm(self._norms[sublayer.stack].of_inputs[sublayer])

    def _positions(self, stack: str) -> Tensor | None:
        if isinstance(positions := self._config.positions, Relative):
            return None
        name, end = weight_of(self._naming.positions, stack), positions.offset + self._config.max_tokens
        if positions.sinusoids and name not in self._checkpoint.tensors:
            table = positions.sinusoids(end, self._config.width)
        else:
            table = self._table(name)
        return torch.nn.functional.pad(table[positions.offset : end], (0, 0, 0, 1)).to(self._backend.device)

    def _position_bias(self, sublayer: Sublayer) -> Tensor | None:
        if not isinstance(positions := self._config.positions, Relative):
            return None
        owner = sublayer if self._checkpoint.has_bias_in_every_layer(sublayer.stack) else sublayer._replace(layer=0)
        if owner not in self._bias_lines:
            table = self._table(self._naming.weight(owner, "position_bias"))
            line = bias_line(table, positions.max_distance, bidirectional=owner.stack == "encoder")
            self._bias_lines[owner] = line.to(self._backend.device)
        return self._bias_lines[owner]

    def _joined(self, sublayer: Sublayer, *roles: str, alternate: bool = False) -> Joined:
        runs = groupby((self._naming.weight(sublayer, role) for role in roles), key=self._format)
        return tuple(self._projection([*parts], alternate) for _, parts in runs)

    def _projection(self, parts: list[str], alternate: bool) -> Projection:
        matrix = self._matrix(*parts, alternate=alternate)
        if not self._config.family.has_biases:
            return Projection(matrix, None)
        biases = torch.stack([self._table(bias_of(name)) for name in parts], dim=int(alternate))
        # An encoder is bound by arithmetic, of which a finer input takes twice as much, and it gains little.
        wants_fine_input = parts[0] in self._outliers.readers and parts[0].startswith("decoder.")
        wants_fine_input |= parts[0] in self._outliers.deciders and self._backend.tunes_any_fine_input
        return Projection(matrix, biases.flatten().to(self._backend.device), wants_fine_input)

    def _format(self, name: str) -> Format:
        tensor = self._checkpoint.tensors[name]
        if self._quant:
            return quantized_format(name, tensor.shape[1], self._quant, self._outliers) or self._dtype
        if isinstance(own := format_of(tensor), BlockFormat):
            return self._dtype if self._expands else own
        return min(self._dtype, own, key=lambda dtype: dtype.itemsize)  # the kernels widen it exactly

    def _encoded(self, name: str, stored_as: Format) -> Tensor:
        tensor = self._checkpoint.tensors[name]
        if isinstance(stored_as, BlockFormat) and format_of(tensor) == stored_as:
            return blocks_of(tensor).to(self._backend.device)
        assert isinstance(stored_as, WritableFormat | torch.dtype)
        return self._backend.encode(floats(tensor), stored_as)

    def _release(self, *read: str) -> None:
        self._checkpoint.release()
        for name in read:
            self._files.page_out(data_of(self._checkpoint.tensors[name]))

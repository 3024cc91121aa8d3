"""Whole-sequence passes over one batch: the encoder alone, the decoder's memories of it, and teacher forcing."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Backend
from pentode.backends.plan import Spans
from pentode.t5.network import Network, Tokens

Ids = Sequence[int]


def packed_ids(sequences: Sequence[Ids], rows: int = 0) -> Tensor:
    """End to end on the host, with zeros after them up to `rows`."""
    ids = np.fromiter(chain.from_iterable(sequences), np.int32)
    return torch.from_numpy(np.pad(ids, (0, max(0, rows - len(ids)))))


def span_table(sequences: Sequence[Ids], count: int = 0) -> Tensor:
    """With empty spans after theirs, up to `count`."""
    lengths = [len(ids) for ids in sequences] + [0] * (count - len(sequences))
    return torch.from_numpy(np.array(list(zip(accumulate(lengths, initial=0), lengths, strict=False)), np.int32))


@dataclass(frozen=True)
class EncodingShape:
    rows: int
    sequences: int
    longest: int
    is_masked: bool
    dtype: torch.dtype

    @classmethod
    def holding(cls, backend: Backend, lengths: list[int], is_masked: bool, dtype: torch.dtype) -> "EncodingShape":
        rows, sequences, longest = map(backend.bucket, (sum(lengths), len(lengths), max(lengths)))
        return cls(rows, sequences, longest, is_masked, dtype)

    def nbytes(self, network: Network) -> int:
        return self.rows * network.activation_bytes


class EncoderPass:
    """The buffers and the program for batches of one shape."""

    def __init__(self, network: Network, shape: EncodingShape) -> None:
        self._backend, empty = network.backend, network.backend.empty
        self._source = _blank_tokens(self._backend, shape)
        self._key_mask = empty(shape.rows) if shape.is_masked else None
        self._encoded = empty(shape.rows, network.config.width, dtype=shape.dtype)
        self._program = self._backend.compile(network.encode(self._source, self._encoded, self._key_mask))

    def run(self, sources: Sequence[Ids], visible: list[bool], out: Tensor) -> None:
        """Fills the start of each of out [sources, length, width]. `visible` has a flag for each token, if masked."""
        _fill(self._backend, self._source, sources)
        if self._key_mask is not None:
            self._key_mask[: len(visible)] = torch.from_numpy(np.where(visible, 0, -np.inf).astype(np.float32))
        self._program()
        lengths = [len(source) for source in sources]
        for padded, rows in zip(out, self._encoded[: sum(lengths)].split(lengths), strict=True):
            padded[: len(rows)] = rows
        self._backend.look(self._source.spans.table)()  # the next user may be on another stream


@dataclass(frozen=True)
class MemoryShape:
    rows: int
    sequences: int
    longest: int

    def nbytes(self, network: Network) -> int:
        return self.rows * (network.activation_bytes + network.key_value_bytes)


class MemoryPass:
    """Encodes sources into each decoder layer's keys and values, end to end: in the memories given, or in its own."""

    def __init__(self, network: Network, shape: MemoryShape, memories: Tensor | None = None) -> None:
        self._backend, self._source = network.backend, _blank_tokens(network.backend, shape)
        self.memories = network.key_value_buffers(shape.rows) if memories is None else memories
        self._program = self._backend.compile(network.memorize(self._source, list(self.memories)))

    def run(self, sources: Sequence[Ids]) -> None:
        _fill(self._backend, self._source, sources)
        self._program()

    def wait(self) -> None:
        """For all the work queued so far."""
        self._backend.look(self._source.spans.table)()


def _blank_tokens(backend: Backend, shape: EncodingShape | MemoryShape) -> Tokens:
    spans = Spans(backend.empty(shape.sequences, 2, dtype=torch.int32), shape.longest)
    return Tokens(backend.empty(shape.rows, dtype=torch.int32), spans)


def _fill(backend: Backend, tokens: Tokens, sequences: Sequence[Ids]) -> None:
    tokens.ids.copy_(backend.send(packed_ids(sequences, len(tokens.ids)).numpy()))
    tokens.spans.table.copy_(backend.send(span_table(sequences, len(tokens.spans.table)).numpy()))


def teacher_force(network: Network, sources: Sequence[Ids], targets: Sequence[Ids]) -> Tensor:
    """The logits that predict each target token: float32 [target rows, vocabulary]."""
    backend, source, shifted = network.backend, tokens_of(network.backend, sources), decoder_inputs(network, targets)
    memories = list(network.key_value_buffers(len(source.ids)))
    logits = backend.empty(len(shifted.ids), network.config.vocabulary)
    backend.compile(network.memorize(source, memories) + network.decode(shifted, source, memories, logits))()
    return logits


def decoder_inputs(network: Network, targets: Sequence[Ids]) -> Tokens:
    return tokens_of(network.backend, [[network.config.start_token, *ids[:-1]] for ids in targets])


def tokens_of(backend: Backend, sequences: Sequence[Ids]) -> Tokens:
    spans = Spans(span_table(sequences).to(backend.device), longest=max(map(len, sequences)))
    return Tokens(packed_ids(sequences).to(backend.device), spans)

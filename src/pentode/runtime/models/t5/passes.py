"""Whole-sequence passes over one batch: the encoder alone, the decoder's memories of it, and teacher forcing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Backend
from pentode.core.errors import ModelError
from pentode.ir.plan import Spans
from pentode.runtime.models.t5.network import Network, Tokens

Ids = Sequence[int]
# In a source, a token that a mask hides. Nothing sees it, but it keeps its neighbours as far apart as they were.
HIDDEN = -1


def visible_length(source: Ids) -> int:
    return len(source) - source.count(HIDDEN)


def hides_any(sources: Sequence[Ids]) -> bool:
    return any(HIDDEN in source for source in sources)


def packed_ids(sequences: Sequence[Ids], rows: int = 0) -> Tensor:
    """End to end on the host, with zeros after them up to `rows`."""
    ids = np.fromiter(chain.from_iterable(sequences), np.int32)
    return torch.from_numpy(np.pad(ids.clip(0), (0, max(0, rows - len(ids)))))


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
            _fill_mask(self._key_mask, np.array(visible))
        self._program()
        lengths = [len(source) for source in sources]
        for padded, rows in zip(out, self._encoded[: sum(lengths)].split(lengths), strict=True):
            padded[: len(rows)] = rows
        total = self._encoded[: sum(lengths)].sum(dtype=torch.float32)
        require_number(float(self._backend.copy_to_host(total)()))


@dataclass(frozen=True)
class MemoryShape:
    rows: int
    sequences: int
    longest: int
    is_masked: bool = False

    def nbytes(self, network: Network) -> int:
        return self.rows * (network.activation_bytes + network.key_value_bytes)


class MemoryPass:
    """Encodes sources into each decoder layer's keys and values, end to end: in the memories given, or in its own."""

    def __init__(self, network: Network, shape: MemoryShape, memories: Tensor | None = None) -> None:
        self._backend, self.source = network.backend, _blank_tokens(network.backend, shape)
        self.memories = network.key_value_buffers(shape.rows) if memories is None else memories
        self.is_masked = shape.is_masked
        self._key_mask = self._backend.empty(shape.rows) if shape.is_masked else None
        self._program = self._backend.compile(network.memorize(self.source, list(self.memories), self._key_mask))

    def run(self, sources: Sequence[Ids]) -> None:
        """Each source's visible tokens come first among its rows."""
        _fill(self._backend, self.source, sources)
        if self._key_mask is None:
            return self._program()
        is_hidden = np.concatenate(sources) == HIDDEN
        _fill_mask(self._key_mask, ~is_hidden)
        self._program()
        order = np.lexsort((is_hidden, np.repeat(np.arange(len(sources)), [*map(len, sources)])))
        self.memories[:, : len(order)] = self.memories[:, self._backend.copy_to_device(order)]
        return None

    def wait(self) -> None:
        """For all the work queued so far."""
        self._backend.copy_to_host(self.source.spans.table)()


def _blank_tokens(backend: Backend, shape: EncodingShape | MemoryShape) -> Tokens:
    spans = Spans(backend.empty(shape.sequences, 2, dtype=torch.int32), shape.longest)
    return Tokens(backend.empty(shape.rows, dtype=torch.int32), spans)


def _fill(backend: Backend, tokens: Tokens, sequences: Sequence[Ids]) -> None:
    tokens.ids.copy_(backend.copy_to_device(packed_ids(sequences, len(tokens.ids)).numpy()))
    tokens.spans.table.copy_(backend.copy_to_device(span_table(sequences, len(tokens.spans.table)).numpy()))


def _fill_mask(key_mask: Tensor, is_visible: np.ndarray) -> None:
    key_mask[: len(is_visible)] = torch.from_numpy(np.where(is_visible, 0, -np.inf).astype(np.float32))


def require_number(total: float) -> None:
    if math.isnan(total):
        raise ModelError("the model produced NaN: its weights are damaged, or need dtype bfloat16 or float32")


def teacher_force(network: Network, sources: Sequence[Ids], targets: Sequence[Ids]) -> Tensor:
    """The logits that predict each target token: float32 [target rows, vocabulary]."""
    backend, shifted, lengths = network.backend, decoder_inputs(network, targets), [*map(len, sources)]
    memory_pass = MemoryPass(network, MemoryShape(sum(lengths), len(sources), max(lengths), hides_any(sources)))
    memory_pass.run(sources)
    source = memory_pass.source
    if memory_pass.is_masked:
        source.spans.table[:, 1] = backend.copy_to_device(np.array([*map(visible_length, sources)], np.int32))
    logits = backend.result((len(shifted.ids), network.config.vocabulary), torch.float32)
    backend.compile(network.decode(shifted, source, list(memory_pass.memories), logits))()
    return logits


def decoder_inputs(network: Network, targets: Sequence[Ids]) -> Tokens:
    return tokens_of(network.backend, [[network.config.start_token, *ids[:-1]] for ids in targets])


def tokens_of(backend: Backend, sequences: Sequence[Ids]) -> Tokens:
    spans = Spans(span_table(sequences).to(backend.device), longest=max(map(len, sequences)))
    return Tokens(packed_ids(sequences).to(backend.device), spans)

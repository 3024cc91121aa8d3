"""Whole-sequence passes over one batch: the encoder alone, and teacher forcing."""

from collections.abc import Sequence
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


def span_table(sequences: Sequence[Ids]) -> Tensor:
    lengths = [len(ids) for ids in sequences]
    return torch.from_numpy(np.array(list(zip(accumulate(lengths, initial=0), lengths, strict=False)), np.int32))


def encode(network: Network, sources: Sequence[Ids], dtype: torch.dtype, visible: list[bool] | None = None) -> Tensor:
    """[source rows, width]. `visible` says of each packed row whether it may be attended to."""
    backend, source = network.backend, _tokens(network.backend, sources)
    out = backend.empty(len(source.ids), network.config.width, dtype=dtype)
    key_mask = None
    if visible is not None:
        key_mask = torch.from_numpy(np.where(visible, 0, -np.inf).astype(np.float32)).to(backend.device)
    backend.compile(network.encode(source, out, key_mask))()
    return out


def teacher_force(network: Network, sources: Sequence[Ids], targets: Sequence[Ids]) -> Tensor:
    """The logits that predict each target token: float32 [target rows, vocabulary]."""
    backend, source = network.backend, _tokens(network.backend, sources)
    shifted = _tokens(backend, [[network.config.start_token, *ids[:-1]] for ids in targets])
    memories = network.key_value_buffers(len(source.ids))
    logits = backend.empty(len(shifted.ids), network.config.vocabulary)
    backend.compile(network.memorize(source, memories) + network.decode(shifted, source, memories, logits))()
    return logits


def _tokens(backend: Backend, sequences: Sequence[Ids]) -> Tokens:
    spans = Spans(span_table(sequences).to(backend.device), longest=max(map(len, sequences)))
    return Tokens(packed_ids(sequences).to(backend.device), spans)

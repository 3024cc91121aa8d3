"""Sequences packed end to end, in buffers that one copy from the host refills."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch

from pentode.backends.base import Backend
from pentode.core.sizes import next_power_of_two, round_up
from pentode.ir.plan import Spans
from pentode.runtime.engine.request import Ids, Source
from pentode.runtime.network import Network, Targets, Tokens

_HIDDEN = int(np.float32(-np.inf).view(np.int32))


class Shape(NamedTuple):
    """What packed sequences' programs depend on."""

    rows: int
    sequences: int
    longest: int
    is_masked: bool

    @classmethod
    def holding(cls, backend: Backend, sources: Sequence[Source]) -> "Shape":
        lengths, is_masked = [len(ids) for ids, _ in sources], any(visible for _, visible in sources)
        # Spare spans cost next to nothing, so coarse sizes let more passes share a shape.
        return cls(
            backend.bucket(sum(lengths)), next_power_of_two(len(lengths)), _length_bound(max(lengths)), is_masked
        )


class PackedInput:
    """A buffer for sequences of one shape, which one copy fills."""

    def __init__(self, network: Network, shape: Shape) -> None:
        backend, self._config = network.backend, network.config
        self._backend, self._shape, self._stride = backend, shape, round_up(shape.rows, 4)  # kernels like aligned rows
        self._buffer = backend.empty(4 * self._stride + 2 * shape.sequences, dtype=torch.int32)
        ids, positions, self.cache_rows, key_mask = self._buffer[: 4 * self._stride].view(4, -1)[:, : shape.rows]
        spans = Spans(self._buffer[4 * self._stride :].view(-1, 2), min(shape.longest, shape.rows))
        self.tokens = Tokens(ids, positions, spans, key_mask.view(torch.float32) if shape.is_masked else None)

    def fill(self, sources: Sequence[Source], cache_starts: Sequence[int] = ()) -> None:
        """Each source's visible tokens are to take the rows of the KV cache from its start on."""
        packed = np.zeros(len(self._buffer), np.int32)
        ids, positions, cache_rows, key_mask = packed[: 4 * self._stride].reshape(4, -1)
        spans = packed[4 * self._stride :]
        lengths = [len(source.ids) for source in sources]
        firsts, total = [0, *accumulate(lengths[:-1])], sum(lengths)
        ids[:total] = np.fromiter(chain.from_iterable(source.ids for source in sources), np.int32, total)
        spans[0 : 2 * len(sources) : 2], spans[1 : 2 * len(sources) : 2] = firsts, lengths
        is_counted = ids[:total] != self._config.skipped_token
        before = is_counted.cumsum() - is_counted
        positions[:total] = before - before[firsts].repeat(lengths)
        if self._shape.is_masked:
            key_mask[:total] = np.where(np.concatenate([x.visible or [True] * len(x.ids) for x in sources]), 0, _HIDDEN)
        if cache_starts:
            counts = np.array([source.visible_length for source in sources])
            shifts = np.array(cache_starts) - (counts.cumsum() - counts)
            cache_rows[:] = -1
            cache_rows[:total][key_mask[:total] == 0] = np.arange(counts.sum()) + shifts.repeat(counts)
        self._buffer.copy_(self._backend.copy_to_device(packed))


def packed(network: Network, sources: Sequence[Source]) -> Tokens:
    (buffer := PackedInput(network, Shape.holding(network.backend, sources))).fill(sources)
    return buffer.tokens


class TargetShape(NamedTuple):
    tokens: Shape
    sources: int
    most_rows: int  # of one source's targets
    longest_source: int


class TargetGroups(NamedTuple):
    """For each source, the decoder's inputs that attend to it, and its first row and length."""

    inputs: Sequence[Sequence[Ids]]
    sources: Sequence[tuple[int, int]]

    @property
    def sequences(self) -> list[Source]:
        return [Source(ids) for group in self.inputs for ids in group]

    @property
    def rows(self) -> list[int]:
        return [sum(map(len, group)) for group in self.inputs]

    def shape(self, backend: Backend) -> TargetShape:
        bounds = map(_length_bound, (max(self.rows), max(length for _, length in self.sources)))
        return TargetShape(Shape.holding(backend, self.sequences), next_power_of_two(len(self.inputs)), *bounds)


class PackedTargets:
    def __init__(self, network: Network, shape: TargetShape) -> None:
        self._backend, self.input = network.backend, PackedInput(network, shape.tokens)
        self._spans = self._backend.empty(2, round_up(shape.sources, 2), 2, dtype=torch.int32)  # so both are aligned
        by_source, sources = self._spans[:, : shape.sources]
        self.targets = Targets(
            self.input.tokens, Spans(by_source, shape.most_rows), Spans(sources, shape.longest_source)
        )

    def fill(self, groups: TargetGroups, cache_starts: Sequence[int] = ()) -> None:
        self.input.fill(groups.sequences, cache_starts)
        spans, rows = np.zeros(self._spans.shape, np.int32), groups.rows
        spans[:, : len(rows)] = spans_of(rows), groups.sources
        self._spans.copy_(self._backend.copy_to_device(spans))


def packed_targets(network: Network, groups: TargetGroups) -> Targets:
    (buffer := PackedTargets(network, groups.shape(network.backend))).fill(groups)
    return buffer.targets


def _length_bound(longest: int) -> int:
    """No kernel takes fewer queries at a time than the least of these."""
    return max(next_power_of_two(longest), 64)


def spans_of(lengths: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(accumulate(lengths, initial=0), lengths, strict=False))

"""Passes over whole sequences, packed end to end: to encode them, to fill the KV cache, or to score their targets."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Backend, Program
from pentode.core.sizes import next_power_of_two, round_up
from pentode.ir.plan import Spans
from pentode.runtime.engine.request import Encode, Score, Source, not_a_number
from pentode.runtime.network import Network, Tokens

_MOST_KEPT = 32  # passes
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
            backend.bucket(sum(lengths)), next_power_of_two(len(lengths)), next_power_of_two(max(lengths)), is_masked
        )


class PackedInput:
    """A buffer for sequences of one shape, which one copy fills."""

    def __init__(self, backend: Backend, shape: Shape) -> None:
        self._backend, self._shape, self._stride = backend, shape, round_up(shape.rows, 4)  # kernels like aligned rows
        self._buffer = backend.empty(3 * self._stride + 2 * shape.sequences, dtype=torch.int32)
        ids, self.cache_rows, key_mask = self._buffer[: 3 * self._stride].view(3, -1)[:, : shape.rows]
        spans = Spans(self._buffer[3 * self._stride :].view(-1, 2), min(shape.longest, shape.rows))
        self.tokens = Tokens(ids, spans, key_mask.view(torch.float32) if shape.is_masked else None)

    def fill(self, sources: Sequence[Source], cache_starts: Sequence[int] = ()) -> None:
        """Each source's visible tokens are to take the rows of the KV cache from its start on."""
        packed = np.zeros(len(self._buffer), np.int32)
        (ids, cache_rows, key_mask), spans = packed[: 3 * self._stride].reshape(3, -1), packed[3 * self._stride :]
        lengths = [len(source.ids) for source in sources]
        firsts, total = [0, *accumulate(lengths[:-1])], sum(lengths)
        ids[:total] = np.fromiter(chain.from_iterable(source.ids for source in sources), np.int32, total)
        spans[0 : 2 * len(sources) : 2], spans[1 : 2 * len(sources) : 2] = firsts, lengths
        if self._shape.is_masked:
            key_mask[:total] = np.where(np.concatenate([x.visible or [True] * len(x.ids) for x in sources]), 0, _HIDDEN)
        if cache_starts:
            counts = np.array([source.visible_length for source in sources])
            shifts = np.array(cache_starts) - (counts.cumsum() - counts)
            cache_rows[:] = -1
            cache_rows[:total][key_mask[:total] == 0] = np.arange(counts.sum()) + shifts.repeat(counts)
        self._buffer.copy_(self._backend.copy_to_device(packed))


def packed(backend: Backend, sources: Sequence[Source]) -> Tokens:
    (buffer := PackedInput(backend, Shape.holding(backend, sources))).fill(sources)
    return buffer.tokens


def shifted_right(network: Network, target: Sequence[int]) -> Source:
    """The decoder's input, under teacher forcing."""
    return Source([network.config.start_token, *target[:-1]])


class _Pass:
    """The encoder for sources of one shape, and what has so far been compiled to follow it."""

    def __init__(self, network: Network, shape: Shape) -> None:
        self.input = PackedInput(network.backend, shape)
        self.encoder = network.encoder(self.input.tokens)
        self.run_encoder = network.backend.compile(self.encoder.plan)
        self.nbytes = shape.rows * network.activation_bytes
        self.store_kv: Program | None = None
        self.output: tuple[Tensor, Program] | None = None
        self.decoder: tuple[Shape, PackedInput, Tensor, Program] | None = None


class Passes:
    """It keeps the buffers and programs of recent shapes, within `most_bytes` but for the last."""

    def __init__(self, network: Network, most_bytes: int) -> None:
        self._network, self._backend, self._most_bytes = network, network.backend, most_bytes
        self._kept: dict[Shape, _Pass] = {}  # the most recently used last

    def prefill(self, sources: Sequence[Source], cache_starts: Sequence[int], kv_cache: Tensor) -> None:
        own = self._encoded(sources, cache_starts)
        if own.store_kv is None:
            own.store_kv = self._backend.compile(
                self._network.store_cross_kv(own.encoder, own.input.cache_rows, kv_cache)
            )
        own.store_kv()

    def forget_kv_cache(self) -> None:
        for own in self._kept.values():
            own.store_kv = None

    def encode(self, items: Sequence[Encode]) -> list[Exception | None]:
        own = self._encoded([item.source for item in items])
        if own.output is None:
            out = self._backend.empty(*own.encoder.states.shape, dtype=items[0].out.dtype)
            own.output = out, self._backend.compile(self._network.encoder_output(own.encoder, out))
        (out, program), lengths = own.output, [len(item.out) for item in items]
        program()
        out = out[: sum(lengths)]
        for item, rows in zip(items, out.split(lengths), strict=True):
            item.out.copy_(rows)
        return [
            not_a_number() if is_nan else None for is_nan in self._nan_flags(out.sum(1, dtype=torch.float32), lengths)
        ]

    def score(self, items: Sequence[Score]) -> list[Tensor | Exception]:
        network, own = self._network, self._encoded([item.source for item in items])
        targets, lengths = [shifted_right(network, item.target) for item in items], [len(x.target) for x in items]
        shape = Shape.holding(self._backend, targets)
        if not own.decoder or own.decoder[0] != shape:
            own.decoder = None  # first, so that its buffers are not held beside the new
            target = PackedInput(self._backend, shape)
            decoder = network.decoder(target.tokens, own.input.tokens, own.encoder)
            own.decoder = shape, target, decoder.states, self._backend.compile(decoder.plan)
            own.nbytes = (len(own.encoder.states) + shape.rows) * network.activation_bytes
        _, target, states, run_decoder = own.decoder
        target.fill(targets)
        run_decoder()
        logits = self._backend.result((sum(lengths), network.config.vocabulary), torch.float32)
        self._backend.compile(network.head(states[: len(logits)], logits))()

        ids = self._backend.copy_to_device(np.fromiter(chain.from_iterable(item.target for item in items), np.int64))
        needs_softmax = not all(item.wants_logits for item in items)
        chosen = logits.log_softmax(-1).gather(1, ids[:, None])[:, 0] if needs_softmax else logits.sum(1)
        parts = zip(items, logits.split(lengths), chosen.split(lengths), strict=True)
        # A caller's result must not keep its neighbours' logits alive.
        results = [
            (logits if len(items) == 1 else whole.clone()) if item.wants_logits else one for item, whole, one in parts
        ]
        flags = self._nan_flags(chosen, lengths)
        return [not_a_number() if is_nan else result for result, is_nan in zip(results, flags, strict=True)]

    def trim(self, spared: int = 0) -> None:
        """Drop the least recently used, but for so many."""
        while len(self._kept) > spared and (
            len(self._kept) > _MOST_KEPT or sum(own.nbytes for own in self._kept.values()) > self._most_bytes
        ):
            del self._kept[next(iter(self._kept))]

    def _encoded(self, sources: Sequence[Source], cache_starts: Sequence[int] = ()) -> _Pass:
        shape = Shape.holding(self._backend, sources)
        if (own := self._kept.pop(shape, None)) is None:
            self.trim()
            own = _Pass(self._network, shape)
        self._kept[shape] = own
        own.input.fill(sources, cache_starts)
        own.run_encoder()
        return own

    def _nan_flags(self, by_row: Tensor, lengths: list[int]) -> list[bool]:
        """For each sequence. It waits for all the work queued so far, since the caller may be on another stream."""
        starts, wait = [0, *accumulate(lengths[:-1])], self._backend.copy_to_host(by_row)
        flags: list[bool] = np.logical_or.reduceat(np.isnan(wait().numpy()), starts).tolist()
        return flags

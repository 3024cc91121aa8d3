"""Passes over whole sequences: to encode them, to fill the KV cache, or to score their targets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Program
from pentode.runtime.engine.head import SlabHead
from pentode.runtime.engine.packing import PackedInput, PackedTargets, Shape, TargetGroups, TargetShape, spans_of
from pentode.runtime.engine.request import Encode, Generate, Ids, Score, Source, not_a_number, start_of
from pentode.runtime.network import Network, Stack

_MOST_KEPT, _MOST_DECODERS = 32, 4  # passes, and those of the decoder after each of the encoder


class _DecoderPass:
    def __init__(self, network: Network, shape: TargetShape, plan: Callable[[PackedTargets], Stack]) -> None:
        self._input = PackedTargets(network, shape)
        decoder = plan(self._input)
        self._states, self._program = decoder.states, network.backend.compile(decoder.plan)
        self.nbytes = shape.tokens.rows * network.activation_bytes

    def run(self, groups: TargetGroups, cache_starts: Sequence[int] = ()) -> Tensor:
        self._input.fill(groups, cache_starts)
        self._program()
        return self._states


class _EncoderPass:
    """The encoder for sources of one shape, and what has so far been compiled to follow it."""

    def __init__(self, network: Network, shape: Shape) -> None:
        self.shape, self.input = shape, PackedInput(network, shape)
        self.encoder = network.encoder(self.input.tokens)
        self.run_encoder = network.backend.compile(self.encoder.plan)
        self._own_bytes = shape.rows * network.activation_bytes
        self.store_kv: Program | None = None
        self.output: tuple[Tensor, Program] | None = None
        self.decoders: dict[TargetShape, _DecoderPass] = {}  # the most recently used last

    @property
    def nbytes(self) -> int:
        return self._own_bytes + sum(decoder.nbytes for decoder in self.decoders.values())


Kept = TypeVar("Kept", _EncoderPass, _DecoderPass)


class Passes:
    """It keeps the buffers and programs of recent shapes, within `most_bytes` but for the last."""

    def __init__(self, network: Network, most_bytes: int, most_logit_rows: int) -> None:
        self._network, self._backend, self._most_bytes = network, network.backend, most_bytes
        self._kept: dict[Shape | TargetShape, Any] = {}  # the most recently used last
        self._head = SlabHead(network, most_logit_rows)

    def prefill(
        self, items: Sequence[Generate], starts: Sequence[int], kv_cache: Tensor
    ) -> list[Callable[[], list[float]]]:
        """Each source and then its prefix go to the cache from its start. A result waits for the prefix's logprobs."""
        network, own = self._network, self._encoded([item.source for item in items], starts)
        if own.store_kv is None:
            own.store_kv = self._backend.compile(network.store_cross_kv(own.encoder, own.input.cache_rows, kv_cache))
        own.store_kv()
        if not (prefixed := [(item, start) for item, start in zip(items, starts, strict=True) if item.prefix]):
            return [list] * len(items)

        sources = [(start, item.source.visible_length) for item, start in prefixed]
        groups = TargetGroups([[self._shifted(item.prefix)] for item, _ in prefixed], sources)
        shape = groups.shape(self._backend)
        decoder = self._reused(
            shape,
            lambda: _DecoderPass(
                network, shape, lambda x: network.cached_decoder(x.targets, x.input.cache_rows, kv_cache)
            ),
        )
        tokens = np.fromiter(chain.from_iterable(item.prefix for item in items), np.int64)
        wait = self._head.logprobs(decoder.run(groups, [*map(sum, sources)]), np.arange(len(tokens)), tokens)
        return [partial(_part, wait, *span) for span in spans_of([len(item.prefix) for item in items])]

    def forget_kv_cache(self) -> None:
        self._kept = {shape: own for shape, own in self._kept.items() if isinstance(own, _EncoderPass)}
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
        has_nan = np.logical_or.reduceat(self._nan_rows(out), [first for first, _ in spans_of(lengths)])
        return [not_a_number() if flag else None for flag in has_nan.tolist()]

    def score(self, items: Sequence[Score], most_rows: int) -> Iterator[list[Any] | None]:
        """A lone item with more target rows takes several passes of the decoder, with a None between each two."""
        own = self._encoded([item.source for item in items])
        first, *others = _runs(items[0].targets, most_rows)
        if not others:
            yield self._scored(own, items)
            return
        del self._kept[own.shape]  # or a pass that comes between could overwrite it
        parts = self._scored(own, [replace(items[0], targets=first)])
        for targets in others:
            yield None
            parts += self._scored(own, [replace(items[0], targets=targets)])
        yield [x for x in parts if isinstance(x, Exception)][:1] or [np.concatenate(parts)]

    def trim(self) -> None:
        """Drop the least recently used."""
        if self._head.nbytes > self._most_bytes:
            self._head.release()
        while len(self._kept) > _MOST_KEPT or sum(own.nbytes for own in self._kept.values()) > self._most_bytes:
            del self._kept[next(iter(self._kept))]

    def _reused(self, shape: Shape | TargetShape, make: Callable[[], Kept]) -> Kept:
        own: Kept | None = self._kept.pop(shape, None)
        if own is None:
            self.trim()
            own = make()
        self._kept[shape] = own
        return own

    def _encoded(self, sources: Sequence[Source], cache_starts: Sequence[int] = ()) -> _EncoderPass:
        shape = Shape.holding(self._backend, sources)
        own = self._reused(shape, lambda: _EncoderPass(self._network, shape))
        own.input.fill(sources, cache_starts)
        own.run_encoder()
        return own

    def _shifted(self, target: Ids) -> tuple[int, ...]:
        """The decoder's input, under teacher forcing."""
        return start_of(target, self._network.config.start_token), *target[:-1]

    def _scored(self, own: _EncoderPass, items: Sequence[Score]) -> list[Any]:
        # Targets that differ only in their last token share their rows.
        firsts, inputs, row = list[list[int]](), list[list[tuple[int, ...]]](), 0
        for item in items:
            shifted, starts = [*map(self._shifted, item.targets)], dict[tuple[int, ...], int]()
            for ids in dict.fromkeys(shifted):
                starts[ids], row = row, row + len(ids)
            firsts.append([starts[ids] for ids in shifted])
            inputs.append([*starts])
        groups = TargetGroups(inputs, spans_of([len(item.source.ids) for item in items]))
        states, results = (
            self._decoder_after(own, groups.shape(self._backend)).run(groups),
            list[Any]([None] * len(items)),
        )
        for wanted, finish in (("logprobs", self._logprobs), ("logits", self._logits), ("output", self._outputs)):
            if chosen := [number for number, item in enumerate(items) if item.wants == wanted]:
                for number, result in zip(
                    chosen, finish(states, [items[x] for x in chosen], [firsts[x] for x in chosen]), strict=True
                ):
                    results[number] = result
        return results

    def _decoder_after(self, own: _EncoderPass, shape: TargetShape) -> _DecoderPass:
        if (decoder := own.decoders.pop(shape, None)) is None:
            while own.decoders and (len(own.decoders) == _MOST_DECODERS or own.nbytes > self._most_bytes // 2):
                del own.decoders[next(iter(own.decoders))]
            network = self._network
            decoder = _DecoderPass(network, shape, lambda x: network.decoder(x.targets, own.input.tokens, own.encoder))
        own.decoders[shape] = decoder
        return decoder

    def _logprobs(self, states: Tensor, items: list[Score], firsts: list[list[int]]) -> list[Any]:
        targets = [target for item in items for target in item.targets]
        lengths, tokens = np.array([*map(len, targets)]), np.fromiter(chain.from_iterable(targets), np.int64)
        rows = np.arange(len(tokens)) + (np.concatenate(firsts) - (lengths.cumsum() - lengths)).repeat(lengths)
        logprobs = self._head.logprobs(states, rows, tokens)()
        spans = spans_of([sum(map(len, item.targets)) for item in items])
        return [_unless_nan(logprobs[first : first + count]) for first, count in spans]

    def _logits(self, states: Tensor, items: list[Score], firsts: list[list[int]]) -> list[Any]:
        results = [
            self._backend.result((len(x.targets[0]), self._network.config.vocabulary), torch.float32) for x in items
        ]
        for logits, (first,) in zip(results, firsts, strict=True):
            self._backend.compile(self._network.head(states[first : first + len(logits)], logits))()
        return [not_a_number() if self._nan_rows(logits).any() else logits for logits in results]

    def _outputs(self, states: Tensor, items: list[Score], firsts: list[list[int]]) -> list[Any]:
        lasts = np.array([first + len(item.targets[0]) - 1 for item, (first,) in zip(items, firsts, strict=True)])
        out = self._backend.empty(len(items), states.shape[1])
        self._backend.compile(self._network.decoder_output(states[self._backend.copy_to_device(lasts)], out))()
        return [*map(_unless_nan, self._backend.copy_to_host(out)().numpy().copy())]

    def _nan_rows(self, values: Tensor) -> np.ndarray:
        """It waits for all the work queued so far, since the caller may be on another stream."""
        flags: np.ndarray = np.isnan(self._backend.copy_to_host(values.sum(1, dtype=torch.float32))().numpy())
        return flags


def _part(wait: Callable[[], np.ndarray], first: int, count: int) -> list[float]:
    part: list[float] = wait()[first : first + count].tolist()
    return part


def _unless_nan(values: np.ndarray) -> np.ndarray | Exception:
    return not_a_number() if np.isnan(values).any() else values


def _runs(targets: Sequence[Ids], most_rows: int) -> Iterator[Sequence[Ids]]:
    first = rows = 0
    for index, target in enumerate(targets):
        if rows and rows + len(target) > most_rows:
            yield targets[first:index]
            first, rows = index, 0
        rows += len(target)
    yield targets[first:]

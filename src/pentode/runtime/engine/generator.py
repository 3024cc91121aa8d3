"""Share a call's searches among batches, by length and within the memory that there is."""

import hashlib
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from pentode.core.sizes import round_up
from pentode.runtime.engine.batch import Answer, Batch, Search, Shape
from pentode.runtime.engine.options import Options, Rules
from pentode.runtime.engine.schedule import Schedule
from pentode.runtime.engine.sources import Residents, encoded_ahead
from pentode.runtime.models.t5.network import Network
from pentode.runtime.models.t5.passes import Ids, MemoryPass, MemoryShape, hides_any
from pentode.runtime.models.t5.pool import Pool

log = logging.getLogger("pentode")

_CAPACITY_UNIT = 64
_ENCODER_SHARE = 1 / 4  # of the memory budget
_LENGTH_SPREAD = 4  # sources this much shorter than those that filled a batch's memory go to a wider one


class Generator:
    def __init__(self, network: Network) -> None:
        self._network, self._batches, self._passes = network, Pool(network, Batch), Pool(network, MemoryPass)

    def generate(self, sources: Sequence[Ids], options: Options, indices: Sequence[int]) -> list[Answer]:
        """`num_return_sequences` answers for each source, in order."""
        seed, copies = _seed(options), options.num_return_sequences if options.samples_independently else 1
        searches = [
            _search(at, options, seed, index, copy) for at, index in enumerate(indices) for copy in range(copies)
        ]
        found = self.search(sources, searches, options.rules(self._network.config))
        return [answer for answers in found for answer in answers[: options.num_return_sequences]]

    def search(self, sources: Sequence[Ids], searches: Sequence[Search], rules: Rules) -> list[list[Answer]]:
        """Each search's answers, best first. Those of one source are next to each other."""
        # Longest first: a source then fits where any has left, and a job that cannot fit in memory fails at once.
        waiting = sorted(range(len(searches)), key=lambda number: -len(sources[searches[number].source]))
        found: dict[int, list[Answer]] = {}
        budget = self._network.backend.memory_budget()
        while waiting := [number for number in waiting if number not in found]:
            shape, served = self._plan(sources, [searches[number] for number in waiting], rules, budget)
            try:
                with self._network.backend.stepping():
                    found.update(self._answers(shape, sources, {n: searches[n] for n in waiting[:served]}, budget))
            except (torch.OutOfMemoryError, MemoryError):
                if shape.places == 1:
                    raise
                log.warning("Memory ran out with %d sequences at a time, so going on with fewer", shape.slots)
                budget = shape.nbytes(self._network) // 2
                self._batches.clear()
                self._passes.clear()
        return [found[number] for number in range(len(searches))]

    def stream(self, source: Ids, options: Options) -> Iterator[list[int]]:
        """The ids so far of one search with one beam, as they grow."""
        search, budget = _search(0, options, _seed(options), index=0, copy=0), self._network.backend.memory_budget()
        shape, _ = self._plan([source], [search], options.rules(self._network.config), budget)
        with self._batches.borrow(shape) as batch:
            for _ in self._schedule(batch, [source], {0: search}, None).rounds():
                yield batch.collect()(0)[0].ids

    def _plan(self, sources: Sequence[Ids], waiting: list[Search], rules: Rules, budget: int) -> tuple[Shape, int]:
        """The widest batch for the first of these, and how many of them it is to serve."""
        network, bucket = self._network, self._network.backend.bucket
        capacity = round_up(max(search.max_tokens for search in waiting), _CAPACITY_UNIT)
        most = max(network.backend.max_slots // rules.num_beams, 1)
        held, rows, shapes = dict[int, int](), 0, list[Shape]()  # the lengths of the sources that it starts with
        for search in waiting[:most]:
            rows += 0 if search.source in held else len(sources[search.source])
            wider = Shape(bucket(len(shapes) + 1), capacity, bucket(rows), rules)
            if shapes and wider.nbytes(network) > (1 - _ENCODER_SHARE) * budget:
                break
            held[search.source] = len(sources[search.source])
            shapes.append(wider)

        shape, served = shapes[-1], waiting
        if shape.places == 1:
            served = list(takewhile(lambda search: search.source in held, waiting))
        elif len(shapes) < min(most, len(waiting)):
            shortest = min(held.values()) / _LENGTH_SPREAD
            served = list(takewhile(lambda search: len(sources[search.source]) > shortest, waiting))
        if served[-1].source in held and (len(held) == 1 or shape.source_rows <= self._encoder_rows(budget)):
            longest, is_masked = bucket(max(held.values())), hides_any([sources[index] for index in held])
            shape = replace(shape, direct=MemoryShape(shape.source_rows, shape.places, longest, is_masked))
        return shape, len(served)

    def _encoder_rows(self, budget: int) -> int:
        fitting = _ENCODER_SHARE * budget / MemoryShape(1, 1, 1).nbytes(self._network)
        return min(self._network.backend.encoder_rows, int(fitting))

    def _answers(
        self, shape: Shape, sources: Sequence[Ids], searches: dict[int, Search], budget: int
    ) -> Iterator[tuple[int, list[Answer]]]:
        backend, arrivals = self._network.backend, None
        if not shape.direct:
            arrivals = encoded_ahead(_in_order(sources, searches), self._encoder_rows(budget), backend, self._passes)
        with self._batches.borrow(shape) as batch:
            yield from self._schedule(batch, sources, searches, arrivals).answers()
        deque(arrivals or (), maxlen=0)  # which gives back its last pass

    def _schedule(
        self, batch: Batch, sources: Sequence[Ids], searches: dict[int, Search], arrivals: Iterator[Tensor] | None
    ) -> Schedule:
        if batch.memory_pass:
            batch.memory_pass.run(_in_order(sources, searches))
        backend, uses = self._network.backend, [search.source for search in searches.values()]
        return Schedule(backend, batch, Residents(backend, batch, sources, uses, arrivals), searches)


def _in_order(sources: Sequence[Ids], searches: dict[int, Search]) -> list[Ids]:
    return [sources[index] for index in dict.fromkeys(search.source for search in searches.values())]


def _seed(options: Options) -> int:
    if options.seed is not None:
        return int(options.seed)
    # From PyTorch's generator, so that torch.manual_seed repeats a run as it does in transformers.
    return int(torch.randint(2**62, (), device="cpu")) if options.do_sample else 0


def _search(source: int, options: Options, seed: int, index: int, copy: int) -> Search:
    """Its draws depend on the seed and on its input's index, and not on its neighbours."""
    digest = hashlib.shake_128(f"{seed} {index} {copy}".encode()).digest(4 * options.num_beams)
    return Search(source, options.min_new_tokens, options.max_new_tokens, tuple(np.frombuffer(digest, "<i4").tolist()))

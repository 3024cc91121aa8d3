"""Continuous batching: a search that ends gives its place to one that waits, and the last few move to a narrower step.

The host acts on a look only once later steps are queued behind it, so the device does not wait for the host.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pentode.backends.base import Backend
from pentode.ir.slots import Field
from pentode.runtime.engine.batch import Answer, Batch, Search
from pentode.runtime.engine.sources import Residents


class _Look(NamedTuple):
    running: dict[int, int]
    wait: Callable[[], np.ndarray]
    is_last: bool  # every search has had all its steps, so the loop ends whatever the device says


class Schedule:
    def __init__(self, backend: Backend, batch: Batch, residents: Residents, searches: Mapping[int, Search]) -> None:
        """The searches are by number, with the longest sources first."""
        self._backend, self._batch, self._residents, self._searches = backend, batch, residents, searches
        self._waiting, self._running = deque(searches), dict[int, int]()  # the latter by place
        self._width = batch.shape.places
        self._steps_left = 0  # until every running search must have ended
        self._looks: deque[_Look] = deque()
        batch.clear()

    def answers(self) -> Iterator[tuple[int, list[Answer]]]:
        """Each search's number and answers, as it ends."""
        pending: Iterator[tuple[int, list[Answer]]] = iter(())
        for ended in self.rounds():
            yield from pending  # a round late, by when their copy has arrived
            if ended:
                pending = zip(ended.values(), map(self._batch.collect(), ended), strict=True)
        yield from pending

    def rounds(self) -> Iterator[dict[int, int]]:
        """After each look, the searches that it found to have ended, by place. Those places are then given away."""
        while self._running or self._waiting:
            self._admit()
            if not self._waiting:
                self._narrow()
            if burst := min(self._backend.steps_per_copy, self._steps_left):
                self._batch.step(self._width, burst)
                self._steps_left -= burst
            if burst or not self._looks:
                self._looks.append(_Look(dict(self._running), self._batch.look(), is_last=not self._steps_left))
            if len(self._looks) > self._backend.copies_in_flight or not self._steps_left:
                yield self._take_ended()

    def _admit(self) -> None:
        if not self._waiting or len(self._running) == self._width:
            return
        places, spans = [], []
        for place in range(self._width):
            if self._waiting and place not in self._running:
                if (span := self._residents.enter(self._searches[self._waiting[0]].source)) is None:
                    break
                self._running[place] = self._waiting.popleft()
                places.append(place)
                spans.append(span)
        if searches := [self._searches[self._running[place]] for place in places]:
            self._residents.move_in()
            self._batch.admit(places, searches, spans)
            self._steps_left = max(self._steps_left, *(search.max_tokens for search in searches))

    def _narrow(self) -> None:
        """Along a ladder of widths, since each is a program to compile."""
        width, backend = self._width, self._backend
        fewest = max(len(self._running), backend.fewest_slots / self._batch.shape.rules.num_beams)
        while (narrower := math.floor(width * backend.narrowing)) >= fewest:
            width = narrower
        if origins := [place for place in self._running if place >= width]:
            places = [place for place in range(width) if place not in self._running][: len(origins)]
            self._batch.move(origins, places)
            self._running.update({new: self._running.pop(old) for old, new in zip(origins, places, strict=True)})
        self._width = width

    def _take_ended(self) -> dict[int, int]:
        then, wait, is_last = self._looks.popleft()
        # Since that look, a place may have changed hands.
        done = (place for place in np.flatnonzero(wait()[:, Field.DONE] | is_last).tolist() if place in then)
        ended = {place: self._running.pop(place) for place in done if self._running.get(place) == then[place]}
        for number in ended.values():
            self._residents.leave(self._searches[number].source)
        return ended

"""Sources on their way into a batch's memories, which hold each decoder layer's keys and values for them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Backend
from pentode.core.sizes import next_power_of_two
from pentode.runtime.engine.batch import Batch
from pentode.runtime.models.t5.passes import Ids, MemoryPass, MemoryShape, hides_any, visible_length
from pentode.runtime.models.t5.pool import Pool

_FULL_ENOUGH = 0.5


def encoded_ahead(
    sources: Sequence[Ids], most_rows: int, backend: Backend, passes: Pool[MemoryShape, MemoryPass]
) -> Iterator[Tensor]:
    """Many at a time, end to end: [layers, rows, keys and values]. Each is good until the next is taken."""
    room, runs, rows = max(most_rows, len(sources[0])), [list[Ids]()], [0]
    for ids in sources:
        if rows[-1] + len(ids) > room:
            runs.append([])
            rows.append(0)
        runs[-1].append(ids)
        rows[-1] += len(ids)
    # Each shape is a program to compile, so only a last run that would waste much of one has another.
    sequences, longest = next_power_of_two(max(map(len, runs))), next_power_of_two(len(sources[0]))
    is_masked = hides_any(sources)
    shapes = [MemoryShape(backend.bucket(room), sequences, longest, is_masked)] * len(runs)
    if rows[-1] < _FULL_ENOUGH * room:
        shapes[-1] = MemoryShape(backend.bucket(rows[-1]), sequences, longest, is_masked)
    for shape, alike in groupby(zip(shapes, runs, strict=True), key=lambda pair: pair[0]):
        with passes.borrow(shape) as memory_pass:
            for _, run in alike:
                memory_pass.run(run)
                yield memory_pass.memories[:, : sum(map(len, run))]
            memory_pass.wait()  # the next user may be on another stream


class Residents:
    """Which source is where. They come longest first, so each fits the rows that any earlier one has left."""

    def __init__(
        self,
        backend: Backend,
        batch: Batch,
        sources: Sequence[Ids],
        uses: Sequence[int],
        arrivals: Iterator[Tensor] | None,
    ) -> None:
        """`uses` is each search's source. With no arrivals, the sources already lie end to end in the memories."""
        self._backend, self._memories, self._sources, self._arrivals = backend, batch.memories, sources, arrivals
        self._arrived = batch.memories[:, :0]  # encoded, and not yet moved in
        self._promised: list[np.ndarray] = []  # the rows that those will take
        self._starts: dict[int, int] = {}
        self._users = Counter(uses)
        self._vacant: list[int] = []
        self._unused = 0  # the first row that has never held a source

    def enter(self, source: int) -> tuple[int, int] | None:
        """Its span, or None if there is no room yet. The searches of one source come one after another."""
        length = len(self._sources[source])
        if source not in self._starts:
            if self._vacant:
                start = self._vacant.pop()
            elif self._unused + length <= self._memories.shape[1]:
                start, self._unused = self._unused, self._unused + length
            else:
                return None
            self._starts[source] = start
            if self._arrivals is not None:
                self._promised.append(np.arange(start, start + length))
        return self._starts[source], visible_length(self._sources[source])

    def move_in(self) -> None:
        """Those that have entered. One copy serves many, since a copy for each would keep a GPU waiting."""
        if self._arrivals is None or not self._promised:
            return
        rows, self._promised = self._backend.copy_to_device(np.concatenate(self._promised)), []
        while len(rows):
            if not self._arrived.shape[1]:
                self._arrived = next(self._arrivals)
            count = min(len(rows), self._arrived.shape[1])
            _wide(self._memories).index_copy_(1, rows[:count], _wide(self._arrived[:, :count]))
            rows, self._arrived = rows[count:], self._arrived[:, count:]

    def leave(self, source: int) -> None:
        self._users[source] -= 1
        if not self._users[source]:
            self._vacant.append(self._starts.pop(source))


def _wide(rows: Tensor) -> Tensor:
    """In elements of 16 bytes if they fit, since an indexed copy takes its time by the element."""
    return rows if rows.shape[-1] * rows.itemsize % 16 else rows.view(torch.complex128)

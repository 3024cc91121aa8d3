"""One pool of rows for all keys and values: a span for each source, and one for each sequence group's own tokens.

Spans come and go in any order. When no hole fits one, the pool is compacted if an eighth of it would then stay free,
and otherwise it grows. So fragmentation wastes at most an eighth of it, and compaction is rare.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass

from torch import Tensor

from pentode.runtime.network import Network

_SLACK = 8 / 7
_FEWEST_ROWS = 512  # a new pool needs new programs, so small requests should share one
_MOVED_ROWS = 1024  # at a time


@dataclass(eq=False, slots=True)
class Span:
    start: int
    rows: int
    written: int = 0  # the rows, from its first on, that a move must keep


class Allocator:
    """Best fit, with neighbouring holes merged."""

    def __init__(self, capacity: int = 0) -> None:
        self.spans: set[Span] = set()
        self.used = 0
        self.compact(capacity)

    def allocate(self, rows: int) -> Span | None:
        if (place := bisect_left(self._by_size, (rows, 0))) == len(self._by_size):
            return None
        size, start = self._by_size[place]
        self._remove_hole(start)
        self._add_hole(start + rows, size - rows)
        self.spans.add(span := Span(start, rows))
        self.used += rows
        return span

    def free(self, span: Span) -> None:
        self.spans.remove(span)
        self.used -= span.rows
        start, rows = span.start, span.rows
        if start + rows in self._sizes:
            rows += self._remove_hole(start + rows)
        if start in self._starts:
            start = self._starts[start]
            rows += self._remove_hole(start)
        self._add_hole(start, rows)

    def compact(self, capacity: int) -> dict[Span, int]:
        """Lays the spans end to end, and returns where each one was, in order."""
        origins, start = {span: span.start for span in sorted(self.spans, key=lambda span: span.start)}, 0
        for span in origins:
            span.start, start = start, start + span.rows
        self.capacity = capacity
        # The holes: in order of size, their sizes by their starts, and their starts by their ends.
        self._by_size, self._sizes, self._starts = list[tuple[int, int]](), dict[int, int](), dict[int, int]()
        self._add_hole(start, capacity - start)
        return origins

    def _add_hole(self, start: int, rows: int) -> None:
        if rows:
            insort(self._by_size, (rows, start))
            self._sizes[start], self._starts[start + rows] = rows, start

    def _remove_hole(self, start: int) -> int:
        rows = self._sizes.pop(start)
        del self._starts[start + rows], self._by_size[bisect_left(self._by_size, (rows, start))]
        return rows


class KVCache:
    def __init__(self, network: Network) -> None:
        self._network, self.allocator = network, Allocator()
        self.buffer: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self.allocator.capacity * self._network.kv_bytes

    def capacity_for(self, rows: int, expected: int, most: int) -> int:
        """With room for so many more rows. If it must grow, then also for those `expected` after them, up to `most`."""
        capacity, needed = self.allocator.capacity, self.allocator.used + rows
        if needed * _SLACK <= capacity:
            return capacity
        wanted = self._network.backend.bucket(max(needed + expected, 2 * capacity, _FEWEST_ROWS))
        return max(capacity, min(wanted, int(most * _SLACK)), needed)

    def rearrange(self, capacity: int) -> dict[Span, int]:
        """Compact the spans, in a new buffer if the capacity changes. Returns where each one was."""
        old = self.buffer if self.allocator.used else None
        if capacity != self.allocator.capacity:
            self.buffer = None  # first, so that an empty one is not held beside the new
            self.buffer = self._network.kv_cache(capacity)
        origins = self.allocator.compact(capacity)
        for span, origin in origins.items():
            assert old is not None
            assert self.buffer is not None
            if self.buffer is old and span.start == origin:
                continue
            for first in range(0, span.written, _MOVED_ROWS):
                count = min(_MOVED_ROWS, span.written - first)
                rows = old.narrow(1, origin + first, count)
                self.buffer.narrow(1, span.start + first, count).copy_(rows.clone() if self.buffer is old else rows)
        return origins

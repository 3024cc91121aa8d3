"""Sources on their way into a batch's memories, which hold each decoder layer's keys and values for them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import Tensor

from pentode.backends.base import Backend
from pentode.core.sizes import next_power_of_two, round_up
from pentode.generation.batch import Batch
from pentode.t5.passes import Ids, MemoryPass, MemoryShape
from pentode.t5.pool import Pool

_ROWS_UNIT = 128  # so that passes often have the same shape


def encoded_ahead(
    sources: Sequence[Ids], most_rows: int, backend: Backend, passes: Pool[MemoryShape, MemoryPass]
) -> Iterator[Tensor]:
    """Each one's [layers, length, keys and values], good until the next is taken. The encoder takes many at a time."""
    first = 0
    while first < len(sources):
        end, rows = first + 1, len(sources[first])
        while end < len(sources) and rows + len(sources[end]) <= most_rows:
            end, rows = end + 1, rows + len(sources[end])
        lengths = [len(ids) for ids in sources[first:end]]
        sizes = (
            backend.bucket(round_up(rows, _ROWS_UNIT)),
            next_power_of_two(end - first),
            next_power_of_two(max(lengths)),
        )
        with passes.borrow(MemoryShape(*sizes)) as memory_pass:
            memory_pass.run(sources[first:end])
            yield from memory_pass.memories[:, :rows].split(lengths, 1)
            memory_pass.wait()  # the next user may be on another stream
        first = end


class Residents:
    """Which source is where. They come longest first, so each fits the rows that any earlier one has left."""

    def __init__(
        self, batch: Batch, sources: Sequence[Ids], uses: Sequence[int], arrivals: Iterator[Tensor] | None
    ) -> None:
        """`uses` is each search's source. With no arrivals, the sources already lie end to end in the memories."""
        self._memories, self._sources, self._arrivals = batch.memories, sources, arrivals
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
                self._memories[:, start : start + length] = next(self._arrivals)
        return self._starts[source], length

    def leave(self, source: int) -> None:
        self._users[source] -= 1
        if not self._users[source]:
            self._vacant.append(self._starts.pop(source))

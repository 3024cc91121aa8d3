"""The one place that reads a job's rows and writes its answers. Workers take windows from it, and give them back."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple, Protocol

from pentode.core.errors import PentodeError
from pentode.jobs.columns import Template
from pentode.jobs.journal import Journal
from pentode.jobs.readers.table import Row
from pentode.jobs.tasks.task import Failure, Outcome, Request, Values
from pentode.jobs.writers.writer import Answered, Writer

log = logging.getLogger("pentode")

_MOST_CHARACTERS = 2**23  # in a window, whose tokens take some ten times as many bytes
_LEAST_SHARE = 8  # rows


class Window(NamedTuple):
    first: int
    requests: list[Request]
    """Of its rows that have a text."""


class Windows(Protocol):
    """A coordinator as its workers see it, from this process or another."""

    def take(self, most: int) -> Window | None: ...

    def give(self, first: int, outcomes: list[Outcome]) -> None: ...

    def abandon(self, error: BaseException) -> None: ...


class Coordinator:
    """Threads share it. A window waits with its worker until all before it are written, so nothing piles up here."""

    def __init__(
        self,
        templates: Sequence[Template],
        writer: Writer,
        journal: Journal,
        workers: int,
        wrote: Callable[[int], None],
    ) -> None:
        self._templates, self._writer, self._journal = templates, writer, journal
        self._table, self._workers, self._wrote = writer.layout.table, workers, wrote
        self._dealt = journal.record.rows
        self._rows = islice(self._table.rows(), self._dealt, None)
        self._out: dict[int, list[Row]] = {}
        self._turn = threading.Condition()
        self._error: BaseException | None = None

    def take(self, most: int) -> Window | None:
        with self._guarded():
            left = self._table.count - self._dealt
            if self._workers > 1:  # smaller towards the end, so that all finish together
                most = min(most, max(_LEAST_SHARE, left // (2 * self._workers)))
            window, rows, characters = Window(self._dealt, []), [], 0
            for number, row in enumerate(islice(self._rows, min(most, left)), self._dealt):
                if not (row.problem or row.is_blank):
                    cells = self._table.prompt_cells(row)
                    try:
                        texts = tuple([template.fill(cells) for template in self._templates])
                    except PentodeError as error:
                        row = row._replace(problem=str(error), text="")  # its cells hold all of it
                    else:
                        window.requests.append(Request(number, texts))
                        characters += sum(len(text.whole) for text in texts)
                rows.append(row)
                if characters > _MOST_CHARACTERS:
                    break
            self._table.require_unchanged()
            if left and not rows:
                raise self._table.changed()
            if not rows:
                return None
            self._out[window.first], self._dealt = rows, self._dealt + len(rows)
            return window

    def give(self, first: int, outcomes: list[Outcome]) -> None:
        with self._guarded(lambda: self._journal.record.rows == first):
            rows, remaining = self._out.pop(first), iter(outcomes)
            absent, answered = [None] * len(self._writer.layout.answers), []
            for row in rows:
                outcome = Failure(row.problem) if row.problem else Values(absent) if row.is_blank else next(remaining)
                if isinstance(outcome, Failure):
                    log.warning("%s %d of %s: %s", self._table.unit, row.place, self._table.name, outcome.reason)
                    text = f". The row was: {row.text}" if row.problem and row.text else ""
                    error = f"{self._table.unit} {row.place}: {outcome.reason}{text}"
                    answered.append(Answered(row.cells, absent, error))
                else:
                    answered.append(Answered(row.cells, outcome.cells, None))
            data, escaped = self._writer.encode(answered)
            values = [outcome for outcome in outcomes if isinstance(outcome, Values)]
            self._journal.append(
                data,
                rows=len(rows),
                bad_rows=sum(x.error is not None for x in answered),
                cut_rows=sum(x.is_cut for x in values),
                truncated_rows=sum(x.is_truncated for x in values),
                escaped_rows=escaped,
            )
            self._wrote(len(rows))
            self._turn.notify_all()

    def abandon(self, error: BaseException) -> None:
        """Every worker then meets the first such error."""
        with self._turn:
            self._error = self._error or error
            self._turn.notify_all()

    @contextmanager
    def _guarded(self, is_ready: Callable[[], bool] = lambda: True) -> Iterator[None]:
        with self._turn:
            self._turn.wait_for(lambda: self._error or is_ready())
            if self._error:
                raise self._error
            try:
                yield
            except BaseException as error:
                self.abandon(error)
                raise

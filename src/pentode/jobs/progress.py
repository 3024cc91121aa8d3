"""A job's progress, on standard error: a bar on a terminal, and now and then a line in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

log = logging.getLogger("pentode")

_SECONDS_BETWEEN_LINES = 60


@contextmanager
def showing_progress(done: int, total: int, prints_rows: bool) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with each number of rows written."""
    start = logged = time.monotonic()
    before = done
    has_bar = sys.stderr.isatty() and not (prints_rows and sys.stdout.isatty())  # or it would draw over the rows
    columns = BarColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(f"{done:,} of {total:,} rows", total=total, completed=done)

    def wrote(rows: int) -> None:
        nonlocal done, logged
        done, now = done + rows, time.monotonic()
        rate = (done - before) / max(now - start, 1e-6)
        left = timedelta(seconds=round((total - done) / rate))
        words = f"{done:,} of {total:,} rows, {rate:,.1f} rows/s, {left} left"
        bar.update(task, completed=done, description=words)
        if not has_bar and now - logged >= _SECONDS_BETWEEN_LINES:
            logged = now
            log.warning("%s", words)

    if not has_bar:
        yield wrote
        return
    handlers = [x for x in log.handlers if isinstance(x, logging.StreamHandler) and x.stream is sys.stderr]
    try:
        with bar:
            for handler in handlers:
                handler.setStream(sys.stderr)  # now Rich's, which prints above the bar
            yield wrote
    finally:
        for handler in handlers:
            handler.setStream(sys.stderr)

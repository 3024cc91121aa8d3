"""One process's loop. The model has the main thread, which sees Ctrl-C, and all else runs beside it."""

import gc
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from pentode.jobs.coordinator import Windows
from pentode.jobs.tasks.task import Task
from pentode.runtime.frontend import Frontend

# A longer window batches better, but shows no progress, and an interruption loses it.
_SECONDS = 20
_CPU_ROWS, _GPU_ROWS = (32, 2048), (256, 8192)  # the first window's, and the most
_GROWTH = 8
_SWITCH_SECONDS = 1e-4


def work(model: Frontend, task: Task, windows: Windows) -> None:
    rows, most = _CPU_ROWS if model.device.type == "cpu" else _GPU_ROWS

    def fetch(rows: int) -> tuple[int, list[Any]] | None:
        window = windows.take(rows)
        return window and (window.first, task.prepare(model, window.requests))

    def deliver(first: int, outcomes: list[Any]) -> None:
        windows.give(first, task.finish(model, outcomes))

    with _without_pauses(), ThreadPoolExecutor(1, "pentode-rows") as beside:
        try:
            coming = beside.submit(fetch, rows)
            leaving: Future[None] | None = None
            while window := coming.result():
                coming, (first, prepared) = beside.submit(fetch, rows), window
                start = time.perf_counter()
                outcomes = task.run(model, prepared)
                if prepared:
                    fitting = int(len(prepared) * _SECONDS / max(time.perf_counter() - start, 1e-6))
                    rows = max(1, min(fitting, _GROWTH * rows, most))
                if leaving:
                    leaving.result()
                leaving = beside.submit(deliver, first, outcomes)
            if leaving:
                leaving.result()
        except BaseException as error:
            windows.abandon(error)  # or the thread might wait for its turn for ever
            raise


@contextmanager
def _without_pauses() -> Iterator[None]:
    """Two of Python's would leave a GPU idle.

    A full collection walks all of PyTorch's objects. And after each call into PyTorch, the model's thread waits a whole
    switch interval for the other.
    """
    usual = sys.getswitchinterval()
    gc.freeze()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
        gc.unfreeze()

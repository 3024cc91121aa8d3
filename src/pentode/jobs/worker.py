"""One process's loop. The model has the main thread, which sees Ctrl-C, and all else runs beside it."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from pentode.jobs.desk import Counter
from pentode.jobs.tasks import Failure, Outcome, Task, Tokenized
from pentode.model.model import Model

# A longer window batches better, but shows no progress, and an interruption loses it.
_SECONDS = 20
_CPU_ROWS, _GPU_ROWS = (32, 2048), (256, 8192)  # the first window's, and the most
_GROWTH = 8


def work(model: Model, task: Task, counter: Counter) -> None:
    rows, most = _CPU_ROWS if model.device.type == "cpu" else _GPU_ROWS

    def fetch(rows: int) -> tuple[int, list[Tokenized | Failure]] | None:
        window = counter.take(rows)
        return window and (window.first, task.prepare(model, window.requests))

    def deliver(first: int, outcomes: list[Outcome]) -> None:
        counter.give(first, task.finish(model, outcomes))

    with ThreadPoolExecutor(1, "pentode-rows") as beside:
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
            counter.abandon(error)  # or the thread might wait for its turn for ever
            raise

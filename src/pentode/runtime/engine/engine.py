"""The engine: add a request, abort one, take a step. One thread at a time may call it.

Its list of requests is all that it must keep. After an interruption or an error it drops the rest, and starts each
unfinished item again.
"""

import errno
import logging
import time
import traceback
from contextlib import ExitStack

import torch

from pentode.runtime.engine.request import Request
from pentode.runtime.engine.scheduler import Limits, Scheduler
from pentode.runtime.network import Network

log = logging.getLogger("pentode")

_SHORTAGE_SECONDS = 60  # for which a budget stays lowered at first, if the engine is never idle


class Engine:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.requests: dict[Request, None] = {}  # unfinished, in order of arrival
        self._budget: int | None = None  # while memory is short
        self._shortage_ends, self._shortage_seconds = 0.0, _SHORTAGE_SECONDS
        self._scheduler: Scheduler | None = None  # None while it is being changed, so an interruption leaves none
        self._stepping: ExitStack | None = None

    def add(self, request: Request) -> None:
        scheduler = self._borrow()
        self.requests[request] = None
        scheduler.add(request)
        self._scheduler = scheduler

    def abort(self, request: Request) -> None:
        """Also for one that has finished or failed: until then it stays on the list."""
        scheduler = self._borrow()
        self.requests.pop(request, None)
        scheduler.remove(request)
        self._scheduler = scheduler

    def step(self) -> None:
        """At most one encoder pass, and a few positions of every running sequence."""
        scheduler = self._borrow()
        if self._budget is not None and time.monotonic() > self._shortage_ends:
            self._end_shortage(scheduler)
            self._shortage_seconds *= 2  # or a sequence that takes longer could be restarted for ever
        try:
            has_worked = self._work(scheduler)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            self._recover(scheduler, error)
            del scheduler  # the error keeps this frame, and must not keep the buffers
            return
        self._scheduler = scheduler
        if not has_worked:  # Ctrl-C may have come between a request's end and its abort
            for request in [request for request in self.requests if request.future.done()]:
                self.abort(request)

    def pause(self) -> None:
        """The thread that has taken steps calls this before it does anything else."""
        self._keep_threads(False)

    def trim(self) -> None:
        if self._scheduler and not self.requests:
            scheduler = self._borrow()
            self._end_shortage(scheduler)
            self._shortage_seconds = _SHORTAGE_SECONDS
            scheduler.trim()
            self._scheduler = scheduler

    def _work(self, scheduler: Scheduler) -> bool:
        """Whether there was any."""
        scheduler.admit()
        if lane := scheduler.next_lane():
            self._keep_threads(lane.batch is not None)
            scheduler.run_pass(lane)
            scheduler.admit()
        if (batches := scheduler.running_batches()) and not (lane and scheduler.is_filling()):
            if not lane and all(batch.is_paused for batch in batches):
                self._keep_threads(False)
                scheduler.await_callbacks()
            self._keep_threads(True)
            scheduler.decode()
        return bool(lane or batches)

    def _borrow(self) -> Scheduler:
        scheduler, self._scheduler = self._scheduler, None
        if scheduler is None:
            scheduler = Scheduler(self._network, self._limits())
            for request in self.requests:
                if not request.future.done():
                    scheduler.add(request)
        return scheduler

    def _limits(self) -> Limits:
        return Limits.within(self._allowed_bytes(), self._network)

    def _allowed_bytes(self) -> int:
        return self._network.backend.memory_budget() if self._budget is None else self._budget

    def _end_shortage(self, scheduler: Scheduler) -> None:
        if self._budget is not None:
            self._budget = None
            scheduler.limits = self._limits()

    def _keep_threads(self, is_wanted: bool) -> None:
        """Decoding is many short programs. Other passes want PyTorch's own operators to have the threads."""
        if is_wanted and self._stepping is None:
            self._stepping = ExitStack()
            self._stepping.enter_context(self._network.backend.stepping())
        elif not is_wanted and self._stepping is not None:
            stepping, self._stepping = self._stepping, None
            stepping.close()

    def _recover(self, scheduler: Scheduler, error: Exception) -> None:
        active = scheduler.active()
        suspects = dict.fromkeys(scheduler.in_pass or [(request, index) for request, index, _ in active])
        if not _is_out_of_memory(error):
            for request in [request for request, _ in suspects] or self.requests:
                request.fail(error)
            return
        error.__traceback__ = error.__context__ = None  # a job keeps it as a result, and needs no frames
        others = [x for x in active if x[:2] not in suspects or x[2] > 1]
        if len(suspects) == 1 and not others and self._budget is not None:  # so no old buffer was in its way
            self._budget, ((request, index),) = None, suspects
            request.finish(index, error)
            return
        if len(suspects) > 1 or others:
            count = max(len(suspects), sum(width for *_, width in active))
            log.warning("Memory ran out with %d sequences at a time, so going on with fewer", count)
        self._budget = min(self._allowed_bytes(), scheduler.bytes_wanted()) // 2
        self._shortage_ends = time.monotonic() + self._shortage_seconds
        # They go first, so that one which cannot fit even alone is soon found out.
        self.requests = dict.fromkeys(request for request, _ in suspects) | self.requests


def _is_out_of_memory(error: Exception) -> bool:
    is_of_host = getattr(error, "errno", None) == errno.ENOMEM or "can't allocate memory" in str(error)
    return is_of_host or isinstance(error, torch.OutOfMemoryError | MemoryError)

"""Runs an engine for callers on any threads.

The main thread takes the steps itself while its request is the only one, so a plain script has no other thread, no
second team of OpenMP's, and a prompt Ctrl-C. All other work is for a background thread, where Ctrl-C cannot reach it.
That thread ends soon after the last request does.
"""

import atexit
import ctypes
import os
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

import torch

from pentode.core.errors import ArgumentError
from pentode.runtime.engine.engine import Engine
from pentode.runtime.engine.request import Request
from pentode.runtime.network import Network

_LINGER_SECONDS = 1.0  # for which the thread, and the buffers of a large batch, wait for more requests
_RECOUNT_SECONDS = 0.25  # within which `torch.set_num_threads` reaches a busy engine
_BURST_GAP_SECONDS, _BURST_SECONDS = 1e-4, 0.02  # the longest gap within a burst, and the longest wait for its end


class EngineLoop:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._start_afresh()
        _loops.add(self)

    @property
    def is_alive(self) -> bool:
        """Whether a request would be served."""
        with self._starting:
            return not self._is_stopping and (self._thread is None or self._thread.is_alive())

    def submit(self, request: Request) -> None:
        """Returns at once."""
        if not request.items:  # such as a blank text that was split
            request.future.set_result([])
            return
        try:
            self._post(request)
            self._wake()
        except BaseException:
            self._withdraw(request)
            raise

    def run(self, request: Request) -> list[Any]:
        """Waits for its results."""
        self.require_free_to_wait()
        try:
            self._post(request)
            if threading.current_thread() is threading.main_thread():
                self._run_here(request)
            if self._inbox or not request.future.done():
                self._wake()
            return request.future.result()
        except BaseException:
            self._withdraw(request)
            raise

    def require_free_to_wait(self) -> None:
        if self._stepping._is_owned():  # type: ignore[attr-defined]
            raise ArgumentError(
                "this call has interrupted another to the same model, as a signal handler does, so it would wait for"
                " ever: use submit, and take the result afterwards"
            )

    def stop(self) -> None:
        """Cancel every request, and end the thread. It takes no lock, so a finalizer may call it."""
        self._is_stopping = True
        self._wakeups.put(None)

    def _start_afresh(self) -> None:
        self._engine = Engine(self._network)
        self._inbox: deque[Request] = deque()  # each comes twice: when it is new, and when it is done
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._stepping, self._starting = threading.RLock(), threading.Lock()  # the first, so that it knows its owner
        self._thread: threading.Thread | None = None
        self._is_stopping = False

    def _post(self, request: Request) -> None:
        inbox, held = self._inbox, weakref.ref(request)  # or its future would keep it, and its inputs, in a cycle

        def post_again(_: object) -> None:
            if own := held():
                inbox.append(own)

        request.future.add_done_callback(post_again)
        inbox.append(request)

    def _withdraw(self, request: Request) -> None:
        request.future.cancel()
        if self._engine.requests or self._inbox:
            self._wake()  # to free what it holds

    def _wake(self) -> None:
        with self._starting:
            if self._thread is None:
                thread = threading.Thread(target=self._run_in_background, name="pentode-engine", daemon=True)
                _threads.add(thread)
                thread.start()
                self._thread = thread
            if self._wakeups.empty():
                self._wakeups.put(None)

    def _run_here(self, request: Request) -> None:
        """Until it ends or another arrives. Ctrl-C may come just before or after any call."""
        is_ours: list[bool] = []
        try:
            is_ours.extend(map(self._stepping.acquire, [False]))  # one call both takes the lock and records that
            if is_ours == [True] and not self._engine.requests:
                self._take_steps(until=lambda: bool(self._inbox), only=request)
                self._engine.trim()
        except BaseException as error:
            if is_ours == [True]:
                self._engine.pause()  # again, since only this thread can leave its parallel region
            traceback.clear_frames(error.__traceback__)  # they hold the KV cache, and any context that was not left
            raise
        finally:
            if is_ours == [True]:
                self._stepping.release()

    def _run_in_background(self) -> None:
        while True:
            try:
                self._wakeups.get(timeout=_LINGER_SECONDS)
                is_idle = False
            except Empty:
                is_idle = True
            with self._stepping:
                try:
                    if not self._engine.requests:
                        self._await_burst()
                    self._take_steps(until=lambda: self._is_stopping)
                    if self._is_stopping:
                        for request in [*self._engine.requests, *self._inbox.copy()]:
                            request.future.cancel()
                        self._read_inbox()
                    if is_idle or self._is_stopping:
                        self._engine.trim()
                except Exception as error:  # that the engine could not recover from. Its callers would wait for ever.
                    requests, self._engine = self._engine.requests, Engine(self._network)
                    for request in [*requests, *self._inbox.copy()]:
                        request.fail(error)
            with self._starting:
                if self._is_stopping or (is_idle and self._wakeups.empty()):
                    self._thread = None
                    return

    def _await_burst(self) -> None:
        """Requests that start together share their encoder passes and all their steps. A lone one does not wait."""
        deadline, seen = time.monotonic() + _BURST_SECONDS, 1
        while seen < (seen := len(self._inbox)) and time.monotonic() < deadline:
            time.sleep(_BURST_GAP_SECONDS)

    def _take_steps(self, until: Callable[[], bool], only: Request | None = None) -> None:
        engine, recount = self._engine, 0.0
        # Buffers made in inference mode could not be refilled outside it.
        with self._network.backend.on_engine_stream(), torch.inference_mode(False), torch.no_grad():
            try:
                while self._read_inbox(only) and not until():
                    if only is None and time.monotonic() > recount:
                        # OpenMP keeps a count for each thread, so this one must fetch the one that the user last set.
                        engine.pause()  # inside a parallel region, PyTorch's default count would be 1
                        torch.init_num_threads()
                        recount = time.monotonic() + _RECOUNT_SECONDS
                    engine.step()
            finally:
                engine.pause()

    def _read_inbox(self, only: Request | None = None) -> bool:
        """Whether there is any work."""
        while self._inbox and only in (None, self._inbox[0]):
            request = self._inbox[0]  # it stays there if Ctrl-C comes now
            try:
                if request.future.done():
                    self._engine.abort(request)
                elif request not in self._engine.requests:
                    self._engine.add(request)
            except Exception as error:  # its caller would wait for ever
                request.fail(error)
            self._inbox.popleft()
        return bool(self._engine.requests)


_loops: weakref.WeakSet[EngineLoop] = weakref.WeakSet()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # one may outlive its loop, as it frees it


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is still in PyTorch's or a kernel's code when Python exits would crash it."""
    for loop in list(_loops):
        loop.stop()
    for thread in filter(threading.Thread.is_alive, list(_threads)):
        thread.join()


def _forget_parents_work() -> None:
    for loop in _loops:
        # It is never freed: that would leave a parallel region, or call into a CUDA context, of the parent's.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(loop._engine))
        loop._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_work)

"""Runs an engine for callers on any threads.

The main thread takes the steps itself if the engine is free, so a plain script has no other thread, no second team of
OpenMP's, and a prompt Ctrl-C. All other work is for a background thread, which ends soon after the last request does.
"""

import atexit
import ctypes
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

import torch

from pentode.runtime.engine.engine import Engine
from pentode.runtime.engine.request import Request
from pentode.runtime.network import Network

_LINGER_SECONDS = 1.0  # for which the thread, and the buffers of a large batch, wait for more requests


class EngineLoop:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._start_afresh()
        _loops.add(self)

    def submit(self, request: Request) -> None:
        """Returns at once."""
        self._post(request)
        self._wake()

    def run(self, request: Request) -> list[Any]:
        """Waits for its results."""
        try:
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and not self._stepping.locked():
                self._post(request)
                self._run_here(request)
            else:
                self.submit(request)
            return request.future.result()
        except BaseException:
            request.future.cancel()
            if self._engine.requests or self._inbox:
                self._wake()  # to free what it holds
            raise

    def stop(self) -> None:
        """Cancel every request, and end the thread. It takes no lock, so a finalizer may call it."""
        self._is_stopping = True
        self._wakeups.put(None)

    def _start_afresh(self) -> None:
        self._engine = Engine(self._network)
        self._inbox: deque[Request] = deque()  # each comes twice: when it is new, and when it is done
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._stepping, self._starting = threading.Lock(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_stopping = False

    def _post(self, request: Request) -> None:
        inbox, held = self._inbox, weakref.ref(request)  # or its future would keep it, and its inputs, in a cycle

        def post_again(_: object) -> None:
            if own := held():
                inbox.append(own)

        inbox.append(request)
        request.future.add_done_callback(post_again)

    def _wake(self) -> None:
        with self._starting:
            if self._thread is None:
                thread = threading.Thread(target=self._run_in_background, name="pentode-engine", daemon=True)
                thread.start()
                self._thread = thread
                _threads.add(thread)
            if self._wakeups.empty():
                self._wakeups.put(None)

    def _run_here(self, request: Request) -> None:
        is_ours = False
        try:
            if is_ours := self._stepping.acquire(blocking=False):
                self._take_steps(until=request.future.done)
                self._engine.trim()
        finally:
            if is_ours:
                self._stepping.release()
        if self._engine.requests or self._inbox:
            self._wake()

    def _run_in_background(self) -> None:
        while True:
            try:
                self._wakeups.get(timeout=_LINGER_SECONDS)
                is_idle = False
            except Empty:
                is_idle = True
            with self._stepping:
                self._take_steps(until=lambda: self._is_stopping, follows_threads=True)
                if self._is_stopping:
                    for request in [*self._engine.requests, *self._inbox.copy()]:
                        request.future.cancel()
                    self._read_inbox()
                if is_idle or self._is_stopping:
                    self._engine.trim()
            with self._starting:
                if self._is_stopping or (is_idle and self._wakeups.empty()):
                    self._thread = None
                    return

    def _take_steps(self, until: Callable[[], bool], follows_threads: bool = False) -> None:
        engine, threads = self._engine, 0
        # Buffers made in inference mode could not be refilled outside it.
        with self._network.backend.on_engine_stream(), torch.inference_mode(False), torch.no_grad():
            try:
                while self._read_inbox() and not until():
                    if follows_threads and threads != (threads := _chosen_threads()):
                        engine.pause()
                        _chosen_threads()  # again, since a count that is set inside a parallel region ends with it
                    engine.step()
            finally:
                engine.pause()

    def _read_inbox(self) -> bool:
        """Whether there is any work."""
        while self._inbox:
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


def _chosen_threads() -> int:
    """OpenMP keeps a count for each thread. This one's becomes the last that any gave to `torch.set_num_threads`."""
    torch.init_num_threads()
    return torch.get_num_threads()


_loops: weakref.WeakSet[EngineLoop] = weakref.WeakSet()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # one may outlive its loop, as it frees it


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is still in PyTorch's or a kernel's code when Python exits would crash it."""
    for loop in list(_loops):
        loop.stop()
    for thread in list(_threads):
        thread.join()


def _forget_parents_work() -> None:
    for loop in _loops:
        # It is never freed: that would leave a parallel region, or call into a CUDA context, of the parent's.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(loop._engine))
        loop._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_work)

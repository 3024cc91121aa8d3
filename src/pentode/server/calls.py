"""An HTTP request that has been accepted, and its work in the engine."""

import time
from contextvars import ContextVar

from pentode.runtime.engine.request import Request


class Call:
    def __init__(self) -> None:
        self.start, self.requests = time.monotonic(), list[Request]()
        self.body_bytes, self._is_closed = 0, False

    @property
    def is_running(self) -> bool:
        return any(request.has_started for request in self.requests)

    def watch(self, request: Request) -> None:
        """On any thread."""
        self.requests.append(request)
        if self._is_closed:
            request.future.cancel()

    def close(self) -> None:
        """Cancels whatever has not ended."""
        self._is_closed = True
        for request in self.requests:
            request.future.cancel()


current_call: ContextVar[Call] = ContextVar("call")

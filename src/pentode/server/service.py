"""What a server's requests share: the engine, the count of those that are open, and threads for slow work."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

from pentode.runtime.frontend import Frontend
from pentode.server.calls import Call, current_call
from pentode.server.errors import HttpError, engine_stopped
from pentode.server.health import Health
from pentode.server.metrics import Metrics
from pentode.server.settings import Settings
from pentode.server.tokens import Spellings

_THREADS = 64  # and so the requests for vectors or rankings that share the encoder's passes

Result = TypeVar("Result")


class Service:
    def __init__(self, frontend: Frontend, settings: Settings) -> None:
        self.frontend, self.settings, self.limits = frontend, settings, settings.limits
        self.max_input_tokens = min(self.limits.max_prompt_tokens, frontend.network.config.max_tokens)
        self._calls: set[Call] = set()
        self.metrics, self.health = Metrics(self._calls), Health(frontend)
        self.spellings, self.streamed_sequences = Spellings.of(frontend), 0
        self.logits_lock = threading.Lock()  # an answer's logits may take a gigabyte
        self._threads = ThreadPoolExecutor(_THREADS, "pentode-server")

    def open(self, call: Call) -> None:
        if len(self._calls) >= (most := self.limits.max_requests):
            raise HttpError(429, f"the server has {most:,} requests already (--max-requests): try again shortly")
        self._calls.add(call)

    def close(self, call: Call, route: str, status: int) -> None:
        """Also for one that was never opened."""
        self._calls.discard(call)
        call.close()
        self.metrics.record(call, route, status)
        if status >= 500 or (status == 200 and call.requests):
            self.health.note(has_worked=status == 200)

    def require_model(self, name: str | None) -> None:
        if name and name not in (self.settings.name, "dummy"):  # which InferenceClient sends when it is given none
            raise HttpError(404, f"the only model here is {self.settings.name!r}", "model", "model_not_found")

    def frontend_of_call(self) -> Frontend:
        """Whatever is asked of it is cancelled when the call ends."""
        return self.frontend.watched_by(current_call.get().watch)

    async def compute(self, is_light: bool, function: Callable[..., Result], *arguments: Any) -> Result:
        """Light work takes less time than handing it to a thread. Any other would hold up every request."""
        if is_light:
            return function(*arguments)

        def run() -> Result:
            try:
                return function(*arguments)
            except CancelledError:  # which asyncio would take for the cancelling of the caller
                raise engine_stopped() from None

        return await asyncio.get_running_loop().run_in_executor(self._threads, copy_context().run, run)

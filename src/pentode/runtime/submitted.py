"""A handle on an answer that is being written."""

import asyncio
import os
import typing
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from pentode.core.errors import ArgumentError
from pentode.runtime.engine.request import NOTHING
from pentode.runtime.engine.request import Request as EngineRequest
from pentode.runtime.generation import Generation, Generator, Prompt


class Request:
    """One input that `Model.submit` has queued. Wait for it with `result` or `await`, or iterate over its text."""

    def __init__(self, generator: Generator, prompt: Prompt) -> None:
        self._generator, self._prompt = generator, prompt
        self._queued, self._process = EngineRequest(prompt.items), os.getpid()
        generator.frontend.loop.submit(self._queued)

    def result(self, timeout: float | None = None) -> list[Generation]:
        """What `generate` gives for this input. After a TimeoutError, the request goes on."""
        self._require_it_can_end()
        with self._cancelled_by(KeyboardInterrupt):
            parts = self._queued.future.result(timeout)
        return self._generator.generations([self._prompt], [parts])[0]

    def done(self) -> bool:
        """Whether it has ended, failed or been cancelled."""
        return self._queued.future.done()

    def cancel(self) -> bool:
        """Stop it and free its slots; `result` then raises CancelledError. False if it has already ended."""
        return self._queued.future.cancel()

    def __await__(self) -> typing.Generator[Any, None, list[Generation]]:
        """Cancelling the task that waits cancels the request."""
        self._require_it_can_end()
        yield from asyncio.wrap_future(self._queued.future).__await__()
        return self.result()

    def __iter__(self) -> Iterator[str]:
        """Pieces of its text as they are written. With beams, choices or split, it comes only at the end."""
        news: SimpleQueue[None] = SimpleQueue()
        with self._cancelled_by(KeyboardInterrupt):
            for piece in self._pieces(lambda: news.put(None)):
                if piece:
                    yield piece
                else:
                    news.get()

    async def __aiter__(self) -> AsyncIterator[str]:
        loop, news = asyncio.get_running_loop(), asyncio.Event()

        def notify() -> None:
            with suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(news.set)

        with self._cancelled_by(asyncio.CancelledError):
            for piece in self._pieces(notify):
                if piece:
                    yield piece
                else:
                    await news.wait()
                    news.clear()

    @contextmanager
    def _cancelled_by(self, interruption: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except interruption:
            self.cancel()
            raise

    def _pieces(self, notify: Callable[[], None]) -> Iterator[str | None]:
        """None means that there is no more text until `notify` is called."""
        self._require_it_can_end()
        if self._generator.options.num_return_sequences > 1:
            raise ArgumentError("a request for several sequences has no one text to iterate over: use result()")
        self._generator.frontend.reader.require_tokenizer()
        queued, is_whole = self._queued, not self._prompt.split
        queued.listeners += [notify] * is_whole
        queued.future.add_done_callback(lambda _: notify())
        read = shown = 0
        final: Generation | None = None
        while final is None:
            final = self.result()[0] if self.done() else None
            ids = final.ids if final else queued.streamed.get((0, 0), NOTHING).ids
            # The same pieces however far ahead the engine is. Each decodes all before it, so late ones are longer.
            while (end := read + 1 + read // 256) <= len(ids) * is_whole and not queued.future.cancelled():
                if piece := self._generator.settled_text(self._prompt, ids[: (read := end)])[shown:]:
                    shown += len(piece)
                    yield piece
            if final is None:
                yield None
        if piece := (final.text or "")[shown:]:
            yield piece

    def _require_it_can_end(self) -> None:
        if self.done():
            return
        self._generator.frontend.loop.require_free_to_wait()
        if os.getpid() != self._process:
            raise ArgumentError(
                "this request belongs to the process that submitted it, before the fork: submit it again"
            )

"""What generation gives a user: finished answers, and a handle on one that is being written."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Literal

from pentode.core.errors import ArgumentError
from pentode.runtime.engine.request import Answer, Generate
from pentode.runtime.engine.request import Request as EngineRequest
from pentode.runtime.frontend import Frontend


@dataclass(frozen=True)
class Generation:
    """One generated sequence."""

    text: str | None
    """Without special tokens, unless they were asked for. None if the model has no tokenizer."""
    ids: list[int]
    """Without the start token, and with the end token if one was reached."""
    score: float
    """The sum of the tokens' log-probabilities; for beams, over `len(ids) ** length_penalty`."""
    finish_reason: Literal["stop", "length"]


def generations(frontend: Frontend, answers: Sequence[Answer], skip_special_tokens: bool) -> list[Generation]:
    tokenizer, ids = frontend.reader.tokenizer, [answer.ids for answer in answers]
    texts = tokenizer.decode_many(ids, skip_special_tokens) if tokenizer else [None] * len(answers)
    return [
        Generation(text, answer.ids, answer.score, frontend.finish_reason(answer))
        for text, answer in zip(texts, answers, strict=True)
    ]


class Request:
    """One input that `Model.submit` has queued. Wait for it with `result` or `await`, or iterate over its text."""

    def __init__(self, frontend: Frontend, item: Generate, skip_special_tokens: bool) -> None:
        self._frontend, self._item, self._skips = frontend, item, skip_special_tokens
        self._queued, self._process = EngineRequest([item]), os.getpid()
        frontend.loop.submit(self._queued)

    def result(self, timeout: float | None = None) -> list[Generation]:
        """What `generate` gives for this input. After a TimeoutError, the request goes on."""
        self._require_own_process()
        with self._cancelled_by(KeyboardInterrupt):
            (answers,) = self._queued.future.result(timeout)
        return generations(self._frontend, answers, self._skips)

    def done(self) -> bool:
        """Whether it has ended, failed or been cancelled."""
        return self._queued.future.done()

    def cancel(self) -> bool:
        """Stop it and free its slots; `result` then raises CancelledError. False if it has already ended."""
        return self._queued.future.cancel()

    def __await__(self) -> Generator[Any, None, list[Generation]]:
        """Cancelling the task that waits cancels the request."""
        self._require_own_process()
        yield from asyncio.wrap_future(self._queued.future).__await__()
        return self.result()

    def __iter__(self) -> Iterator[str]:
        """Pieces of its text as they are written. With beams, the text comes only at the end."""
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
        self._require_own_process()
        if self._item.groups * self._item.answers > 1:
            raise ArgumentError("a request for several sequences has no one text to iterate over: use result()")
        tokenizer, queued = self._frontend.reader.require_tokenizer(), self._queued
        queued.listeners.append(notify)
        queued.future.add_done_callback(lambda _: notify())
        read = shown = 0
        final: Generation | None = None
        while final is None:
            final = self.result()[0] if self.done() else None
            ids = final.ids if final else queued.streamed
            # The same pieces however far ahead the engine is. Each decodes all before it, so late ones are longer.
            while (end := read + 1 + read // 256) <= len(ids) and not queued.future.cancelled():
                if piece := tokenizer.decode_partial(ids[: (read := end)], self._skips)[shown:]:
                    shown += len(piece)
                    yield piece
            if final is None:
                yield None
        if piece := (final.text or "")[shown:]:
            yield piece

    def _require_own_process(self) -> None:
        if os.getpid() != self._process and not self.done():
            raise ArgumentError(
                "this request belongs to the process that submitted it, before the fork: submit it again"
            )

"""One request's generation in the engine, read at its end or as it goes."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from pentode.runtime.engine.request import Answer, Request
from pentode.runtime.generation import Generation, Generator, Prompt
from pentode.server.errors import engine_stopped
from pentode.server.service import Service
from pentode.server.tokens import Aligner, Rivals, Token, rivals_of

# A stream rests this long between events for each sequence that is being streamed. So a lone one gets every token as
# it comes, and hundreds leave the interpreter to the engine.
_REST_SECONDS = 3e-4
_LIGHT_TOKENS = 1024  # that the event loop may format by itself


class Piece(NamedTuple):
    """What one answer has gained."""

    number: int  # of the answer, counting those of each input in turn
    text: str
    tokens: list[Token]
    ended: Generation | None

    @property
    def finish_reason(self) -> str | None:
        return self.ended.finish_reason if self.ended else None


class _Reader:
    """Of one answer."""

    def __init__(self, number: int, aligner: Aligner | None) -> None:
        self._number, self._aligner, self._shown, self.count = number, aligner, 0, 0

    def piece(
        self, text: str, ids: list[int], logprobs: list[float], ended: Generation | None, rivals: Sequence[Rivals] = ()
    ) -> Piece:
        tokens = self._aligner.take(ids, logprobs, text, ended is not None, rivals) if self._aligner else []
        new, self._shown = text[self._shown :], max(self._shown, len(text))
        return Piece(self._number, new, tokens, ended)


class Answers:
    def __init__(
        self,
        service: Service,
        generator: Generator,
        prompts: list[Prompt],
        request: Request,
        rivals: int | None,
        copied_tokens: int,
    ) -> None:
        """With `rivals`, pieces have their tokens, and each token so many of the likeliest at its place."""
        self._service, self._generator, self._prompts, self._request = service, generator, prompts, request
        self._rivals, self._each = rivals, generator.options.num_return_sequences
        self.options, self.generated_tokens, self._copied_tokens = generator.options, 0, copied_tokens
        self.prompt_tokens = sum(len(item.source.ids) for item in request.items)
        self._readers = [
            _Reader(number, None if rivals is None else Aligner(service.spellings, generator.skips_special_tokens))
            for number in range(len(prompts) * self._each)
        ]
        ends = accumulate((len(prompt.items) for prompt in prompts), initial=0)
        self._unended = {index: range(*items) for index, items in enumerate(pairwise(ends))}  # their items, by input
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self._notify = notify = partial(_notify, self._loop, self._news)  # the request must not hold this object
        request.future.add_done_callback(lambda _: notify())

    @property
    def is_light(self) -> bool:
        return self.generated_tokens + self._copied_tokens <= _LIGHT_TOKENS and not self._rivals

    async def whole(self) -> list[Piece]:
        """All that is left of each answer."""
        while not self._request.future.done():
            await self._wait()
        if self._request.future.cancelled():
            raise engine_stopped()
        self._request.future.result()
        return await self._endings()

    async def pieces(self) -> AsyncGenerator[list[Piece], None]:
        """With beams, choices, split or rivals, an answer comes only at its end. So do the tokens after a prefix."""
        request, service = self._request, self._service
        has_prefix = self._rivals is not None and any(prompt.prefix.ids for prompt in self._prompts)
        is_gradual = not (self.options.split or self._rivals or has_prefix)
        service.streamed_sequences += len(self._readers)
        try:
            rest = 0.0
            while is_gradual and not request.future.done():
                listening = self._loop.call_later(rest, setattr, request, "listeners", [self._notify])
                await self._wait()
                listening.cancel()
                request.listeners = []
                if not request.future.done() and (pieces := await self._endings() + self._new_pieces()):
                    yield pieces
                    rest = _REST_SECONDS * (service.streamed_sequences + self.generated_tokens / 256)
            if pieces := await self.whole():
                yield pieces
        finally:
            service.streamed_sequences -= len(self._readers)

    async def _wait(self) -> None:
        await self._news.wait()
        self._news.clear()

    def _new_pieces(self) -> list[Piece]:
        pieces = []
        for (index, group), (ids, logprobs) in self._request.streamed.copy().items():
            if index in self._unended and len(ids) > (reader := self._readers[index * self._each + group]).count:
                self._count(reader, len(ids))
                text = self._generator.settled_text(self._prompts[index], ids)
                pieces.append(reader.piece(text, ids, logprobs, None))
        return [piece for piece in pieces if piece.text or piece.tokens]

    async def _endings(self) -> list[Piece]:
        """The last pieces of the inputs that have ended since it was last called."""
        results = self._request.results
        ended = {
            index: [results[item] for item in items]
            for index, items in self._unended.items()
            if not items or items[-1] in results  # an input with several parts is read only once all have ended
        }
        for index, parts in ended.items():
            del self._unended[index]
            for choice in range(self._each):
                self._count(self._readers[index * self._each + choice], sum(len(x[choice].ids) for x in parts))
        return await self._service.compute(self.is_light, self._last_pieces, ended) if ended else []

    def _last_pieces(self, ended: dict[int, list[list[Answer]]]) -> list[Piece]:
        prompts, pieces = [self._prompts[index] for index in ended], []
        for index, generations in zip(ended, self._generator.generations(prompts, [*ended.values()]), strict=True):
            for choice, whole in enumerate(generations):
                rivals = self._rivals_of(self._prompts[index], [answers[choice] for answers in ended[index]])
                reader = self._readers[index * self._each + choice]
                pieces.append(reader.piece(whole.text or "", whole.ids, whole.logprobs, whole, rivals))
        return pieces

    def _rivals_of(self, prompt: Prompt, parts: list[Answer]) -> list[Rivals]:
        if not (count := self._rivals):
            return []
        frontend, pairs = self._service.frontend_of_call(), zip(prompt.items, parts, strict=True)
        with self._service.logits_lock:
            return [x for item, answer in pairs for x in rivals_of(frontend, item, answer.ids, count)]

    def _count(self, reader: _Reader, tokens: int) -> None:
        self.generated_tokens += tokens - reader.count
        self._service.metrics.generated_tokens.inc(tokens - reader.count)
        reader.count = tokens


def _notify(loop: asyncio.AbstractEventLoop, news: asyncio.Event) -> None:
    with suppress(RuntimeError):  # the event loop has closed
        loop.call_soon_threadsafe(news.set)

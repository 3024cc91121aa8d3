"""OpenAI's completions, chat completions, embeddings and models."""

import base64
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from typing import Any

from fastapi import FastAPI
from pydantic_core import to_json
from starlette.responses import Response

from pentode.server import tasks
from pentode.server.answers import Answers, Piece
from pentode.server.errors import HttpError, OpenAIError
from pentode.server.responses import EventStream, documented, json_response, reply_id
from pentode.server.routes.openai import replies
from pentode.server.routes.openai.replies import ChatChoice, Completion, TextChoice, Usage
from pentode.server.routes.openai.requests import ChatRequest, CompletionRequest, EmbeddingRequest, SharedRequest
from pentode.server.service import Service
from pentode.server.tokens import Spellings, Token


def add_routes(app: FastAPI, service: Service) -> None:
    name, card = service.settings.name, replies.ModelCard(service.settings.name, int(time.time()))

    @app.post("/v1/completions", **documented(Completion[TextChoice], OpenAIError, streams=True))
    async def completions(body: CompletionRequest) -> Response:
        """Answer each prompt."""

        def choice(piece: Piece) -> TextChoice:
            logprobs = None if body.logprobs is None else _text_logprobs(piece.tokens, service.spellings)
            return TextChoice(piece.number, piece.text, logprobs, piece.finish_reason)

        service.require_model(body.model)
        if body.best_of not in (None, body.n or 1):
            raise HttpError(400, "this server cannot honour a best_of other than n: try num_beams", "best_of")
        answers = await tasks.generate(service, body.prompt, *body.options(), body.logprobs)
        return await _respond(service, body, answers, _empty("cmpl", "text_completion", name), choice)

    @app.post("/v1/chat/completions", **documented(Completion[ChatChoice], OpenAIError, streams=True))
    async def chat_completions(body: ChatRequest) -> Response:
        """Answer the texts of the messages, joined by line breaks."""
        begun: set[int] = set()

        def choice(piece: Piece) -> ChatChoice | replies.ChatDelta:
            message = {} if piece.number in begun else {"role": "assistant"}
            begun.add(piece.number)
            logprobs = _chat_logprobs(piece.tokens, service.spellings) if body.logprobs else None
            kind = replies.ChatDelta if body.stream else ChatChoice
            return kind(piece.number, message | {"content": piece.text}, logprobs, piece.finish_reason)

        service.require_model(body.model)
        if body.top_logprobs and not body.logprobs:
            raise HttpError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        prompt = "\n".join(message.text for message in body.messages)
        answers = await tasks.generate(service, prompt, *body.options(), body.top_logprobs if body.logprobs else None)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return await _respond(service, body, answers, _empty("chatcmpl", kind, name), choice)

    @app.post("/v1/embeddings", **documented(replies.Embeddings, OpenAIError))
    async def embeddings(body: EmbeddingRequest) -> Response:
        """Make one vector of each input."""

        def embed() -> bytes:
            options = body.dimensions, body.pooling, body.normalize, body.max_input_tokens
            vectors, tokens = tasks.embed(service, body.input, *options, body)
            is_text = body.encoding_format == "base64"
            rows = (base64.b64encode(x.astype("<f4").tobytes()).decode() if is_text else x.tolist() for x in vectors)
            data = [replies.Embedding(index, row) for index, row in enumerate(rows)]
            return to_json(replies.Embeddings(name, data, Usage(tokens, 0, tokens)))

        service.require_model(body.model)
        return json_response(await service.compute(False, embed))

    @app.get("/v1/models", **documented(replies.ModelList, OpenAIError))
    async def models() -> Response:
        """List the one model."""
        return json_response(replies.ModelList([card]))

    @app.get("/v1/models/{model:path}", **documented(replies.ModelCard, OpenAIError))
    async def model(model: str) -> Response:
        """Describe the model."""
        service.require_model(model)
        return json_response(card)


def _empty(prefix: str, kind: str, model: str) -> Completion[Any]:
    return Completion(reply_id(prefix), kind, int(time.time()), model, [])


async def _respond(
    service: Service, body: SharedRequest, answers: Answers, empty: Completion[Any], choice: Callable[[Piece], Any]
) -> Response:
    def usage() -> Usage:
        return Usage(answers.prompt_tokens, answers.generated_tokens, answers.prompt_tokens + answers.generated_tokens)

    def whole(pieces: list[Piece]) -> bytes:
        return to_json(replace(empty, choices=[*map(choice, pieces)], usage=usage()))

    async def events() -> AsyncGenerator[list[Completion[Any]], None]:
        async for pieces in answers.pieces():
            so_far = usage() if body.stream_options.continuous_usage_stats else None
            yield [replace(empty, choices=[choice(piece)], usage=so_far) for piece in pieces]
        if body.stream_options.include_usage:
            yield [replace(empty, usage=usage())]

    if body.stream:
        return EventStream(events(), ending=b"data: [DONE]\n\n")
    pieces = await answers.whole()
    return json_response(await service.compute(answers.is_light, whole, pieces))


def _text_logprobs(tokens: list[Token], spellings: Spellings) -> replies.TextLogprobs:
    """As OpenAI's do, the likeliest tokens always include the chosen one."""

    def likeliest(token: Token) -> dict[str, float]:
        others = {spellings.name(id): logprob for id, logprob in reversed(token.rivals) if id != token.id}
        return dict(sorted((others | {token.name: token.logprob}).items(), key=lambda pair: -pair[1]))

    return replies.TextLogprobs(
        [x.name for x in tokens], [x.logprob for x in tokens], [*map(likeliest, tokens)], [x.offset for x in tokens]
    )


def _chat_logprobs(tokens: list[Token], spellings: Spellings) -> replies.ChatLogprobs:
    def rival(token: Token, id: int, logprob: float) -> replies.Rival:
        data = token.data if id == token.id else spellings.full[id]
        return replies.Rival(data.decode(errors="backslashreplace"), logprob, [*data])

    return replies.ChatLogprobs(
        [replies.ChatToken(x.name, x.logprob, [*x.data], [rival(x, *pair) for pair in x.rivals]) for x in tokens]
    )

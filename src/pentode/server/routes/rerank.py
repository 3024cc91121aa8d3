"""Reranking, as Cohere's clients and vLLM have it."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from fastapi import FastAPI
from pydantic import Field
from starlette.responses import Response

from pentode.runtime.options import RANK_LABELS, RANK_TEMPLATE
from pentode.server import tasks
from pentode.server.bodies import LanguageBody, Many
from pentode.server.errors import HttpError, RerankError
from pentode.server.responses import documented, json_response, reply_id
from pentode.server.service import Service


class RerankRequest(LanguageBody):
    query: str
    documents: Many[str | dict[str, Any]]
    model: str | None = None
    top_n: int = Field(default=0, ge=0, description="Give only so many, or all if 0.")
    return_documents: bool = True
    rank_fields: Many[str] = Field(
        default=["text"], min_length=1, max_length=16, description="Of documents that are objects."
    )
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None
    truncate_prompt_tokens: int | None = Field(
        default=None, description="As max_input_tokens. With -1, the server's limit."
    )
    max_input_tokens: int | None = None
    template: str = RANK_TEMPLATE
    labels: Many[str] = Field(default=[*RANK_LABELS], max_length=16)

    neutral: ClassVar = {"max_chunks_per_doc": (1,), "priority": (0,)}

    def texts(self) -> list[str]:
        """An object's fields are joined by line breaks."""
        texts = []
        for index, document in enumerate(self.documents):
            parts = [document] if isinstance(document, str) else [*map(document.get, dict.fromkeys(self.rank_fields))]
            if not all(isinstance(part, str) for part in parts):
                raise HttpError(400, f"document {index} needs a string in each of {self.rank_fields}", "documents")
            texts.append("\n".join(map(str, parts)))
        return texts


@dataclass
class Result:
    index: int
    relevance_score: float
    document: dict[str, str] | None


@dataclass
class Results:
    id: str
    model: str
    results: list[Result]
    usage: dict[str, int]
    meta: dict[str, dict[str, int]]


def add_routes(app: FastAPI, service: Service) -> None:
    def rank(body: RerankRequest) -> Results:
        texts, most = body.texts(), body.max_input_tokens
        if most is None and (most := body.truncate_prompt_tokens) == -1:
            most = service.max_input_tokens
        ranked, tokens = tasks.rank(
            service, body.query, texts, body.template, body.labels, most, body.max_tokens_per_doc, body
        )
        results = [
            Result(index, math.exp(score), {"text": texts[index]} if body.return_documents else None)
            for index, score in ranked[: body.top_n or None]
        ]
        usage, meta = {"prompt_tokens": tokens, "total_tokens": tokens}, {"tokens": {"input_tokens": tokens}}
        return Results(reply_id("rerank"), service.settings.name, results, usage, meta)

    @app.post("/v2/rerank", **documented(Results, RerankError))
    @app.post("/v1/rerank", **documented(Results, RerankError))
    @app.post("/rerank", **documented(Results, RerankError))
    async def rerank(body: RerankRequest) -> Response:
        """Order documents by the probability that each is relevant to the query."""
        service.require_model(body.model)
        return json_response(await service.compute(False, rank, body))

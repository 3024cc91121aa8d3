"""The ASGI application."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response

from pentode import __version__
from pentode.server.errors import HttpError, OpenAIError, engine_stopped
from pentode.server.guard import Guard
from pentode.server.responses import documented, error_response, json_response
from pentode.server.routes import huggingface, openai, rerank
from pentode.server.service import Service


def app_of(service: Service) -> Guard:
    app = FastAPI(
        title="Pentode",
        version=__version__,
        docs_url=None,  # those pages would run scripts from another site
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"logs": False},  # they would quote the requests
        exception_handlers={HTTPException: _unroutable, HttpError: _refused},
    )
    for protocol in (openai, rerank, huggingface):
        protocol.add_routes(app, service)

    @app.get("/health", **documented(dict[str, str], OpenAIError))
    async def health() -> Response:
        """200 while the engine works, and 503 if it does not. It needs no key."""
        if not await service.health.is_good():
            raise engine_stopped()
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """In Prometheus's format."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    if service.settings.api_key:
        document = app.openapi()  # which it keeps
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"], document["paths"]["/health"]["get"]["security"] = [{"key": []}], []
    posted = (route for route in app.routes if isinstance(route, APIRoute) and route.methods == {"POST"})
    return Guard(app, service, {route.path: route.endpoint for route in posted})


async def _refused(request: Request, error: Any) -> Response:
    return error_response(error, request.scope["path"])


async def _unroutable(request: Request, error: Any) -> Response:
    response = error_response(HttpError(error.status_code, error.detail), request.scope["path"])
    response.headers.update(error.headers or {})
    return response

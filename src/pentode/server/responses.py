"""JSON, and server-sent events."""

import random
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pentode.server.errors import HttpError, http_error, shaped


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A body that is already bytes is sent as it is."""
    return Response(body if isinstance(body, bytes) else to_json(body), status, headers, "application/json")


def reply_id(prefix: str) -> str:
    """It is no secret, so it need not cost a system call."""
    return f"{prefix}-{random.randbytes(12).hex()}"


def error_response(error: HttpError, path: str) -> Response:
    return json_response(*shaped(error, path))


def documented(body: Any, error: type, streams: bool = False) -> dict[str, Any]:
    """A route's responses, for the OpenAPI document."""
    events: dict[str, Any] = {"content": {EventStream.media_type: {}}} if streams else {}
    return {"responses": {200: {"model": body, **events}, "default": {"model": error, "description": "An error"}}}


class EventStream(Response):
    """Each group of events is one write. An error takes the place of the next group, and of the `ending`."""

    media_type = "text/event-stream"

    def __init__(self, groups: AsyncGenerator[Iterable[Any], None], ending: bytes = b"") -> None:
        self._groups, self._ending, self.background = groups, ending, None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(body: bytes, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            async with aclosing(self._groups) as groups:
                async for events in groups:
                    await write(b"".join(map(_event, events)))
        except Exception as error:
            body, scope["status"], _ = shaped(http_error(error), scope["path"])
            self._ending = _event(body)
        await write(self._ending, is_last=True)


def _event(data: Any) -> bytes:
    """Some clients split lines at every break that Unicode has."""
    return b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"

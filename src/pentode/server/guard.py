"""What every request passes before its route: who may ask, how much, and for how long.

It calls the endpoints that take work itself. FastAPI's layers would be a quarter of such a request's time.
"""

import asyncio
import hashlib
import hmac
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pentode.server.calls import Call, current_call
from pentode.server.errors import HttpError, engine_stopped, http_error
from pentode.server.http_protocol import HAS_ARRIVED, ON_LEAVING
from pentode.server.responses import error_response
from pentode.server.service import Service

BODY_SECONDS = 60  # within which a request's body must arrive
_LEFT = 499  # nginx's status for a client that left

Endpoint = Callable[..., Awaitable[Response]]


class Guard:
    def __init__(self, app: ASGIApp, service: Service, routes: Mapping[str, Endpoint]) -> None:
        """`routes` are those that take work. Each endpoint takes only a `body`."""
        self._app, self._service, self._routes, settings = app, service, routes, service.settings
        self._limits, self._key = settings.limits, settings.api_key and _digest(settings.api_key.encode())
        self._host_names = frozenset({"localhost", *map(str.lower, settings.allowed_hosts)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def noting(message: Message) -> None:
            scope.setdefault("status", message.get("status"))
            await send(message)

        path, headers, call = scope["path"], dict(scope["headers"]), Call()
        is_work = scope["method"] == "POST" and path in self._routes
        try:
            if path != "/health":
                self._authorize(headers)
            if is_work:
                self._admit(headers, call)
                call.body_bytes = len(body := await self._body(scope, receive))
                await self._serve(scope, body, receive, noting)
            else:
                await self._app(scope, receive, noting)
        except ConnectionAbortedError:
            scope["status"] = _LEFT
        except Exception as error:
            if "status" in scope:  # it has begun to answer, so all that is left is to hang up
                scope["status"] = http_error(error).status
            else:
                await error_response(http_error(error), path)(scope, receive, noting)
        finally:
            if is_work:
                self._service.close(call, path, scope.get("status", _LEFT))

    def _authorize(self, headers: dict[bytes, bytes]) -> None:
        if self._key:
            scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
            if not (hmac.compare_digest(_digest(key.strip()), self._key) and scheme.lower() == b"bearer"):
                raise HttpError(
                    401, "this server needs its API key, as 'Authorization: Bearer KEY'", code="invalid_api_key"
                )
        elif not _is_own(headers.get(b"host", b""), self._host_names):
            raise HttpError(403, "a server with no API key answers to no other host name: see --allowed-host")

    def _admit(self, headers: dict[bytes, bytes], call: Call) -> None:
        # A page on another origin cannot send this type without asking first, which is never granted.
        if headers.get(b"content-type", b"").partition(b";")[0].strip().lower() != b"application/json":
            raise HttpError(415, "the body must be JSON, with 'Content-Type: application/json'")
        self._require_size(int(headers.get(b"content-length", 0)))
        self._service.open(call)
        current_call.set(call)

    def _require_size(self, size: int) -> None:
        if size > self._limits.max_body_bytes:
            raise HttpError(
                413, f"the body is over the limit of {self._limits.max_body_bytes:,} bytes (--max-body-bytes)"
            )

    async def _body(self, scope: Scope, receive: Receive) -> bytes:
        body = bytearray()
        try:
            async with nullcontext() if HAS_ARRIVED in scope else asyncio.timeout(BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message["body"]
                    self._require_size(len(body))
                    if not message["more_body"]:
                        return bytes(body)
        except TimeoutError:
            raise HttpError(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
        raise ConnectionAbortedError

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        def leave() -> None:
            del scope[ON_LEAVING]
            assert serving is not None
            serving.cancel()

        serving, scope[ON_LEAVING] = asyncio.current_task(), leave
        try:
            endpoint = self._routes[scope["path"]]
            response = await endpoint(endpoint.__annotations__["body"].parsed(body))
            await response(scope, receive, send)
        except asyncio.CancelledError:
            raise engine_stopped() if ON_LEAVING in scope else ConnectionAbortedError() from None
        finally:
            scope.pop(ON_LEAVING, None)


@lru_cache(16)
def _is_own(host: bytes, names: frozenset[str]) -> bool:
    """A web page can point a name of its own at this machine, but cannot make an address its origin."""
    try:
        name = urlsplit(f"//{host.decode('latin-1')}").hostname or ""
        return name in names or bool(ip_address(name))
    except ValueError:
        return False


def _digest(key: bytes) -> bytes:
    """So that the time of a comparison does not show the key's length either."""
    return hashlib.sha256(key).digest()

"""uvicorn's quicker parser of HTTP, with bounds on what one connection can hold, and with less to do for a request."""

import asyncio
import re
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

READER_SECONDS = 60  # for which a client may read nothing of its reply
# In a request's scope. The first is set once all its body is here; the second is called if its client then leaves.
HAS_ARRIVED, ON_LEAVING = "pentode.has_arrived", "pentode.on_leaving"
_MOST_HEADER_BYTES = 2**16
# Java's client offers HTTP/2 like this, and httptools would then drop the request's body.
_UPGRADE = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class HttpProtocol(HttpToolsProtocol):
    _header_bytes = 0  # that have come since the last headers ended, or the last of a body
    _is_pipelined = False
    _reader_timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch_reader(0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._reader_timer.cancel()
        super().connection_lost(exc)
        if self.cycle and (callback := dict[str, Any](self.cycle.scope).get(ON_LEAVING)):
            callback()

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(_UPGRADE.sub(b"", data))
        if self._header_bytes > _MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The headers are too large.")

    def on_headers_complete(self) -> None:
        """A pipelined request is dropped, as HTTP allows. To queue it, uvicorn would stop noticing a disconnection."""
        self._header_bytes = 0
        if self._is_pipelined or (self.cycle and not self.cycle.response_complete):
            self._is_pipelined = True
            self.shutdown()
        else:
            super().on_headers_complete()
            if self.cycle and self.scope["method"] == "POST":
                self.cycle.transport = _Corked(self.transport)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if not self._is_pipelined:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._is_pipelined:
            super().on_message_complete()
            self.scope[HAS_ARRIVED] = True  # type: ignore[literal-required]

    def _watch_reader(self, unsent_before: int) -> None:
        """Even one unsent byte would keep the connection from closing, and the server from stopping."""
        if (unsent := self.transport.get_write_buffer_size()) and unsent == unsent_before:
            self.transport.abort()
        else:
            self._reader_timer = self.loop.call_later(READER_SECONDS, self._watch_reader, unsent)


class _Corked:
    """Sends a reply's headers in one packet with its body, if that is ready: a packet is a tenth of its cost."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._held, self._has_begun = transport, b"", False
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        if not self._has_begun and b"\r\ncontent-length: " in data:
            self._held = data
        else:
            self._transport.write(self._held + data)
            self._held = b""
        self._has_begun = True

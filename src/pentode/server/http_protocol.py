"""uvicorn's quicker parser of HTTP, with bounds on what one connection can hold."""

import asyncio
import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

READER_SECONDS = 60  # for which a client may read nothing of its reply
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

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if not self._is_pipelined:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._is_pipelined:
            super().on_message_complete()

    def _watch_reader(self, unsent_before: int) -> None:
        """Even one unsent byte would keep the connection from closing, and the server from stopping."""
        if (unsent := self.transport.get_write_buffer_size()) and unsent == unsent_before:
            self.transport.abort()
        else:
            self._reader_timer = self.loop.call_later(READER_SECONDS, self._watch_reader, unsent)

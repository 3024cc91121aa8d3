"""uvicorn's quicker parser of HTTP, with the two things that only its slower one has."""

import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MOST_HEADER_BYTES = 2**16
# Java's client offers HTTP/2 like this, and httptools would then drop the request's body.
_UPGRADE = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class HttpProtocol(HttpToolsProtocol):
    _header_bytes = 0  # that have come since the last headers ended, or the last of a body

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(_UPGRADE.sub(b"", data))
        if self._header_bytes > _MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The headers are too large.")

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

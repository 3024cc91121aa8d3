"""From an exception to a status, and to the shape of error that each route's clients read."""

import logging
import traceback
from dataclasses import dataclass
from typing import Any

from pentode.core.errors import ArgumentError, ArgumentTypeError, ModelError

log = logging.getLogger("pentode")


class HttpError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        """`param` is the field at fault. Either text may quote a client's, with its lone surrogates."""
        self.status, self.code = status, code
        self.message, self.param = _valid(message), param and _valid(param)


@dataclass
class OpenAIErrorDetail:
    message: str
    type: str
    param: str | None
    code: str | None


@dataclass
class OpenAIError:
    error: OpenAIErrorDetail


@dataclass
class RerankError(OpenAIError):
    """vLLM's clients read `error`, and Cohere's `message`."""

    message: str


@dataclass
class HuggingFaceError:
    error: str
    error_type: str


_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HUGGING_FACE_TYPES = {429: "overloaded", 500: "generation", 503: "generation"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def shaped(error: HttpError, path: str) -> tuple[Any, int, dict[str, str]]:
    """A response's body, status and headers."""
    status, headers = error.status, _HEADERS.get(error.status, {})
    if path.startswith("/hf/"):
        body = HuggingFaceError(error.message, _HUGGING_FACE_TYPES.get(status, "validation"))
        return body, 422 if status == 400 else status, headers
    kind = "server_error" if status >= 500 else _OPENAI_TYPES.get(status, "invalid_request_error")
    detail = OpenAIErrorDetail(error.message, kind, error.param, error.code)
    return RerankError(detail, error.message) if path.endswith("/rerank") else OpenAIError(detail), status, headers


def http_error(error: Exception) -> HttpError:
    """It logs any that is the server's own fault, but not its message, which could quote a prompt."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, ArgumentError | ArgumentTypeError):
        return HttpError(400, str(error))
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return HttpError(413, "the request does not fit in the server's memory: send less, or use fewer beams")
    log.error("A request failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return HttpError(500, str(error) if isinstance(error, ModelError) else "the server failed: see its log")


def engine_stopped() -> HttpError:
    return HttpError(503, "the engine has stopped")


def _valid(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()

"""What a server is started with. It loads without PyTorch or the web stack."""

from dataclasses import dataclass, field, fields
from ipaddress import ip_address
from typing import Any

from pentode.core.errors import ArgumentError
from pentode.runtime.options import MAX_TOKENS, flag_of

KEY_VARIABLE = "PENTODE_API_KEY"


def _limit(default: int, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Limits:
    max_requests: int = _limit(1024, "Requests that may be waiting or running. Any more get 429.")
    max_body_bytes: int = _limit(2**21, "Bytes in a request's body.")
    max_inputs: int = _limit(2048, "Inputs in a request, counting each answer and each part of a split text.")
    max_prompt_tokens: int = _limit(4096, "Tokens in one input.")
    max_request_tokens: int = _limit(2**18, "Tokens in all the inputs of a request.")
    max_work: int = _limit(2**18, "Tokens that a request may generate: inputs x n x beams x length.")

    def __post_init__(self) -> None:
        if odd := [limit.name for limit in fields(self) if getattr(self, limit.name) < 1]:
            raise ArgumentError(f"{flag_of(odd[0])} must be at least 1")
        if self.max_prompt_tokens > MAX_TOKENS:
            raise ArgumentError(f"--max-prompt-tokens can be at most {MAX_TOKENS}")


@dataclass(frozen=True)
class Settings:
    name: str  # of the model, as clients give it
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_keyless: bool = False  # on an address that other machines can reach
    allowed_hosts: tuple[str, ...] = ()  # names by which a keyless server may be addressed
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        if (key := self.api_key) is not None and not (key and all("!" <= letter <= "~" for letter in key)):
            raise ArgumentError("the API key must be ASCII with no spaces, and not empty")
        if not (self.api_key or self.allow_keyless or _is_loopback(self.host)):
            raise ArgumentError(
                f"other machines could use a server on {self.host!r}: "
                f"set {KEY_VARIABLE} or --api-key, or else pass --allow-keyless"
            )


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

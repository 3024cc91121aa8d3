"""The resume record: what a job is, and how much of it is safely written."""

import json
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

VERSION = 2


@dataclass(frozen=True)
class Record:
    identity: dict[str, Any]
    """All that decides the output, by the names that a message gives it."""
    version: int = VERSION
    seed: int = field(default_factory=lambda: secrets.randbits(62))
    """For a job that samples and was given none."""
    rows: int = 0
    bad_rows: int = 0
    cut_rows: int = 0
    """Those with an answer that stopped at its limit."""
    truncated_rows: int = 0
    """Those whose input was cut."""
    escaped_rows: int = 0
    uncounted_rows: int = 0
    """The first rows, if version 1 wrote them, are in none of those three counts."""
    size: int = 0
    crc32: int = 0
    may_replace: bool = False
    is_complete: bool = False

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()

    @classmethod
    def from_json(cls, data: bytes) -> "Record | None":
        """None if it is damaged. Of a later version's, only that number is read."""
        with suppress(ValueError, TypeError, KeyError):
            fields = {"truncated_rows": 0} | json.loads(data)
            if fields["version"] > VERSION:
                return cls({}, fields["version"])
            if fields["version"] == 1:
                fields |= {"cut_rows": 0, "escaped_rows": 0, "uncounted_rows": fields["rows"]}
            if _types(fields) == _types(asdict(cls({}))):
                return cls(**fields)
        return None


def _types(fields: dict[str, Any]) -> dict[str, type]:
    return {name: type(value) for name, value in fields.items()}

"""A specialized route copies the fields of a step that it knows, so it must decline a step that uses any other."""

from dataclasses import fields
from typing import Any


def uses_only(part: Any, known: str) -> bool:
    """Whether a step, or a part such as its norm, leaves all but the fields named in `known` at their defaults."""
    names = known.split()
    return part is None or all(x.name in names or _is_default(getattr(part, x.name), x.default) for x in fields(part))


def _is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default  # a tensor is never one, and has no plain ==

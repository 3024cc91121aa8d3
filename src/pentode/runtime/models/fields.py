"""Checked access to the fields of a config.json."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from pentode.core.errors import ModelError


class Fields:
    """Null means absent, and an absent field with no default is an error."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self.values, self.where = values, where
        self.used: dict[str, Any] = {}  # each field that has been read, with the value that it turned out to have

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def integer(self, name: str, default: int | None = None, least: int = 1, most: int = 2**24) -> int:
        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and least <= value <= most and value == int(value)

        return int(self._get(name, default, is_valid, f"an integer from {least} to {most}"))

    def tokens(self, name: str, default: int, vocabulary: int, most: int) -> tuple[int, ...]:
        """One id, or a list of them."""
        value = self.values.get(name)
        listed = value if isinstance(value, list | tuple) and 0 < len(value) <= most else [value]
        return tuple(Fields({name: x}, self.where).integer(name, default, 0, vocabulary - 1) for x in listed)

    def small_number(self, name: str, default: float) -> float:
        return float(self._get(name, default, lambda v: type(v) in (int, float) and 0 <= v <= 1, "from 0 to 1"))

    def flag(self, name: str, default: bool | None = None) -> bool:
        return bool(self._get(name, default, lambda value: isinstance(value, bool), "true or false"))

    def text(self, name: str, default: str | None = None) -> str:
        return str(self._get(name, default, lambda value: isinstance(value, str), "a string"))

    def one_of(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        if (value := self.text(name, default)) not in choices:
            raise ModelError(f"{self.where}: {name} {value!r} is not one of {', '.join(choices)}")
        return value

    def _get(self, name: str, default: object, is_valid: Callable[[Any], bool], wanted: str) -> Any:
        value = self.used[name] = self.values[name] if self.has(name) else default
        if not is_valid(value):
            raise ModelError(f"{self.where}: {name} must be {wanted}, not {value!r}")
        return value

"""Mistakes a user can mend. Each message is one line that names the cause and, where there is one, the cure."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence


class PentodeError(Exception):
    """The base of every error that Pentode raises on purpose."""


class ArgumentError(PentodeError, ValueError):
    """An argument has an impossible value or shape."""


class ArgumentTypeError(PentodeError, TypeError):
    """An argument has the wrong Python type or dtype."""


class ModelError(PentodeError, ValueError):
    """A checkpoint is damaged, or is not a model that Pentode runs."""


class ModelNotFoundError(ModelError, FileNotFoundError):
    """A checkpoint, or one of its files, is not where it was said to be."""


class DeviceError(PentodeError, ValueError):
    """A device or instruction set is absent or unusable."""


def some_of(names: Sequence[str], most: int = 5) -> str:
    """A few names and a count, so that a message stays short."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def require_known(
    what: str,
    given: Iterable[str],
    known: Collection[str],
    others: Collection[str] = (),
    synonyms: Mapping[str, str] | None = None,
) -> None:
    """The error suggests the nearest of the known names and the `others`."""
    for name in (name for name in given if name not in known):
        meanings = {**(synonyms or {}), **{x: x for x in (*known, *others) if x != name}}
        nearest = difflib.get_close_matches(name, meanings, 1)
        raise ArgumentTypeError(
            f"{what} has no option {name}" + "".join(f": did you mean {meanings[x]}?" for x in nearest)
        )


def first_line(error: BaseException) -> str:
    """Another library's complaint, cut down to fit inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)

"""The kinds of value that an option takes. A check returns the value in one form that can be hashed, or raises."""

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple, NewType, cast

from pentode.core.errors import ArgumentError, ArgumentTypeError

Tokens = tuple[int, ...]
Biases = tuple[tuple[Tokens, float], ...]
Json = NewType("Json", str)

MAX_STOP_BYTES = 1024  # of all stop strings together, since each byte is a state of their automaton
_MOST_IDS = 2**20  # in one option
_MOST_BIAS = 1e18  # a larger one acts alike, and could overflow


class Kind(NamedTuple):
    check: Callable[[str, Any], Any]
    flag: object  # the type that the command line reads, or None if it has no flag


def as_list(value: object) -> list[Any] | None:
    """Of a tensor, an array, a Series or any other iterable of values. None for a text, a mapping or a table."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if type(value) is list:
        return value.copy()
    if isinstance(value, str | bytes | bytearray | Mapping) or hasattr(value, "columns"):
        return None
    return list(value) if isinstance(value, Iterable) else None


def as_integers(values: list[Any]) -> list[Any]:
    """With NumPy's and PyTorch's scalars as Python's."""
    is_plain = set(map(type, values)) <= {int}
    return values if is_plain else [x.item() if getattr(x, "ndim", None) == 0 else x for x in values]


def _mistake(name: str, wanted: str, value: object) -> ArgumentTypeError:
    return ArgumentTypeError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def _bounded(kind: type, least: float, most: float) -> Kind:
    def check(name: str, value: Any) -> Any:
        if type(value) is not kind and (
            isinstance(value, bool) or not isinstance(value, Real if kind is float else Integral)
        ):
            raise _mistake(name, "an integer" if kind is int else "a number", value)
        if not least <= cast(float, value) <= most:
            bounds = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:.7g}"
            raise ArgumentError(f"{name} must be {bounds}, not {value}")
        try:
            return kind(value)
        except OverflowError:
            raise ArgumentError(f"{name} is too large for a float") from None

    return Kind(check, kind)


def integer(least: float = -math.inf, most: float = math.inf) -> Kind:
    return _bounded(int, least, most)


def number(least: float, most: float) -> Kind:
    return _bounded(float, least, most)


def word(*words: str | bool) -> Kind:
    def check(name: str, value: Any) -> Any:
        if not (isinstance(value, bool | str) and value in words):
            mistake = ArgumentError if any(isinstance(x, str) for x in words) else ArgumentTypeError
            raise mistake(f"{name} must be {' or '.join(map(repr, words))}, not {value!r}")
        return value

    return Kind(check, str)


def switch(*words: str) -> Kind:
    return word(True, False, *words)._replace(flag=bool)


def tokens(fewest: int = 0, most: int = _MOST_IDS) -> Kind:
    """One id, or a list. Only the model can say whether they are in its vocabulary."""

    def check(name: str, value: Any) -> Tokens:
        value = value.tolist() if hasattr(value, "tolist") else value
        ids = [value] if isinstance(value, Integral) else as_list(value)
        ids = ids and as_integers(ids)
        if ids is None or any(kind is bool or not issubclass(kind, Integral) for kind in set(map(type, ids))):
            raise _mistake(name, "a token's id, or a list of them", value)
        if not fewest <= len(ids) <= most:
            raise ArgumentError(f"{name} must have from {fewest} to {most:,} ids, not {len(ids):,}")
        return tuple(map(int, ids))

    return Kind(check, Json)


def texts(most: int) -> Kind:
    def check(name: str, value: Any) -> tuple[str, ...]:
        if (listed := as_list(value)) is None or not all(issubclass(kind, str) for kind in set(map(type, listed))):
            raise _mistake(name, "a list of strings", value)
        if not 0 < len(listed) <= most:
            raise ArgumentError(f"{name} must have from 1 to {most:,} texts, not {len(listed):,}")
        try:
            "".join(listed).encode()
        except UnicodeEncodeError:
            raise ArgumentError(f"{name} has a text that is not valid Unicode") from None
        return tuple(listed)

    return Kind(check, list[str])


def _sequences(name: str, value: Any) -> tuple[Tokens, ...]:
    rows = as_list(value)
    listed = [as_list(row) for row in rows or ()]
    if rows is None or None in listed:
        raise _mistake(name, "a list of lists of ids", value)
    if sum(len(row or ()) for row in listed) > _MOST_IDS:
        raise ArgumentError(f"{name} may have {_MOST_IDS:,} ids in all")
    check = tokens(1, 1024).check
    return tuple(check(f"each sequence in {name}", row) for row in listed)


def _biases(name: str, value: Any) -> Biases:
    rows = as_list(value.items() if isinstance(value, Mapping) else value)
    if rows is None or not all(isinstance(row, list | tuple) and len(row) == 2 for row in rows):
        raise _mistake(name, "a list of [ids, bias], or a dict from tuples of ids to biases", value)
    biases = (number(-math.inf, math.inf).check(f"each bias in {name}", bias) for _, bias in rows)
    bounded = (-math.inf if bias < -_MOST_BIAS else min(bias, _MOST_BIAS) for bias in biases)
    return tuple(zip(_sequences(name, [ids for ids, _ in rows]), bounded, strict=True))


def _decay(name: str, value: Any) -> tuple[int, float] | None:
    if (pair := as_list(value)) is None or len(pair) not in (0, 2):
        raise _mistake(name, "a start and a factor", value)
    if not pair:
        return None
    return integer(0, 2**30).check(f"the start of {name}", pair[0]), number(1e-6, 1e6).check(
        f"the factor of {name}", pair[1]
    )


def _stop_strings(name: str, value: Any) -> tuple[str, ...]:
    listed = [value] if isinstance(value, str) else as_list(value)
    strings: tuple[str, ...] = () if listed == [] else texts(MAX_STOP_BYTES).check(name, listed or value)
    if "" in strings or len("".join(strings).encode()) > MAX_STOP_BYTES:
        raise ArgumentError(f"{name} takes strings that are not empty, and have at most {MAX_STOP_BYTES} bytes in all")
    return strings


def _prefix(name: str, value: Any) -> Any:
    """It is read with the inputs."""
    if not isinstance(value, str) and (value := as_list(given := value)) is None:
        raise _mistake(name, "a text or a list of ids, or one of those for each input", given)
    return value


def _code(name: str, value: Any) -> str:
    """Only the model can say whether it is one of its own."""
    if not isinstance(value, str):
        raise _mistake(name, "a language's code", value)
    return value


def _function(name: str, value: Any) -> Any:
    if not callable(value):
        raise _mistake(name, "a function", value)
    return value


SEQUENCES, BIASES, DECAY = (Kind(check, Json) for check in (_sequences, _biases, _decay))
STOP_STRINGS, PREFIX, FUNCTION = Kind(_stop_strings, list[str]), Kind(_prefix, str), Kind(_function, None)
LANGUAGE = Kind(_code, str)

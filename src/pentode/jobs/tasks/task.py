"""What every task does. It has three steps, so that the outer two can run beside the model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from pentode.core.errors import ModelError, first_line
from pentode.runtime.files.assets import Assets
from pentode.runtime.frontend import Frontend
from pentode.runtime.inputs import Row
from pentode.runtime.options import INPUT_OPTIONS, checked, flag_of
from pentode.runtime.template import Framed

Kind = Literal["text", "number", "flag", "numbers", "vector"]  # every vector is as long as the others
_TOO_MANY_FOR_CHANCE = 16  # rows that all fail. A job's last window may be two, and must not keep it from ending.


class Request(NamedTuple):
    number: int
    """With the seed, it decides the random draws."""
    texts: tuple[Framed, ...]
    """The input, and then any targets or prefix."""


class Failure(NamedTuple):
    """In place of one row's result."""

    reason: str


class Values(NamedTuple):
    cells: list[Any]
    """One for each of the task's columns."""
    is_truncated: bool = False
    """Whether its input was cut."""
    is_cut: bool = False
    """Whether an answer was."""


Outcome = Values | Failure


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    max_input_tokens: int | None = None
    source_lang: str | None = None
    target_lang: str | None = None

    name = usual_column = ""

    def __post_init__(self) -> None:
        for name in INPUT_OPTIONS:
            checked(name, getattr(self, name))

    @abstractmethod
    def columns(self, name: str) -> dict[str, Kind]: ...

    def settings(self) -> dict[str, Any]:
        """Those that change the answers, by flag. None is the same as absent."""
        return {flag_of(name): getattr(self, name) for name in INPUT_OPTIONS}

    def resolved(self, assets: Assets) -> Self:
        """The same, with what the checkpoint says of all that the user did not."""
        return self

    def seeded(self, seed: int) -> Self:
        """The same, with this seed unless it has one."""
        return self

    def check(self, model: Frontend) -> None:
        """Raises what would fail every row."""
        self._in_languages(model).reader.sources([Row("the text", "")])

    def width(self, model: Frontend) -> int:
        """Of its vectors."""
        return 0

    def input_limit(self, model: Frontend) -> str:
        return f"--max-input-tokens {self.max_input_tokens}"

    def answer_limit(self) -> str:
        return ""

    def prepare(self, model: Frontend, requests: Sequence[Request]) -> list[Any]:
        """For each row, what `run` needs, or a `Failure`."""
        rows = [Row("the text", request.texts[0], None, self.max_input_tokens) for request in requests]
        return _with_failures(self._prepare(self._in_languages(model), rows, requests))

    def run(self, model: Frontend, prepared: Sequence[Any]) -> list[Any]:
        """For each row, what `finish` needs, or a `Failure`."""
        rows = [row for row in prepared if not isinstance(row, Failure)]
        results = _with_failures(self._run(self._in_languages(model), rows)) if rows else []
        if len(rows) >= _TOO_MANY_FOR_CHANCE and all(isinstance(x, Failure) for x in results):
            raise ModelError(results[0].reason)  # no row is to blame
        return _among_failures(prepared, results)

    def finish(self, model: Frontend, results: Sequence[Any]) -> list[Outcome]:
        rows = [row for row in results if not isinstance(row, Failure)]
        return _among_failures(results, self._finish(model, rows) if rows else [])

    def _in_languages(self, model: Frontend) -> Frontend:
        return model.in_languages(self.source_lang, self.target_lang)

    # In the first two of these, an exception may take the place of a row.

    @abstractmethod
    def _prepare(self, model: Frontend, inputs: list[Row], requests: Sequence[Request]) -> Iterable[Any]: ...

    @abstractmethod
    def _run(self, model: Frontend, rows: list[Any]) -> Iterable[Any]: ...

    def _finish(self, model: Frontend, rows: list[Any]) -> list[Values]:
        return rows


def numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}_{number}" for number in range(1, count + 1)]


def _with_failures(results: Iterable[Any]) -> list[Any]:
    return [Failure(first_line(x)) if isinstance(x, Exception) else x for x in results]


def _among_failures(rows: Sequence[Any], results: Iterable[Any]) -> list[Any]:
    remaining = iter(results)
    return [row if isinstance(row, Failure) else next(remaining) for row in rows]

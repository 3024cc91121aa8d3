"""What a job asks of the model. Each task has three steps, so that the outer two can run beside the model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pentode.core.errors import ModelError, PentodeError, first_line
from pentode.runtime.embedding import Embedder, require_options
from pentode.runtime.engine.options import Options, checked_options
from pentode.runtime.engine.request import Answer, Source
from pentode.runtime.files.assets import Assets
from pentode.runtime.frontend import Frontend
from pentode.runtime.generation_config import resolve_options
from pentode.runtime.inputs import Truncated

Ids = list[int]
Kind = Literal["text", "number", "vector"]
_TOO_MANY_FOR_CHANCE = 16  # rows that all fail. A job's last window may be two, and must not keep it from ending.


class Request(NamedTuple):
    number: int
    """With the seed, it decides the random draws."""
    texts: tuple[str, ...]
    """The input, and then any targets."""


class Tokenized(NamedTuple):
    number: int
    ids: tuple[Ids, ...]


class Failure(NamedTuple):
    """In place of one row's result."""

    reason: str


class Cut(list[Any]):
    """The values of a row whose answer, or whose text, stopped at a limit of tokens."""


Outcome = list[Any] | Failure  # a value for each of the task's columns


class Task(ABC):
    name: str
    usual_column: str

    @abstractmethod
    def columns(self, name: str) -> dict[str, Kind]: ...

    def settings(self) -> dict[str, Any]:
        """Those that change the answers, by flag."""
        return {}

    def resolved(self, assets: Assets) -> Self:
        """The same, with what the checkpoint says of all that the user did not."""
        return self

    def seeded(self, seed: int) -> Self:
        """The same, with this seed unless it has one."""
        return self

    def check(self, model: Frontend) -> None:
        model.reader.require_tokenizer()
        model.require_decoder()

    def width(self, model: Frontend) -> int:
        """Of its vectors."""
        return 0

    def describe_cut(self, model: Frontend) -> str:
        """What each `Cut` row has."""
        return "been cut"

    def prepare(self, model: Frontend, requests: Sequence[Request]) -> list[Tokenized | Failure]:
        by_role = zip(*(request.texts for request in requests), strict=True)
        read = [
            self._tokenize(model, texts, "the target" if role else "the text") for role, texts in enumerate(by_role)
        ]
        prepared: list[Tokenized | Failure] = []
        for request, *parts in zip(requests, *read, strict=True):
            error = next((part for part in parts if isinstance(part, PentodeError)), None)
            prepared.append(Failure(str(error)) if error else Tokenized(request.number, tuple(parts)))
        return prepared

    def run(self, model: Frontend, prepared: Sequence[Tokenized | Failure]) -> list[Outcome]:
        rows = [row for row in prepared if isinstance(row, Tokenized)]
        results = [Failure(first_line(x)) if isinstance(x, Exception) else x for x in self._compute(model, rows)]
        failures = [x for x in results if isinstance(x, Failure)]
        if len(failures) == len(rows) >= _TOO_MANY_FOR_CHANCE:
            raise ModelError(failures[0].reason)  # no row is to blame
        remaining = iter(results)
        return [row if isinstance(row, Failure) else next(remaining) for row in prepared]

    def finish(self, model: Frontend, outcomes: list[Outcome]) -> list[Outcome]:
        return outcomes

    def _tokenize(self, model: Frontend, texts: Sequence[str], what: str) -> list[Ids | PentodeError]:
        return model.reader.each(texts, what)

    @abstractmethod
    def _compute(self, model: Frontend, rows: Sequence[Tokenized]) -> Sequence[list[Any] | Exception]: ...


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}_{number}" for number in range(1, count + 1)]


@dataclass(frozen=True)
class Generate(Task):
    arguments: Mapping[str, Any]
    """The options that the user gave."""
    details: bool = False
    skip_special_tokens: bool = True
    options: Options = field(default_factory=Options)
    """All of them, once it is resolved."""

    name, usual_column = "generate", "output"

    def __post_init__(self) -> None:
        checked_options(self.arguments)

    def columns(self, name: str) -> dict[str, Kind]:
        extras: dict[str, Kind] = {"_score": "number", "_finish_reason": "text"} if self.details else {}
        parts: dict[str, Kind] = {"": "text", **extras}
        answers = _numbered(name, self.options.num_return_sequences)
        return {answer + suffix: kind for answer in answers for suffix, kind in parts.items()}

    def settings(self) -> dict[str, Any]:
        flags = {flag_of(name): value for name, value in asdict(self.options).items()}
        return flags | ({} if self.skip_special_tokens else {"--no-skip-special-tokens": True})

    def resolved(self, assets: Assets) -> Self:
        return replace(self, options=resolve_options(assets.generation, self.arguments))

    def seeded(self, seed: int) -> Self:
        return replace(self, options=replace(self.options, seed=seed)) if self.options.seed is None else self

    def check(self, model: Frontend) -> None:
        super().check(model)
        model.sampling_params(self.options)

    def describe_cut(self, model: Frontend) -> str:
        return f"a cut answer, which stopped at --max-new-tokens {self.options.max_new_tokens}"

    def _compute(self, model: Frontend, rows: Sequence[Tokenized]) -> Sequence[list[Any] | Exception]:
        items = model.generation([Source(row.ids[0]) for row in rows], self.options, [row.number for row in rows])
        return model.run(items, keeps_going=True)

    def finish(self, model: Frontend, outcomes: list[Outcome]) -> list[Outcome]:
        ids = [answer.ids for answers in outcomes if isinstance(answers, list) for answer in answers]
        texts = iter(model.reader.require_tokenizer().decode_many(ids, self.skip_special_tokens))

        def values(answers: list[Answer]) -> list[Any]:
            reasons = list(map(model.finish_reason, answers))
            parts = [(next(texts), answer.score, reason) for answer, reason in zip(answers, reasons, strict=True)]
            return (Cut if "length" in reasons else list)(x for part in parts for x in part[: 3 if self.details else 1])

        return [values(outcome) if isinstance(outcome, list) else outcome for outcome in outcomes]


@dataclass(frozen=True)
class Score(Task):
    targets: int

    name, usual_column = "score", "score"

    def columns(self, name: str) -> dict[str, Kind]:
        return dict.fromkeys(_numbered(name, self.targets), "number")

    def _compute(self, model: Frontend, rows: Sequence[Tokenized]) -> Sequence[list[Any] | Exception]:
        sources = [Source(row.ids[0]) for row in rows for _ in range(self.targets)]
        results = model.score(sources, [target for row in rows for target in row.ids[1:]], keeps_going=True)
        sums = iter(_sums([x for x in results if isinstance(x, Tensor)]))
        scores = [next(sums) if isinstance(x, Tensor) else x for x in results]
        by_row = (scores[first : first + self.targets] for first in range(0, len(scores), self.targets))
        return [next((x for x in own if isinstance(x, Exception)), own) for own in by_row]


def _sums(tensors: list[Tensor]) -> list[float]:
    """With one copy from the device."""
    starts = np.cumsum([0, *map(len, tensors[:-1])])
    return np.add.reduceat(torch.cat(tensors).cpu().double().numpy(), starts).tolist() if tensors else []


@dataclass(frozen=True)
class Encode(Task):
    pooling: str | None = None
    normalize: bool | None = None
    modules: str | None = None
    """Once it is resolved, a digest of any sentence-transformers modules."""

    name, usual_column = "encode", "embedding"

    def __post_init__(self) -> None:
        require_options(self.pooling, self.normalize)

    def columns(self, name: str) -> dict[str, Kind]:
        return {name: "vector"}

    def settings(self) -> dict[str, Any]:
        return {"--pooling": self.pooling, "--normalize": self.normalize, "the use of modules.json": self.modules}

    def resolved(self, assets: Assets) -> Self:
        if modules := assets.sentence_modules:
            return replace(self, modules=modules.digest)
        return replace(self, pooling=self.pooling or "mean", normalize=bool(self.normalize))

    def check(self, model: Frontend) -> None:
        model.reader.require_tokenizer()
        self._embedder(model)

    def width(self, model: Frontend) -> int:
        return self._embedder(model).width

    def describe_cut(self, model: Frontend) -> str:
        return f"a text that was cut to the model's max_seq_length of {self._embedder(model).max_tokens}"

    def _tokenize(self, model: Frontend, texts: Sequence[str], what: str) -> list[Ids | PentodeError]:
        embedder = self._embedder(model)
        return model.reader.each([*map(embedder.text, texts)], what, embedder.max_tokens)

    def _compute(self, model: Frontend, rows: Sequence[Tokenized]) -> Sequence[list[Any] | Exception]:
        sources = [row.ids[0] for row in rows]
        vectors, errors = model.embed(sources, self._embedder(model), keeps_going=True)
        values = (
            Cut([x]) if isinstance(ids, Truncated) else [x]
            for ids, x in zip(sources, vectors.cpu().numpy(), strict=True)
        )
        return [errors.get(index, own) for index, own in enumerate(values)]

    def _embedder(self, model: Frontend) -> Embedder:
        return model.embedder.with_options(self.pooling, self.normalize)

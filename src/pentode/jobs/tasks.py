"""What a job asks of the model. Each task has three steps, so that the outer two can run beside the model."""

import hashlib
import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from pentode.backends.select import backend_for, resolve_device
from pentode.core.errors import ArgumentError, ModelError, PentodeError, first_line
from pentode.core.facts import dtype_name
from pentode.files.pages import page_out
from pentode.files.stored import Float8, data_of
from pentode.formats import FORMATS, named_format
from pentode.generation.batch import require_number
from pentode.generation.options import Options
from pentode.model.load import load, resolve_dtype
from pentode.model.model import Model
from pentode.model.opening import open_checkpoint

Ids = list[int]
Kind = Literal["text", "number", "vector"]
_PADDED_TOKENS = 2**14  # in one call of encode
_TOO_MANY_FOR_CHANCE = 16  # rows that all fail. A job's last window may be two, and must not keep it from ending.


@dataclass(frozen=True)
class Loading:
    """The arguments of `load`."""

    source: str
    device: str | None = None
    quant: str | None = None
    dtype: str | None = None
    tokenizer: str | None = None

    def load(self) -> Model:
        return load(**asdict(self))

    def identity(self) -> dict[str, Any]:
        """What decides its answers, wherever its files lie."""
        checkpoint, tokenizer = open_checkpoint(self.source, self.tokenizer)
        summary = hashlib.sha256(json.dumps(asdict(checkpoint.config), sort_keys=True).encode())
        for name, stored in sorted(checkpoint.tensors.items()):
            data = data_of(stored).detach().contiguous()
            checksum = zlib.crc32(data.view(-1).view(torch.uint8).numpy().data)
            summary.update(f"{name} {checksum} {stored.scale if isinstance(stored, Float8) else 1}".encode())
            page_out(data)
        return {
            "the model": summary.hexdigest(),
            "the tokenizer": tokenizer and tokenizer.digest(),
            "--quant": self.quant and named_format(self.quant, FORMATS).name,
            "--dtype": dtype_name(resolve_dtype(self.dtype, backend_for(resolve_device(self.device)))),
        }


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
    """The values of a row with an answer that stopped at the limit of tokens."""


Outcome = list[Any] | Failure  # a value for each of the task's columns


class Task(ABC):
    name: str
    usual_column: str

    @abstractmethod
    def columns(self, name: str) -> dict[str, Kind]: ...

    def settings(self) -> dict[str, Any]:
        """Those that change the answers, by flag."""
        return {}

    def seeded(self, seed: int) -> "Task":
        """The same, with this seed unless it has one."""
        return self

    def check(self, model: Model) -> None:
        model._reader.require_tokenizer()
        model._network.require_decoder()

    def prepare(self, model: Model, requests: Sequence[Request]) -> list[Tokenized | Failure]:
        by_role = zip(*(request.texts for request in requests), strict=True)
        read = [model._reader.each(texts, "the target" if role else "the text") for role, texts in enumerate(by_role)]
        prepared: list[Tokenized | Failure] = []
        for request, *parts in zip(requests, *read, strict=True):
            error = next((part for part in parts if isinstance(part, PentodeError)), None)
            prepared.append(Failure(str(error)) if error else Tokenized(request.number, tuple(parts)))
        return prepared

    def run(self, model: Model, prepared: Sequence[Tokenized | Failure]) -> list[Outcome]:
        rows = [row for row in prepared if isinstance(row, Tokenized)]
        results = self._isolating(model, rows) if rows else []
        if (
            len(rows) >= _TOO_MANY_FOR_CHANCE
            and isinstance(results[0], Failure)
            and all(isinstance(x, Failure) for x in results)
        ):
            raise ModelError(results[0].reason)  # no row is to blame
        remaining = iter(results)
        return [row if isinstance(row, Failure) else next(remaining) for row in prepared]

    def finish(self, model: Model, outcomes: list[Outcome]) -> list[Outcome]:
        return outcomes

    @abstractmethod
    def _compute(self, model: Model, rows: Sequence[Tokenized]) -> list[list[Any]]: ...

    def _isolating(self, model: Model, rows: Sequence[Tokenized]) -> list[Outcome]:
        """Halves a batch until the rows that overflow, or do not fit, stand alone."""
        try:
            return list(self._compute(model, rows))
        except (ModelError, MemoryError, torch.OutOfMemoryError) as error:
            if len(rows) == 1:
                return [Failure(first_line(error))]
        half = len(rows) // 2
        return self._isolating(model, rows[:half]) + self._isolating(model, rows[half:])


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}_{number}" for number in range(1, count + 1)]


@dataclass(frozen=True)
class Generate(Task):
    options: Options
    details: bool = False

    name, usual_column = "generate", "output"

    def columns(self, name: str) -> dict[str, Kind]:
        extras: dict[str, Kind] = {"_score": "number", "_finish_reason": "text"} if self.details else {}
        parts: dict[str, Kind] = {"": "text", **extras}
        answers = _numbered(name, self.options.num_return_sequences)
        return {answer + suffix: kind for answer in answers for suffix, kind in parts.items()}

    def settings(self) -> dict[str, Any]:
        return {f"--{name.replace('_', '-')}": value for name, value in asdict(self.options).items()}

    def seeded(self, seed: int) -> "Generate":
        return replace(self, options=replace(self.options, seed=seed)) if self.options.seed is None else self

    def check(self, model: Model) -> None:
        super().check(model)
        self.options.rules(model._network.config)

    def _compute(self, model: Model, rows: Sequence[Tokenized]) -> list[list[Any]]:
        sources, numbers, each = [x.ids[0] for x in rows], [x.number for x in rows], self.options.num_return_sequences
        answers = model._generate(sources, self.options, numbers, decodes=False)
        return [answers[first : first + each] for first in range(0, len(answers), each)]

    def finish(self, model: Model, outcomes: list[Outcome]) -> list[Outcome]:
        ids = [answer.ids for answers in outcomes if isinstance(answers, list) for answer in answers]
        texts, kept = iter(model._reader.require_tokenizer().decode_many(ids)), 3 if self.details else 1
        return [
            (Cut if any(x.finish_reason == "length" for x in answers) else list)(
                [value for x in answers for value in (next(texts), x.score, x.finish_reason)[:kept]]
            )
            if isinstance(answers, list)
            else answers
            for answers in outcomes
        ]


@dataclass(frozen=True)
class Score(Task):
    targets: int

    name, usual_column = "score", "score"

    def columns(self, name: str) -> dict[str, Kind]:
        return dict.fromkeys(_numbered(name, self.targets), "number")

    def _compute(self, model: Model, rows: Sequence[Tokenized]) -> list[list[Any]]:
        targets = [target for row in rows for target in row.ids[1:]]
        by_token = torch.cat(model.score([row.ids[0] for row in rows for _ in range(self.targets)], targets))
        starts = np.cumsum([0, *map(len, targets[:-1])])
        sums: list[list[Any]] = np.add.reduceat(by_token.cpu().double().numpy(), starts).reshape(len(rows), -1).tolist()
        return sums


@dataclass(frozen=True)
class Encode(Task):
    pooling: str = "mean"
    normalize: bool = False

    name, usual_column = "encode", "embedding"

    def __post_init__(self) -> None:
        if self.pooling not in ("mean", "first"):
            raise ArgumentError(f"unknown pooling {self.pooling!r}: choose from mean, first")

    def columns(self, name: str) -> dict[str, Kind]:
        return {name: "vector"}

    def settings(self) -> dict[str, Any]:
        return {"--pooling": self.pooling, "--normalize": self.normalize}

    def check(self, model: Model) -> None:
        model._reader.require_tokenizer()

    def _compute(self, model: Model, rows: Sequence[Tokenized]) -> list[list[Any]]:
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index].ids[0]))  # for little padding
        vectors, first = np.empty((len(rows), width_of(model)), np.float32), 0
        while first < len(order):
            run = order[first : first + max(1, _PADDED_TOKENS // len(rows[order[first]].ids[0]))]
            vectors[run] = self._pooled(model, [rows[index].ids[0] for index in run]).cpu().numpy()
            first += len(run)
        require_number(float(vectors.sum()))
        return [[vector] for vector in vectors]

    def _pooled(self, model: Model, sources: list[Ids]) -> torch.Tensor:
        encoded = model.encode(sources)
        if self.pooling == "first":
            pooled = encoded[:, 0].float()
        else:
            lengths = torch.tensor([len(ids) for ids in sources], device=model.device)
            pooled = encoded.sum(1, dtype=torch.float32) / lengths[:, None]
        return torch.nn.functional.normalize(pooled) if self.normalize else pooled


def width_of(model: Model) -> int:
    return model._network.config.width

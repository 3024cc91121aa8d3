"""The tasks of `pentode score`, `pentode rank` and `pentode classify`."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from pentode.jobs.tasks.task import Kind, Request, Task, Values, numbered
from pentode.runtime import scoring
from pentode.runtime.frontend import Frontend
from pentode.runtime.inputs import Row, Truncated, first_error_or_all
from pentode.runtime.options import RANK_LABELS


@dataclass(frozen=True)
class Score(Task):
    targets: int

    name, usual_column = "score", "score"

    def columns(self, name: str) -> dict[str, Kind]:
        return dict.fromkeys(numbered(name, self.targets), "number")

    def check(self, model: Frontend) -> None:
        super().check(model)
        model.require_head()
        self._in_languages(model).reader.targets([Row("the target", "")])

    def _prepare(self, model: Frontend, inputs: list[Row], requests: Sequence[Request]) -> Iterator[Any]:
        targets = iter(model.reader.targets([Row("the target", text) for x in requests for text in x.texts[1:]]))
        for source in model.reader.sources(inputs):
            read = first_error_or_all([source, *islice(targets, self.targets)])
            yield read if isinstance(read, Exception) else (source, read[1:])

    def _run(self, model: Frontend, rows: list[scoring.Pair]) -> Iterator[Any]:
        for (source, targets), x in zip(rows, scoring.teacher_forced(model, rows, keeps_going=True), strict=True):
            is_truncated = isinstance(source.ids, Truncated)
            yield x if isinstance(x, Exception) else Values(scoring.target_sums(x, targets).tolist(), is_truncated)


@dataclass(frozen=True)
class _Judging(Task):
    labels: Sequence[str] | None = None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"--label": self.labels}

    def check(self, model: Frontend) -> None:
        super().check(model)
        self._judge(self._in_languages(model))

    def _prepare(self, model: Frontend, inputs: list[Row], requests: Sequence[Request]) -> Sequence[Any]:
        return self._judge(model).prepare(inputs)

    def _run(self, model: Frontend, rows: list[scoring.Prepared]) -> Iterator[Any]:
        judge = self._judge(model)
        for row, x in zip(rows, judge.run(rows, keeps_going=True), strict=True):
            yield x if isinstance(x, Exception) else Values(self._cells(judge.labels, x), row.is_truncated)

    @abstractmethod
    def _judge(self, model: Frontend) -> scoring.Judge: ...

    @abstractmethod
    def _cells(self, labels: Sequence[Any], numbers: np.ndarray) -> list[Any]: ...


@dataclass(frozen=True)
class Rank(_Judging):
    name, usual_column = "rank", "score"

    def columns(self, name: str) -> dict[str, Kind]:
        return {name: "number"}

    def _judge(self, model: Frontend) -> scoring.Judge:
        return scoring.ranker(model, RANK_LABELS if self.labels is None else self.labels)

    def _cells(self, labels: Sequence[Any], numbers: np.ndarray) -> list[Any]:
        return [float(numbers[0])]


@dataclass(frozen=True)
class Classify(_Judging):
    hypothesis_template: str | None = None
    details: bool = False

    name, usual_column = "classify", "label"

    def columns(self, name: str) -> dict[str, Kind]:
        details: dict[str, Kind] = {f"{name}_scores": "numbers"} if self.details else {}
        return {name: "text", f"{name}_score": "number", **details}

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"--hypothesis-template": self.hypothesis_template}

    def _judge(self, model: Frontend) -> scoring.Judge:
        return scoring.classifier(model, self.labels, self.hypothesis_template)

    def _cells(self, labels: Sequence[Any], numbers: np.ndarray) -> list[Any]:
        return [str(labels[int(numbers.argmax())]), float(numbers.max()), *[numbers.tolist()] * self.details]

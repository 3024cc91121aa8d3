"""A job's rows-to-answers step, for other engines to schedule."""

import hashlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from pentode.core.errors import ArgumentError, ArgumentTypeError, PentodeError, require_known
from pentode.jobs.columns import (
    Template,
    input_template,
    matching,
    prefix_template,
    rank_template,
    require_column,
    require_used,
    target_templates,
)
from pentode.jobs.loading import Loading
from pentode.jobs.tasks.encode import Encode
from pentode.jobs.tasks.generate import Generate
from pentode.jobs.tasks.scoring import Classify, Rank, Score
from pentode.jobs.tasks.task import Failure, Kind, Outcome, Request, Task
from pentode.jobs.writers.npy import matrix_of
from pentode.runtime.frontend import Frontend
from pentode.runtime.generation_config import require_settings
from pentode.runtime.option_kinds import texts
from pentode.runtime.options import INPUT_OPTIONS, RANK_TEMPLATE, checked_options

_KEYWORDS = {  # of each task, besides the options of inputs and of generation
    "generate": ("details", "logprobs", "skip_special_tokens", "prefix_column"),
    "score": ("target", "target_column", "target_template"),
    "rank": ("query", "query_column", "labels"),
    "classify": ("labels", "hypothesis_template", "details"),
    "encode": ("pooling", "normalize"),
}


class _Loaded(NamedTuple):
    loading: Loading
    versions: list[object]
    model: Frontend


class _LastLoaded:
    """Spark and Ray unpickle a new BatchMap for each task, so a process keeps the model that it loaded last."""

    def __init__(self) -> None:
        self._held: _Loaded | None = None
        self._lock = threading.Lock()

    def get(self, loading: Loading) -> _Loaded:
        with self._lock:
            versions = loading.versions()
            if not (self._held and (self._held.loading, self._held.versions) == (loading, versions)):
                self._held, opened = None, loading.open()
                self._held = _Loaded(loading, versions, loading.load(opened))
            return self._held


_last_loaded = _LastLoaded()


class BatchMap:
    """A picklable function from a batch of rows to the same rows with answers. It loads its model on first use.

    Args:
        source, device, quant, dtype, tokenizer, revision, adapter, generation_config: As for `load`.
        task: "generate", "score", "rank", "classify" or "encode".
        column, template, output_column: As the commands' flags.
        options: The command's own flags, such as `num_beams`, `target_column`, `query`, `labels` or `pooling`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        task: Literal["generate", "score", "rank", "classify", "encode"] = "generate",
        *,
        column: str | None = None,
        template: str | None = None,
        output_column: str | None = None,
        device: str | None = None,
        quant: str | None = None,
        dtype: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        generation_config: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if generation_config is not None:
            require_settings(generation_config)
            generation_config = dict(generation_config)
        self._loading = Loading(
            _name(source),
            device,
            quant,
            dtype,
            None if tokenizer is None else _name(tokenizer),
            revision,
            None if adapter is None else _name(adapter),
            generation_config,
        )
        self._task, self._templates = _task_of(task, column, template, options)
        require_used(column, self._templates)
        self._column = output_column or self._task.usual_column
        self._loaded: _Loaded | None = None

    def __call__(self, batch: Any, indices: Sequence[int] | None = None) -> Any:
        """Takes a mapping of columns, a pandas frame or an iterator of either, and returns the same kind.

        A row's index goes to `prefix_allowed_tokens_fn`, and with a seed decides its draws. With no `indices`, the
        function gets its place in the batch, and its text decides.
        """
        if isinstance(batch, Iterator):
            return map(self, batch)
        is_frame = hasattr(batch, "assign") and hasattr(batch, "columns")
        if not (is_frame or isinstance(batch, Mapping)):
            raise ArgumentTypeError(f"a batch must be a dict of columns or a pandas frame, not {type(batch).__name__}")
        model, task = self._ready()
        names, added = list(batch.keys()), [*task.columns(self._column), f"{self._column}_error"]
        if taken := set(names) & set(added):
            raise ArgumentError(f"the batch already has a column {min(taken)!r}: give another output_column")
        outcomes = self._outcomes(model, task, self._rows(batch, names), indices)
        answers = dict(zip(added, self._columns(model, task, outcomes), strict=True))
        if is_frame:
            return batch.assign(**{name: list(x) if x.ndim > 1 else x for name, x in answers.items()})
        if any(isinstance(batch[name], np.ndarray) for name in names):
            return {**batch, **answers}
        return {**batch, **{name: list(x) if x.ndim > 1 else x.tolist() for name, x in answers.items()}}

    def __getstate__(self) -> dict[str, Any]:
        """datasets reuses the results of a function that pickles alike, so a changed model must pickle apart."""
        versions = self._loading.versions()
        if self._loaded and self._loaded.versions != versions:
            self._loaded = None
        return self.__dict__ | {"_loaded": None, "_versions": versions}

    def _rows(self, batch: Any, names: list[str]) -> list[dict[str, Any]]:
        columns = {}
        for field in (field for template in self._templates for field in template.fields):
            require_column(field, names, "the batch")
            for name in matching(field, names):
                values = batch[name]
                if not isinstance(values := values.tolist() if hasattr(values, "tolist") else values, list | tuple):
                    raise ArgumentTypeError(f"{name!r} is one value, not a column: map with batched=True")
                columns[name] = values
        if len(set(map(len, columns.values()))) > 1:
            raise ArgumentError(f"the columns {', '.join(map(repr, columns))} must be equally long")
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def _outcomes(
        self, model: Frontend, task: Task, rows: list[dict[str, Any]], indices: Sequence[int] | None
    ) -> list[Outcome]:
        if indices is not None and len(indices) != len(rows):
            raise ArgumentError(f"there are {len(indices)} indices for {len(rows)} rows: give one for each")
        requests: list[Request | Failure] = []
        for place, row in enumerate(rows):
            try:
                texts = tuple(template.fill(row) for template in self._templates)
            except PentodeError as error:
                requests.append(Failure(str(error)))
            else:
                number = self._number_of(texts[0].whole, place) if indices is None else int(indices[place])
                requests.append(Request(number, texts))
        prepared = task.prepare(model, [request for request in requests if isinstance(request, Request)])
        outcomes = iter(task.finish(model, task.run(model, prepared)))
        return [request if isinstance(request, Failure) else next(outcomes) for request in requests]

    def _number_of(self, text: str, place: int) -> int:
        """Its place alone would give one row of every batch the same draws. With no seed, equal texts must differ."""
        arguments = self._task.arguments if isinstance(self._task, Generate) else {}
        if "prefix_allowed_tokens_fn" in arguments:
            return place
        is_seeded = arguments.get("seed") is not None
        return int.from_bytes(hashlib.shake_128(text.encode(errors="replace")).digest(7)) + (0 if is_seeded else place)

    def _columns(self, model: Frontend, task: Task, outcomes: list[Outcome]) -> Iterator[np.ndarray]:
        """With no None in them: engines take a column's type from its first batch."""
        for place, kind in enumerate(task.columns(self._column).values()):
            values = [None if isinstance(outcome, Failure) else outcome.cells[place] for outcome in outcomes]
            yield matrix_of(values, task.width(model)) if kind == "vector" else _column(values, kind)
        yield np.array([outcome.reason if isinstance(outcome, Failure) else "" for outcome in outcomes], object)

    def _ready(self) -> tuple[Frontend, Task]:
        loaded = self._loaded = self._loaded or _last_loaded.get(self._loading)
        task = self._task.resolved(loaded.model.assets)
        task.check(loaded.model)
        return loaded.model, task


def _task_of(
    name: str, column: str | None, template: str | None, options: dict[str, Any]
) -> tuple[Task, list[Template]]:
    if name not in _KEYWORDS:
        raise ArgumentError(f"unknown task {name!r}: choose from {', '.join(_KEYWORDS)}")
    own = {key: options.pop(key) for key in _KEYWORDS[name] if key in options}
    if name == "generate":
        prefix = prefix_template(own.pop("prefix_column", None))
        task = Generate(checked_options(options, _KEYWORDS[name]), has_prefix_column=bool(prefix), **own)
        return task, [input_template(column, template), *prefix]
    require_known(name, options, INPUT_OPTIONS, _KEYWORDS[name])
    if own.get("labels") is not None:
        own["labels"] = texts(2**20).check("labels", own["labels"])
    if name == "rank":
        prompt = rank_template(column, template or RANK_TEMPLATE, own.get("query"), own.get("query_column"))
        return Rank(own.get("labels"), **options), [prompt]
    if name == "score":
        targets = target_templates(column, **{key: _listed(value) for key, value in own.items()})
        return Score(len(targets), **options), [input_template(column, template), *targets]
    return (Classify if name == "classify" else Encode)(**own, **options), [input_template(column, template)]


def _column(values: list[Any], kind: Kind) -> np.ndarray:
    if kind in ("number", "flag"):
        return np.array(values, float if kind == "number" else bool)
    cells = (x or "" if kind == "text" else np.array(x or (), float) for x in values)  # even an empty array has a type
    return np.fromiter(cells, object, len(values))


def _name(given: object) -> str:
    if not isinstance(given, str | os.PathLike):
        raise ArgumentTypeError(f"a BatchMap is pickled, so it takes a hub id or a path, not a {type(given).__name__}")
    return os.fspath(given)


def _listed(value: str | Sequence[str] | None) -> Sequence[str]:
    return [value] if isinstance(value, str) else value or ()

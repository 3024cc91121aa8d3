"""Scoring, ranking and classifying, all by teacher forcing. Each distinct input is encoded once.

If a call `keeps_going`, an input's error takes the place of its result. Otherwise the first is raised.
"""

from collections.abc import Callable, Iterable, Sequence, Set
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.nn.functional import linear

from pentode.core.errors import ArgumentError, ArgumentTypeError, ModelError, PentodeError, some_of
from pentode.runtime.controls import by_ids
from pentode.runtime.engine.request import Ids, Score, Source, Started
from pentode.runtime.frontend import Frontend
from pentode.runtime.inputs import Row, Truncated, first_error_or_all, is_ids, rows_of, sound
from pentode.runtime.network import Classifier
from pentode.runtime.option_kinds import as_list
from pentode.runtime.template import frame_of

Pair = tuple[Source, Sequence[Ids]]  # an input and its targets


class Ranked(NamedTuple):
    """One document of a ranking."""

    index: int  # type: ignore[assignment]
    """Its place among the documents that were given."""
    score: float
    """The log-probability that it is relevant."""


def teacher_forced(
    frontend: Frontend,
    pairs: Sequence[Pair],
    wants: Literal["logprobs", "output"] = "logprobs",
    keeps_going: bool = False,
    progress: bool = False,
) -> list[Any]:
    """For each pair, what `Score` gives."""
    items: dict[object, tuple[Source, list[Ids]]] = {}
    places, rows, started = [], dict[object, int](), frontend.reader.languages.started
    for source, targets in pairs:
        key = tuple(source.ids), source.visible and tuple(source.visible)
        _, own = items.setdefault(key, (source, []))
        if wants == "output":  # whose target is its source
            own[:], place = targets, slice(None)
        else:
            own += map(started, targets)
            place = slice(start := rows.get(key, 0), start + sum(map(len, targets)))
            rows[key] = place.stop
        places.append((key, place))
    with frontend.showing(progress, len(items)) as advance:
        results = dict(
            zip(items, frontend.run([Score(*x, wants) for x in items.values()], keeps_going, advance), strict=True)
        )
    return [x if isinstance(x := results[key], Exception) else x[place] for key, place in places]


def target_sums(logprobs: np.ndarray, targets: Sequence[Ids]) -> np.ndarray:
    return np.add.reduceat(logprobs.astype(np.float64), np.cumsum([0, *map(len, targets[:-1])]))


class Prepared(NamedTuple):
    pairs: list[Pair]
    is_truncated: bool


class Judge:
    """From each input to a row of numbers: the pairs that the engine is to score, and what to make of their results."""

    def __init__(
        self,
        frontend: Frontend,
        labels: Sequence[Any],
        pairs_of: Callable[[Row, Source], list[Pair]],
        conclude: Callable[[list[np.ndarray]], np.ndarray],
        wants: Literal["logprobs", "output"] = "logprobs",
        spare_tokens: int = 0,
    ) -> None:
        """`spare_tokens` of an input's limit are kept for what `pairs_of` adds to it."""
        self._frontend, self.labels, self._pairs_of, self._conclude = frontend, labels, pairs_of, conclude
        self._wants, self._spare_tokens = wants, spare_tokens

    def prepare(self, rows: Sequence[Row]) -> list[Prepared | PentodeError]:
        if any(row.max_tokens and row.max_tokens <= self._spare_tokens + 1 for row in rows if self._spare_tokens):
            raise ArgumentError(f"max_input_tokens leaves no room beside a hypothesis of {self._spare_tokens} tokens")
        rows = [row._replace(max_tokens=row.max_tokens and row.max_tokens - self._spare_tokens) for row in rows]
        prepared: list[Prepared | PentodeError] = []
        for row, source in zip(rows, self._frontend.reader.sources(rows), strict=True):
            try:
                (source,) = sound([source])
                prepared.append(Prepared(self._pairs_of(row, source), isinstance(source.ids, Truncated)))
            except PentodeError as error:
                prepared.append(error if error is source else ArgumentError(f"{row.name} {error}"))
        return prepared

    def run(self, prepared: Sequence[Prepared], keeps_going: bool = False, progress: bool = False) -> list[Any]:
        pairs = [pair for own in prepared for pair in own.pairs]
        results = iter(teacher_forced(self._frontend, pairs, self._wants, keeps_going, progress))
        by_input = ([*islice(results, len(own.pairs))] for own in prepared)
        return [x if isinstance(x, Exception) else self._conclude(x) for x in map(first_error_or_all, by_input)]


def ranker(frontend: Frontend, labels: object) -> Judge:
    """It gives one number: the log-softmax of the first label, over the labels' first tokens."""
    frontend.require_head()
    names, sequences = _read_labels(frontend, labels)
    tokenizer = frontend.reader.tokenizer
    targets = [ids[tokenizer.framing(ids)[0] if tokenizer else 0 :][:1] for ids in sequences]
    if len(targets) < 2 or len(set(targets)) < len(targets):
        raise ArgumentError("rank needs two labels or more, which start with different tokens")
    for name, ids in zip(names, targets, strict=True):
        if tokenizer and isinstance(name, str) and not tokenizer.decode(ids, skip_special_tokens=False).strip():
            raise ArgumentError(f"the label {name!r} starts with a token that is only a space: give another, or ids")
    first = frontend.reader.languages.first  # which an answer has before its own words
    led, words = [(*first, *ids) for ids in targets], slice(len(first), None, len(first) + 1)
    return Judge(frontend, names[:1], lambda _, source: [(source, led)], lambda own: _log_softmax(own[0][words])[:1])


def ranked(scores: Iterable[np.ndarray]) -> list[Ranked]:
    """From a ranker's results, best first."""
    return sorted((Ranked(index, float(score)) for index, (score,) in enumerate(scores)), key=lambda x: -x.score)


def classifier(frontend: Frontend, labels: object, hypothesis_template: str | None) -> Judge:
    """It gives each label's probability."""
    head = frontend.network.classifier
    if hypothesis_template is not None and (head is None or labels is None):
        raise ArgumentError("hypothesis_template is for an NLI head with labels: put this model's prompt in its inputs")
    if head is not None:
        return _by_head(frontend, head) if labels is None else _zero_shot(frontend, head, labels, hypothesis_template)
    frontend.require_head()
    if labels is None:
        raise ArgumentError("this model has no classification head, so classify needs labels")
    names, targets = _read_labels(frontend, labels)
    return Judge(
        frontend,
        names,
        lambda _, source: [(source, targets)],
        lambda own: np.exp(_log_softmax(target_sums(own[0], targets))),
    )


def _by_head(frontend: Frontend, head: Classifier) -> Judge:
    """With the function that transformers' pipeline would apply."""

    def conclude(outputs: list[np.ndarray]) -> np.ndarray:
        (logits,) = _logits(head, outputs)
        if head.problem_type == "regression":
            return np.asarray(logits)
        is_binary = head.problem_type == "multi_label_classification" or len(logits) == 1
        return np.asarray(np.exp(-np.logaddexp(0, -logits) if is_binary else _log_softmax(logits)))

    return Judge(frontend, head.labels, lambda _, source: [_up_to_end(frontend, source)], conclude, "output")


def _zero_shot(frontend: Frontend, head: Classifier, labels: object, template: str | None) -> Judge:
    """As transformers' pipeline: labels compete on entailment, and a lone one is set against contradiction."""
    entailments = [index for index, name in enumerate(head.labels) if name.lower().startswith("entail")]
    if not entailments:
        raise ArgumentError(f"this model's head has its own labels ({some_of(head.labels)}): give classify none")
    names, frame = _listed_labels(labels), frame_of("This example is {}." if template is None else template)
    if not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError("the labels of an NLI head must be texts")
    reader, texts = frontend.reader, [name.join(frame) for name in names]
    tokenizer = reader.languages.for_sources
    framed = [tuple(source.ids) for source in sound(reader.sources(rows_of(texts, "label")))]
    by_ids(tokenizer, texts, framed, "labels")
    separator, (start, end) = tokenizer.separator(), tokenizer.framing(framed[0])
    hypotheses = [[*separator, *ids[start:]] for ids in framed]  # each takes the place of the input's end tokens
    longest, most = max(map(len, hypotheses)), frontend.network.config.max_tokens
    entailment, contradiction = entailments[0], -1 if entailments[0] == 0 else 0

    def pairs_of(row: Row, source: Source) -> list[Pair]:
        if len(source.ids) - end + longest > most:
            raise ArgumentError(f"has over {most} tokens with a hypothesis: cut it with max_input_tokens={most}")
        premises = dict.fromkeys(map(len, hypotheses), source)
        if row.max_tokens and isinstance(source.ids, Truncated):  # a shorter hypothesis leaves room for more of it
            rows = [row._replace(max_tokens=row.max_tokens + longest - length) for length in premises]
            premises = dict(zip(premises, sound(reader.sources(rows)), strict=True))
        return [_up_to_end(frontend, joined(premises[len(ids)], ids)) for ids in hypotheses]

    def joined(premise: Source, hypothesis: list[int]) -> Source:
        kept = len(premise.ids) - tokenizer.framing(premise.ids)[1]
        visible = premise.visible and [*premise.visible[:kept], *[True] * len(hypothesis)]
        return Source([*premise.ids[:kept], *hypothesis], visible)

    def conclude(outputs: list[np.ndarray]) -> np.ndarray:
        logits = _logits(head, outputs)
        rivals = logits[:, entailment] if len(names) > 1 else logits[0, [entailment, contradiction]]
        return np.asarray(np.exp(_log_softmax(rivals))[: len(names)])

    return Judge(frontend, names, pairs_of, conclude, "output", longest - end)


def _up_to_end(frontend: Frontend, source: Source) -> Pair:
    """A head reads the decoder's output at the input's last end token, with the input as the target."""
    ids, ends = source.ids, frontend.network.config.end_tokens
    if (last := next((place for place in reversed(range(len(ids))) if ids[place] in ends), None)) is None:
        raise ArgumentError("has no end token, which is where a classification head reads it")
    target = ids[: last + 1]
    return source, [Started(target, ids[-1]) if frontend.network.config.wraps_labels else target]


def _logits(head: Classifier, outputs: list[np.ndarray]) -> np.ndarray:
    logits: np.ndarray = linear(
        linear(torch.from_numpy(np.stack(outputs)).double(), *head.dense).tanh(), *head.output
    ).numpy()
    if not np.isfinite(logits).all():
        raise ModelError("the classification head produced NaN: its weights are damaged")
    return logits


def _listed_labels(labels: object) -> list[Any]:
    names = None if isinstance(labels, Set) else as_list(labels)
    if names is None or is_ids(names):
        raise ArgumentTypeError(f"labels must be a list of strings or of id lists, not {labels!r:.60}")
    if not names:
        raise ArgumentError("labels is empty: give at least one")
    return names


def _read_labels(frontend: Frontend, labels: object) -> tuple[list[Any], list[tuple[int, ...]]]:
    names = _listed_labels(labels)
    sequences = [tuple(ids) for ids in sound(frontend.reader.targets(rows_of(names, "label")))]
    if all(isinstance(name, str) for name in names):
        by_ids(frontend.reader.languages.for_targets, names, sequences, "labels")
    return names, sequences


def _log_softmax(scores: Iterable[float]) -> np.ndarray:
    values = np.asarray(scores, np.float64)
    return np.asarray(values - np.logaddexp.reduce(values))

"""One greedy sequence, one sample, or the beams of one search: its tables going in, and its answers coming out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pentode.core.errors import ArgumentError
from pentode.ir.slots import Field
from pentode.ir.tables import token_list
from pentode.runtime.engine.kv_cache import Span
from pentode.runtime.engine.request import Answer, Generate, Request, Written
from pentode.runtime.engine.snapshot import Snapshot


@dataclass(eq=False, slots=True)
class SequenceGroup:
    request: Request
    index: int  # of its item in the request
    number: int  # among its item's groups
    item: Generate
    shared: Span  # with its item's other groups: the source's rows of the KV cache, and then the prefix's
    own: Span  # a row for each beam at the first position after the prefix, then at the second, and so on
    may_draft: bool = False
    place: int = -1
    tables: Mapping[Field, np.ndarray] = field(init=False)
    asked_at: int = -1  # the last position that its callback was asked about
    allowed: Sequence[np.ndarray] = ()  # what that last gave, for each beam

    def __post_init__(self) -> None:
        params, ids = self.item.params, self.item.source.ids
        self.tables = params.tables
        if params.encoder_no_repeat_ngram_size or self.may_draft:
            self.tables = {**self.tables, Field.SOURCE_IDS: token_list(ids)}
        if params.encoder_repetition_penalty != 1:
            self.tables = {**self.tables, Field.SOURCE_TOKENS: token_list(set(ids))}

    def histories(self, seen: Snapshot, place: int) -> list[list[int] | None]:
        beams = zip(seen.history[place, :, : seen.positions[place] + 1], seen.running_scores[place], strict=True)
        return [ids.tolist() if score > -math.inf else None for ids, score in beams]

    def written(self, seen: Snapshot, place: int, beam: int = 0) -> Written:
        first, end = len(self.item.prefix) + 1, seen.lengths.item(place, beam) + 1
        return Written(seen.tokens[place, beam, 1:end].tolist(), seen.logprobs[place, beam, first:end].tolist())

    def outcome(self, seen: Snapshot, place: int) -> list[Answer] | Exception:
        """Best first, without the log-probabilities of the prefix."""
        item, scores = self.item, seen.scores[place].tolist()
        best = sorted(range(item.beams), key=scores.__getitem__, reverse=True)[: item.answers]
        if scores[best[-1]] == -math.inf:
            return _too_few(item.beams - scores.count(-math.inf), item.answers)
        answers = []
        for beam in best:
            ids, logprobs = self.written(seen, place, beam)
            is_cut = len(logprobs) == item.params.max_new_tokens and not self._ends_freely(ids[-1])
            answers.append(Answer(ids, logprobs, scores[beam], is_cut))
        return answers

    def with_prefix(self, answers: list[Answer], logprobs: list[float]) -> list[Answer]:
        """As in transformers, a beam's score leaves the prefix out."""
        if not logprobs:
            return answers
        gain = sum(logprobs) if self.item.beams == 1 else 0.0
        return [x._replace(logprobs=logprobs + x.logprobs, score=x.score + gain) for x in answers]

    def _ends_freely(self, token: int) -> bool:
        return token in self.tables[Field.END_TOKENS][1:].tolist() and Field.FORCED_LAST not in self.tables


def _too_few(found: int, wanted: int) -> ArgumentError:
    if found:
        return ArgumentError(f"the options allow only {found} of the {wanted} answers: lower num_return_sequences")
    return ArgumentError("the options ban every token at some step, so there is no answer: ban fewer")

"""The buffers and the two programs that decode one batch: read the sources once, then step every slot."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pentode.backends.plan import Advance, AdvanceBeams, Nominate, Spans, Step
from pentode.backends.slots import ChoiceRules, Field, Hypotheses, Nominees, Slots
from pentode.core.errors import ModelError
from pentode.t5.network import Network, Tokens
from pentode.t5.passes import Ids, packed_ids, span_table

# All beams start alike, so only the first may have heirs. As in transformers, the others are merely hopeless.
_HOPELESS = -1e9


@dataclass(frozen=True)
class Search:
    """One greedy run, one sample, or one group of beams."""

    source: int  # an index into the batch's sources
    min_tokens: int
    max_tokens: int
    random_keys: tuple[int, ...]  # one for each beam


@dataclass(frozen=True)
class Answer:
    ids: list[int]
    score: float


@dataclass(frozen=True)
class Shape:
    """All that a batch's plans depend on. Batches of one shape can take turns in the same buffers."""

    searches: int
    capacity: int
    source_rows: int
    longest_source: int
    rules: ChoiceRules

    @property
    def slots(self) -> int:
        return self.searches * self.rules.num_beams

    def nbytes(self, network: Network) -> int:
        """An estimate, from the buffers that dominate."""
        slot = self.capacity * network.key_value_bytes + 8 * network.config.vocabulary
        return self.slots * slot + self.source_rows * (network.key_value_bytes + network.activation_bytes)


class Batch:
    def __init__(self, network: Network, shape: Shape) -> None:
        self.shape, self._network = shape, network
        backend, rules, count = network.backend, shape.rules, shape.slots

        def floats(*sizes: int) -> Tensor:
            return backend.empty(*sizes, dtype=torch.float32)

        def integers(*sizes: int) -> Tensor:
            return backend.empty(*sizes, dtype=torch.int32)

        self._source = Tokens(integers(shape.source_rows), Spans(integers(shape.searches, 2), shape.longest_source))
        self._slots = Slots(
            state=integers(count, len(Field)),
            scores=floats(count),
            history=integers(count, shape.capacity + 1),
            lineage=integers(count, shape.capacity),
        )
        nominees = Nominees(
            integers(count, rules.nominees), floats(count, rules.nominees), floats(count, rules.nominees)
        )
        self._finished: Hypotheses | None = None
        advance: Step = Advance(nominees, self._slots, rules)
        if rules.num_beams > 1:
            lengths = np.arange(shape.capacity + 1).clip(1)
            divisors = torch.from_numpy((lengths**rules.length_penalty).astype(np.float32)).to(backend.device)
            self._finished = Hypotheses(integers(count, shape.capacity + 1), integers(count), floats(count), divisors)
            advance = AdvanceBeams(nominees, self._slots, rules, self._finished)

        memories = network.key_value_buffers(shape.source_rows)
        caches = network.key_value_buffers(count * shape.capacity)
        logits, scratch = (floats(count, network.config.vocabulary) for _ in range(2))
        self._memorize = backend.compile(network.memorize(self._source, memories))
        step = network.step(self._slots, caches, memories, logits)
        self._step = backend.compile([*step, Nominate(logits, scratch, self._slots, rules, nominees), advance])

    def run(self, sources: Sequence[Ids], searches: Sequence[Search]) -> list[list[Answer]]:
        """The answers of each search, best first."""
        self._start(sources, searches)
        deque(self._decode(searches, watching=[]), maxlen=0)
        return self._answers()[: len(searches)]

    def stream(self, source: Ids, search: Search) -> Iterator[list[int]]:
        """The ids so far of one search with one beam, as they grow."""
        self._start([source], [search])
        for state, history, scores in self._decode([search], watching=[self._slots.history, self._slots.scores]):
            yield _answer(history[0], int(state[0, Field.POSITION]), float(scores[0])).ids
        self._network.backend.look(self._slots.state)()  # steps may still be queued, and the next user may not wait

    def _start(self, sources: Sequence[Ids], searches: Sequence[Search]) -> None:
        shape, slots, beams = self.shape, self._slots, self.shape.rules.num_beams
        spans = span_table(sources, shape.searches).numpy()
        state = np.zeros((shape.searches, beams, len(Field)), np.int32)
        state[..., Field.TOKEN] = self._network.config.start_token
        state[len(searches) :, :, Field.DONE] = 1
        for group, search in zip(state, searches, strict=False):
            group[:, [Field.SOURCE_START, Field.SOURCE_LENGTH]] = spans[search.source]
            group[:, [Field.MIN_TOKENS, Field.MAX_TOKENS]] = search.min_tokens, search.max_tokens
            group[:, Field.RANDOM_KEY] = search.random_keys
        every_slot = np.arange(shape.slots, dtype=np.int32)

        self._source.ids.copy_(packed_ids(sources, shape.source_rows))
        _upload(self._source.spans.table, spans)
        _upload(slots.state, state.reshape(shape.slots, -1))
        _upload(slots.scores, np.where(every_slot % beams, _HOPELESS, 0).astype(np.float32))
        _upload(slots.lineage, every_slot[:, None].repeat(shape.capacity, 1))
        slots.history[:, 0] = self._network.config.start_token
        if self._finished:
            self._finished.scores.fill_(-math.inf)
            self._finished.lengths.zero_()
        self._memorize()

    def _decode(self, searches: Sequence[Search], watching: list[Tensor]) -> Iterator[list[Tensor]]:
        """Step until every slot is done, yielding host copies of the slots' state and of `watching`.

        The host acts on a look only once later steps are queued behind it, so the device never waits for the host.
        """
        backend = self._network.backend
        looks: deque[list[Callable[[], Tensor]]] = deque()
        steps_left = max(search.max_tokens for search in searches)
        while looks or steps_left:
            if steps_left:
                for _ in range(burst := min(backend.steps_per_look, steps_left)):
                    self._step()
                steps_left -= burst
                looks.append([backend.look(tensor) for tensor in (self._slots.state, *watching)])
            if len(looks) > backend.looks_in_flight or not steps_left:
                seen = [wait() for wait in looks.popleft()]
                yield seen
                if seen[0].numpy()[:, Field.DONE].all():
                    return

    def _answers(self) -> list[list[Answer]]:
        slots, finished, beams = self._slots, self._finished, self.shape.rules.num_beams
        tokens, lengths, scores = (
            (finished.tokens, finished.lengths, finished.scores)
            if finished
            else (slots.history, slots.state[:, Field.POSITION], slots.scores)
        )
        require_number(float(slots.scores.amax()))
        answers = [_answer(*row) for row in zip(tokens.cpu(), lengths.tolist(), scores.tolist(), strict=True)]
        return [sorted(answers[i : i + beams], key=lambda a: -a.score) for i in range(0, len(answers), beams)]


def _upload(buffer: Tensor, values: np.ndarray) -> None:
    buffer.copy_(torch.from_numpy(values))


def _answer(history: Tensor, length: int, score: float) -> Answer:
    require_number(score)
    return Answer(history[1 : length + 1].tolist(), score)


def require_number(score: float) -> None:
    if math.isnan(score):
        raise ModelError("the model produced NaN: its weights are damaged, or need dtype bfloat16 or float32")

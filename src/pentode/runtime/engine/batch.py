"""The buffers and programs that decode. A place is one search's slots, and searches come and go as others run on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Program
from pentode.ir.plan import Advance, AdvanceBeams, Sample, Step
from pentode.ir.slots import Candidates, Field, Hypotheses, Slots, candidate_count
from pentode.runtime.engine.options import Rules
from pentode.runtime.models.t5.network import Network
from pentode.runtime.models.t5.passes import MemoryPass, MemoryShape, require_number

Buffers = TypeVar("Buffers", Slots, Candidates, Hypotheses)

# All beams start alike, so only the first may have heirs. As in transformers, the others are merely hopeless.
_HOPELESS = -1e9


@dataclass(frozen=True)
class Search:
    """One greedy run, one sample, or one group of beams."""

    source: int  # an index into the call's sources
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

    places: int
    capacity: int
    source_rows: int
    rules: Rules
    direct: MemoryShape | None = None  # if all its sources are encoded at once, straight into its memories

    @property
    def slots(self) -> int:
        return self.places * self.rules.num_beams

    def nbytes(self, network: Network) -> int:
        """An estimate, from the buffers that dominate."""
        slot = self.capacity * network.key_value_bytes + 8 * network.config.vocabulary
        source_row = network.key_value_bytes + (network.activation_bytes if self.direct else 0)
        return self.slots * slot + self.source_rows * source_row


class Batch:
    """Its methods queue work and wait for none. What `look` and `collect` return is called to wait for their copies."""

    def __init__(self, network: Network, shape: Shape) -> None:
        self.shape, self._network, self._beams = shape, network, shape.rules.num_beams
        backend, rules, count = network.backend, shape.rules, shape.slots

        def floats(*sizes: int) -> Tensor:
            return backend.empty(count, *sizes, dtype=torch.float32)

        def integers(*sizes: int) -> Tensor:
            return backend.empty(count, *sizes, dtype=torch.int32)

        end_tokens = torch.tensor([network.config.end_tokens] * count, dtype=torch.int32, device=backend.device)
        history, cache_indirection = integers(shape.capacity + 1), integers(shape.capacity)
        self._slots = Slots(integers(len(Field)), floats(), history, cache_indirection, end_tokens)
        self._slots.history[:, 0] = network.config.start_token
        self._slots.state.zero_()
        self._candidates = Candidates(
            integers(candidate_count(rules.num_beams, end_tokens.shape[1])),
            floats(candidate_count(rules.num_beams, end_tokens.shape[1])),
            floats(candidate_count(rules.num_beams, end_tokens.shape[1])),
        )
        self._finished: Hypotheses | None = None
        if rules.num_beams > 1:
            self._finished = Hypotheses(integers(shape.capacity + 1), integers(), floats())

        self.memories = network.key_value_buffers(shape.source_rows)
        self.memory_pass = MemoryPass(network, shape.direct, self.memories) if shape.direct else None
        self._caches = network.key_value_buffers(count * shape.capacity)
        self._logits, self._scratch = floats(network.config.vocabulary), floats(network.config.vocabulary)
        self._steps: dict[int, Program] = {}

    def clear(self) -> None:
        self._slots.state[:, Field.DONE] = 1

    def admit(self, places: Sequence[int], searches: Sequence[Search], spans: Sequence[tuple[int, int]]) -> None:
        """Each search's span is the first row of its source in the memories, and its length."""
        table = np.zeros((len(places), self._beams, len(Field) + 2), np.int32)
        table[..., Field.TOKEN] = self._network.config.start_token
        table[..., [Field.SOURCE_START, Field.SOURCE_LENGTH]] = np.array(spans)[:, None]
        table[..., Field.MIN_TOKENS : len(Field)] = self.shape.rules.params.fields()
        table[..., [Field.MIN_TOKENS, Field.MAX_TOKENS]] = [[(one.min_tokens, one.max_tokens)] for one in searches]
        table[..., Field.RANDOM_KEY] = [search.random_keys for search in searches]
        table[..., -2], table[:, 1:, -1] = self._slots_of(places), np.float32(_HOPELESS).view(np.int32)
        sent = self._network.backend.copy_to_device(table.reshape(-1, table.shape[2]))
        rows, slots = sent[:, -2].long(), self._slots
        slots.state.index_copy_(0, rows, sent[:, :-2])
        slots.scores.index_copy_(0, rows, sent[:, -1].view(torch.float32))
        slots.cache_indirection.index_copy_(0, rows, self._own_rows(sent[:, -2]))
        if self._finished:
            self._finished.scores.index_fill_(0, rows, -math.inf)
            self._finished.lengths.index_fill_(0, rows, 0)

    def move(self, origins: Sequence[int], places: Sequence[int]) -> None:
        """A search keeps the cache rows of its origin. So no origin may be used again."""
        sent = self._network.backend.copy_to_device(
            np.stack([self._slots_of(origins), self._slots_of(places)]).reshape(2, -1)
        )
        (old, new), slots, finished = sent.long(), self._slots, self._finished
        slots.cache_indirection[new] = slots.cache_indirection[old]
        hypotheses = (finished.tokens, finished.lengths, finished.scores) if finished else ()
        for buffer in (slots.state, slots.scores, slots.history, *hypotheses):
            buffer[new] = buffer[old]

    def step(self, places: int, times: int) -> None:
        """Advance the searches in the first so many places."""
        if places not in self._steps:
            self._steps[places] = self._compile(places * self._beams)
        for _ in range(times):
            self._steps[places]()

    def look(self) -> Callable[[], np.ndarray]:
        """The state of each place's first slot."""
        wait = self._network.backend.copy_to_host(self._slots.state)
        return lambda: wait().numpy()[:: self._beams]

    def collect(self) -> Callable[[int], list[Answer]]:
        """The answers of any place as they now stand, best first."""
        slots, finished, beams = self._slots, self._finished, self._beams
        own = (finished.tokens, finished.lengths, finished.scores) if finished else (slots.history, slots.state)
        waits = [self._network.backend.copy_to_host(buffer) for buffer in (slots.scores, *own)]
        copies: list[np.ndarray] = []

        def answers(place: int) -> list[Answer]:
            if not copies:
                copies.extend(wait().numpy() for wait in waits)
            running, tokens, *rest = (copy[place * beams : (place + 1) * beams] for copy in copies)
            lengths, scores = rest if finished else (rest[0][:, Field.POSITION], running)
            require_number(float(running.max()) + float(scores.max()))
            found = zip(tokens, lengths.tolist(), scores.tolist(), strict=True)
            return sorted((Answer(ids[1 : n + 1].tolist(), score) for ids, n, score in found), key=lambda a: -a.score)

        return answers

    def _own_rows(self, slots: Tensor) -> Tensor:
        capacity = self.shape.capacity
        return slots[:, None] * capacity + torch.arange(capacity, dtype=torch.int32, device=slots.device)

    def _slots_of(self, places: Sequence[int]) -> np.ndarray:
        return np.array(places, np.int32)[:, None] * self._beams + np.arange(self._beams, dtype=np.int32)

    def _compile(self, count: int) -> Program:
        slots, candidates, rules = _first(self._slots, count), _first(self._candidates, count), self.shape.rules
        advance: Step = Advance(candidates, slots)
        if self._finished:
            finished = _first(self._finished, count)
            advance = AdvanceBeams(candidates, slots, rules.num_beams, finished)
        logits, scratch = self._logits[:count], self._scratch[:count]
        step = self._network.step(slots, list(self._caches), list(self.memories), logits)
        return self._network.backend.compile(
            [*step, Sample(logits, scratch, slots, candidates, rules.params.do_sample), advance]
        )


def _first(buffers: Buffers, count: int) -> Buffers:
    return replace(buffers, **{name: buffer[:count] for name, buffer in vars(buffers).items()})

"""What callers ask of the engine. A request is one call, and has an item for each of its inputs."""

import hashlib
import struct
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from torch import Tensor

from pentode.core.errors import ModelError
from pentode.ir.slots import SamplingParams
from pentode.runtime.engine.callback import Callback

Ids = Sequence[int]


class Started(list[int]):
    """A target or a prefix that follows a start token of its own, as mBART-25's follow their language."""

    def __init__(self, ids: Ids, start: int) -> None:
        super().__init__(ids)
        self.start = start


def start_of(ids: Ids, usual: int) -> int:
    return ids.start if type(ids) is Started else usual


class Source(NamedTuple):
    """The encoder's input."""

    ids: Ids
    visible: Sequence[bool] | None = None  # nothing attends to a hidden token, but it keeps its position

    @property
    def visible_length(self) -> int:
        return len(self.ids) if self.visible is None else sum(self.visible)


class Answer(NamedTuple):
    ids: list[int]  # with the prefix
    logprobs: list[float]
    score: float
    is_cut: bool  # by the length limit


class Written(NamedTuple):
    """An answer so far."""

    ids: list[int]  # with the prefix
    logprobs: list[float]  # without it


NOTHING = Written([], [])


@dataclass(frozen=True, slots=True)
class Generate:
    """Its result is the answers of each of its sequence groups in turn, best first."""

    source: Source
    params: SamplingParams
    beams: int = 1
    groups: int = 1  # independent samples, which share the source's cross-attention KV cache
    answers: int = 1  # that each group gives
    seed: int = 0
    index: int = 0  # of the input. With the seed it decides the random draws, and its neighbours do not.
    part: int = 0  # of an input that was split
    prefix: Ids = ()
    callback: Callback | None = None  # if its parameters pause it

    def random_keys(self, group: int) -> tuple[int, ...]:
        name = f"{self.seed} {self.index} {group}" + f" {self.part}" * (self.part > 0)
        return struct.unpack(f"<{self.beams}i", hashlib.shake_128(name.encode()).digest(4 * self.beams))


@dataclass(frozen=True, slots=True)
class Encode:
    """Its result is None: the encoder's output is written to `out`."""

    source: Source
    out: Tensor  # [source length, width]


@dataclass(frozen=True, slots=True)
class Score:
    """Teacher forcing. Its source is encoded once, however many targets it has.

    Its result is an array of the log-probabilities of every target's tokens in turn. For a single target it may instead
    be a tensor of all its logits, or an array of the decoder's output at its last position.
    """

    source: Source
    targets: Sequence[Ids]
    wants: Literal["logprobs", "logits", "output"] = "logprobs"


Item = Generate | Encode | Score
Advance = Callable[[], object]  # called as each item ends


class _Condition(threading.Condition):
    """The standard one takes its lock in Python code, so Ctrl-C can leave it held, and the engine waiting for it."""

    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        except BaseException:
            if not self._is_owned():  # type: ignore[attr-defined]
                self.acquire()  # or leaving the block would raise a RuntimeError in place of the interrupt
            raise


class Request:
    """Its items are of one kind, with one number of beams and of end tokens. Cancelling its future aborts it."""

    def __init__(self, items: Sequence[Item], keeps_going: bool = False, advance: Advance | None = None) -> None:
        """If it `keeps_going`, an item's error is that item's result. Otherwise it is the whole request's."""
        self.items, self._keeps_going, self._advance = items, keeps_going, advance
        self.future: Future[list[Any]] = Future()
        self.future._condition = _Condition()
        self.results: dict[int, Any] = {}
        self.has_started = False  # its first pass
        self.first_token_time: float | None = None  # when the host learnt of it, by `time.monotonic`
        self.streamed: dict[tuple[int, int], Written] = {}  # by item and group. It is kept up only for listeners.
        self.listeners: list[Callable[[], object]] = []

    def finish(self, index: int, result: object) -> None:
        if isinstance(result, Exception) and not self._keeps_going:
            return self.fail(result)
        self.results[index] = result
        if self._advance:
            self._advance()
        self._tell_listeners()
        if len(self.results) == len(self.items):
            with suppress(InvalidStateError):  # it may have been cancelled just now
                self.future.set_result([self.results[index] for index in range(len(self.items))])
        return None

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)

    def stream(self, index: int, group: int, written: Written) -> None:
        """After a restart, a sequence first writes again what it had written."""
        ids, before = written.ids, self.streamed.get((index, group), NOTHING).ids
        shared = min(len(ids), len(before))
        if ids[:shared] != before[:shared]:
            self.fail(ModelError("the answer was restarted in another batch, and came out differently: ask again"))
        elif len(ids) > shared:
            self.streamed[index, group] = written
            self._tell_listeners()

    def _tell_listeners(self) -> None:
        for listener in self.listeners:
            listener()


def not_a_number() -> ModelError:
    return ModelError("the model produced NaN: its weights are damaged, or need dtype bfloat16 or float32")

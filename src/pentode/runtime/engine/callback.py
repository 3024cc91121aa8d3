"""A caller's `prefix_allowed_tokens_fn`. It runs on a thread of its own, while the engine steps other sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from threading import Lock, Thread

import numpy as np
import torch
from torch import Tensor

from pentode.core.errors import ArgumentError
from pentode.ir.tables import token_list

_NOTHING = token_list(())
_IDLE_SECONDS = 0.2  # after which its thread ends


@dataclass(eq=False, slots=True)
class Question:
    """Which tokens may come next in one sequence group."""

    index: int  # of its input
    histories: Sequence[Sequence[int] | None]  # for each beam, from the start token on; None if it is dead
    allowed: list[np.ndarray] | Exception | None = None  # for each beam, once it is answered
    is_withdrawn: bool = False


class Callback:
    """The function is called for one sequence at a time, in order, on a daemon that cannot hold up exit."""

    def __init__(self, function: Callable[[int, Tensor], Sequence[int]]) -> None:
        self._function, self._lock, self._is_serving = function, Lock(), False
        self._asked: SimpleQueue[tuple[Sequence[Question], Callable[[], None]]] = SimpleQueue()

    def ask(self, questions: Sequence[Question], notify: Callable[[], None]) -> None:
        with self._lock:
            try:
                if not self._is_serving:
                    Thread(target=self._serve, name="pentode-callback", daemon=True).start()
            except RuntimeError as error:  # the process may have no more threads
                for question in questions:
                    question.allowed = error
            else:
                self._is_serving = True
                self._asked.put((questions, notify))

    def _serve(self) -> None:
        while True:
            try:
                self._answer(*self._asked.get(timeout=_IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if self._asked.empty():
                        self._is_serving = False
                        return

    def _answer(self, questions: Sequence[Question], notify: Callable[[], None]) -> None:
        for question in questions:
            try:
                question.allowed = [
                    _NOTHING if ids is None else token_list(self._function(question.index, torch.tensor(ids)))
                    for ids in question.histories
                    if not question.is_withdrawn
                ]
            except Exception as error:
                question.allowed = error
            except BaseException as error:
                question.allowed = ArgumentError(f"prefix_allowed_tokens_fn raised {error!r}")
        notify()

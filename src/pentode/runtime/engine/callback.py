"""A caller's `prefix_allowed_tokens_fn`. It runs on a thread of its own, while the engine steps other sequences."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pentode.core.errors import ArgumentError
from pentode.ir.tables import token_list

_NOTHING = token_list(())


@dataclass(eq=False, slots=True)
class Question:
    """Which tokens may come next in one sequence group."""

    index: int  # of its input
    histories: Sequence[Sequence[int] | None]  # for each beam, from the start token on; None if it is dead
    allowed: list[np.ndarray] | Exception | None = None  # for each beam, once it is answered
    is_withdrawn: bool = False


class Callback:
    """The function is called for one sequence at a time, in order. Its thread ends when this is dropped."""

    def __init__(self, function: Callable[[int, Tensor], Sequence[int]]) -> None:
        self._function, self._thread = function, ThreadPoolExecutor(1, "pentode-callback")

    def ask(self, questions: Sequence[Question], notify: Callable[[], None]) -> None:
        self._thread.submit(self._answer, questions, notify)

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

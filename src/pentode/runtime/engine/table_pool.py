"""The tables of a batch's logits processors, in one buffer on the device. Requests that share a table share its copy.

Tables are appended and never freed. When the buffer is full, it is filled afresh with those that are still in use.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Backend
from pentode.core.sizes import next_power_of_two

_FEWEST_WORDS = 2**16
_EMPTY = 2  # zeros at its start


class TablePool:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.buffer, self._used = self._new_buffer(_FEWEST_WORDS), _EMPTY
        self._held: dict[int, tuple[int, np.ndarray]] = {}  # by each table's id, which holding it keeps unique

    def offset(self, table: np.ndarray) -> int:
        return self._held[id(table)][0]

    def add(self, tables: Iterable[np.ndarray]) -> bool:
        """Whether there was room for them."""
        new = {id(table): table for table in tables if id(table) not in self._held}
        if (end := self._used + sum(map(len, new.values()))) > len(self.buffer):
            return False
        if new:
            self.buffer[self._used : end] = self._backend.copy_to_device(np.concatenate([*new.values()]))
        for key, table in new.items():
            self._held[key], self._used = (self._used, table), self._used + len(table)
        return True

    def refill(self, tables: Iterable[np.ndarray]) -> None:
        """With these alone. Unless that leaves half of it free, the buffer is replaced."""
        kept = {id(table): table for table in tables}.values()
        self._held, self._used = {}, _EMPTY
        if (words := 2 * sum(map(len, kept), _EMPTY)) > len(self.buffer):
            self.buffer = self._new_buffer(next_power_of_two(words))
        self.add(kept)

    def _new_buffer(self, words: int) -> Tensor:
        (buffer := self._backend.empty(words, dtype=torch.int32))[:_EMPTY].zero_()
        return buffer

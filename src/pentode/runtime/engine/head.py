"""The log-probabilities of given tokens, from the decoder's states. Only a slab of rows has logits at one time."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Program
from pentode.runtime.network import Network

_MOST_ROWS = 512  # in a slab


class SlabHead:
    def __init__(self, network: Network, most_rows: int) -> None:
        self._network, self._backend, self._most_rows = network, network.backend, min(most_rows, _MOST_ROWS)
        self.release()

    @property
    def nbytes(self) -> int:
        return 2 * self._logits.nbytes

    def release(self) -> None:
        self._allocate(0)

    def logprobs(self, states: Tensor, rows: np.ndarray, tokens: np.ndarray) -> Callable[[], np.ndarray]:
        """Of each token, as its row of the states predicts it. Calling the result waits for them."""
        height, order = self._most_rows, rows.argsort(kind="stable")
        rows, tokens = rows[order], tokens[order]
        places = self._backend.copy_to_device(rows % height * self._network.config.vocabulary + tokens)
        chosen = self._backend.empty(len(rows), dtype=torch.float32)
        for first in np.unique(rows // height) * height:
            start, end = rows.searchsorted([first, first + height])
            slab = self._log_softmax(states[first : rows[end - 1] + 1])
            torch.index_select(slab.flatten(), 0, places[start:end], out=chosen[start:end])
        wait = self._backend.copy_to_host(chosen)
        return cache(lambda: wait().numpy()[order.argsort()])

    def _allocate(self, rows: int) -> None:
        config, empty = self._network.config, self._backend.empty
        self._states = empty(rows, config.width)
        self._logits, self._logprobs = empty(rows, config.vocabulary), empty(rows, config.vocabulary)
        self._programs: dict[int, Program] = {}

    def _log_softmax(self, states: Tensor) -> Tensor:
        count, rows = len(states), self._backend.bucket(len(states))
        if rows > len(self._states):
            self._allocate(rows)
        if rows not in self._programs:
            self._programs[rows] = self._backend.compile(self._network.head(self._states[:rows], self._logits[:rows]))
        self._states[:count] = states
        self._programs[rows]()
        return torch.log_softmax(self._logits[:count], 1, out=self._logprobs[:count])

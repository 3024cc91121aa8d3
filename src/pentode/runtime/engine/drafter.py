"""A batch's speculative steps: the buffers of its forks, and a program for each number of them."""

import torch
from torch import Tensor

from pentode.backends.base import DraftingBackend, Program
from pentode.ir.drafts import Accept, Draft
from pentode.ir.plan import Sample
from pentode.ir.slots import Candidates, Slots, first_rows
from pentode.runtime.engine.needs import Needs
from pentode.runtime.network import Network


class Drafter:
    def __init__(self, network: Network, backend: DraftingBackend) -> None:
        self._network, self._backend, self.most_forks = network, backend, backend.most_forks
        self._owners, self._counts = (backend.empty(size, dtype=torch.int32) for size in (self.most_forks, 2))
        self._logits, self._scratch = backend.empty(2, self.most_forks, network.config.vocabulary)
        self.forget_programs()

    @classmethod
    def of(cls, network: Network) -> "Drafter | None":
        backend, can_copy = network.backend, network.config.source_vocabulary == network.config.vocabulary
        if can_copy and isinstance(backend, DraftingBackend) and backend.most_forks:
            return cls(network, backend)
        return None

    def forget_programs(self) -> None:
        """They hold the slots, the tables and the KV cache that they were compiled for."""
        self._draft: Program | None = None
        self._checks: dict[tuple[int, Needs], Program] = {}

    def step(self, slots: Slots, tables: Tensor, needs: Needs, kv_cache: Tensor) -> int:
        """Returns the number of tokens that were drafted. If there are none, it leaves the slots as they are."""
        if self._draft is None:
            self._forks = Slots(*(self._rows_like(buffer) for buffer in vars(slots).values()))
            self._draft = self._backend.compile([Draft(slots, tables, self._forks, self._owners, self._counts)])
        self._draft()
        forks, drafted = self._counts.tolist()
        if drafted:
            if (key := (forks, needs)) not in self._checks:
                self._checks[key] = self._check(slots, tables, kv_cache, *key)
            self._checks[key]()
        return int(drafted)

    def _check(self, slots: Slots, tables: Tensor, kv_cache: Tensor, count: int, needs: Needs) -> Program:
        forks, logits = first_rows(self._forks, count), self._logits[:count]
        dtypes = [torch.int32] * 2 + [torch.float32] * 3
        candidates = Candidates(*(self._backend.empty(count, 1, dtype=dtype) for dtype in dtypes))
        # Forks keep no log-probabilities, so theirs serve as scratch.
        sample = Sample(logits, self._scratch[:count], forks.logprobs, tables, forks, candidates, *needs[:2])
        network = self._network.step(forks, 1, kv_cache, logits, needs.screening, has_forks=True)
        return self._backend.compile([*network, sample, Accept(candidates, forks, self._owners, slots)])

    def _rows_like(self, buffer: Tensor) -> Tensor:
        return self._backend.empty(self.most_forks, *buffer.shape[1:], dtype=buffer.dtype)

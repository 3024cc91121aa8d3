"""Share a call's searches among batches, and keep idle batches for the next call."""

import hashlib
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from pentode.backends.slots import ChoiceRules
from pentode.core.sizes import round_up
from pentode.generation.batch import Answer, Batch, Search, Shape
from pentode.generation.options import Options
from pentode.t5.network import Network
from pentode.t5.passes import Ids

_IDLE_BATCHES = 32
_IDLE_SHARE = 1 / 8  # of the backend's memory budget
_CAPACITY_UNIT = 64


class Generator:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._idle: list[Batch] = []  # the most recently used last
        self._lock = threading.Lock()
        _generators.add(self)

    def generate(self, sources: Sequence[Ids], options: Options) -> list[Answer]:
        """`num_return_sequences` answers for each source, in order."""
        rules, seed = options.rules(self._network.config), _seed(options)
        copies = options.num_return_sequences if options.samples_independently else 1
        # Longest first: neighbours then finish together, and a job that cannot fit in memory fails at once.
        order = sorted(range(len(sources) * copies), key=lambda job: -len(sources[job // copies]))
        answers: dict[int, list[Answer]] = {}
        for jobs in self._batches(order, [len(ids) for ids in sources], copies, options, rules):
            places = {index: place for place, index in enumerate(dict.fromkeys(job // copies for job in jobs))}
            batch_sources = [sources[index] for index in places]
            searches = [_search(places[job // copies], options, seed, *divmod(job, copies)) for job in jobs]
            with self._borrow(self._shape(len(jobs), [len(ids) for ids in batch_sources], options, rules)) as batch:
                answers.update(zip(jobs, batch.run(batch_sources, searches), strict=True))
        return [answer for job in sorted(answers) for answer in answers[job][: options.num_return_sequences]]

    def stream(self, source: Ids, options: Options) -> Iterator[list[int]]:
        shape = self._shape(1, [len(source)], options, options.rules(self._network.config))
        with self._borrow(shape) as batch:
            yield from batch.stream(source, _search(0, options, _seed(options), index=0, copy=0))

    def _batches(
        self, order: list[int], lengths: list[int], copies: int, options: Options, rules: ChoiceRules
    ) -> Iterator[list[int]]:
        backend, budget = self._network.backend, self._network.backend.memory_budget()
        jobs: list[int] = []
        held: dict[int, int] = {}  # the lengths of the batch's sources, by index
        for job in order:
            index = job // copies
            held[index] = lengths[index]
            shape = self._shape(len(jobs) + 1, list(held.values()), options, rules)
            if jobs and (shape.slots > backend.max_slots or shape.nbytes(self._network) > budget):
                yield jobs
                jobs, held = [], {index: lengths[index]}
            jobs.append(job)
        if jobs:
            yield jobs

    def _shape(self, searches: int, lengths: list[int], options: Options, rules: ChoiceRules) -> Shape:
        bucket = self._network.backend.bucket
        capacity = round_up(options.max_new_tokens, _CAPACITY_UNIT)
        return Shape(bucket(searches), capacity, bucket(sum(lengths)), bucket(max(lengths)), rules)

    @contextmanager
    def _borrow(self, shape: Shape) -> Iterator[Batch]:
        """A batch that no other call is using. One that is abandoned midway is not reused."""
        with self._lock:
            batch = next((batch for batch in self._idle if batch.shape == shape), None)
            if batch:
                self._idle.remove(batch)
        with torch.inference_mode(False):  # or its buffers could not be refilled outside that mode
            batch = batch or Batch(self._network, shape)
        yield batch
        with self._lock:
            self._idle.append(batch)
            del self._idle[:-_IDLE_BATCHES]
            budget = _IDLE_SHARE * self._network.backend.memory_budget()
            while sum(idle.shape.nbytes(self._network) for idle in self._idle) > budget:
                del self._idle[0]


def _seed(options: Options) -> int:
    if options.seed is not None:
        return int(options.seed)
    # From PyTorch's generator, so that torch.manual_seed repeats a run as it does in transformers.
    return int(torch.randint(2**62, (), device="cpu")) if options.do_sample else 0


def _search(source: int, options: Options, seed: int, index: int, copy: int) -> Search:
    """Its draws depend on the seed and on its input's index, and not on its neighbours."""
    digest = hashlib.shake_128(f"{seed} {index} {copy}".encode()).digest(4 * options.num_beams)
    return Search(source, options.min_new_tokens, options.max_new_tokens, tuple(np.frombuffer(digest, "<i4").tolist()))


_generators: weakref.WeakSet[Generator] = weakref.WeakSet()


def _release_locks() -> None:
    for generator in _generators:
        generator._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_locks)  # a thread that held one does not exist in the child

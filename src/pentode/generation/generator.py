"""Share a call's searches among batches."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from pentode.backends.slots import ChoiceRules
from pentode.core.sizes import round_up
from pentode.generation.batch import Answer, Batch, Search, Shape
from pentode.generation.options import Options
from pentode.t5.network import Network
from pentode.t5.passes import Ids
from pentode.t5.pool import Pool

_CAPACITY_UNIT = 64


class Generator:
    def __init__(self, network: Network) -> None:
        self._network, self._pool = network, Pool(network, Batch)

    def generate(self, sources: Sequence[Ids], options: Options, indices: Sequence[int]) -> list[Answer]:
        """`num_return_sequences` answers for each source, in order."""
        rules, seed = options.rules(self._network.config), _seed(options)
        copies = options.num_return_sequences if options.samples_independently else 1
        # Longest first: neighbours then finish together, and a job that cannot fit in memory fails at once.
        order = sorted(range(len(sources) * copies), key=lambda job: -len(sources[job // copies]))
        answers: dict[int, list[Answer]] = {}
        for jobs in self._batches(order, [len(ids) for ids in sources], copies, options, rules):
            places = {index: place for place, index in enumerate(dict.fromkeys(job // copies for job in jobs))}
            batch_sources = [sources[index] for index in places]
            pairs = (divmod(job, copies) for job in jobs)
            searches = [_search(places[index], options, seed, indices[index], copy) for index, copy in pairs]
            shape = self._shape(len(jobs), [len(ids) for ids in batch_sources], options, rules)
            with self._pool.borrow(shape) as batch:
                answers.update(zip(jobs, batch.run(batch_sources, searches), strict=True))
        return [answer for job in sorted(answers) for answer in answers[job][: options.num_return_sequences]]

    def stream(self, source: Ids, options: Options) -> Iterator[list[int]]:
        shape = self._shape(1, [len(source)], options, options.rules(self._network.config))
        with self._pool.borrow(shape) as batch:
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


def _seed(options: Options) -> int:
    if options.seed is not None:
        return int(options.seed)
    # From PyTorch's generator, so that torch.manual_seed repeats a run as it does in transformers.
    return int(torch.randint(2**62, (), device="cpu")) if options.do_sample else 0


def _search(source: int, options: Options, seed: int, index: int, copy: int) -> Search:
    """Its draws depend on the seed and on its input's index, and not on its neighbours."""
    digest = hashlib.shake_128(f"{seed} {index} {copy}".encode()).digest(4 * options.num_beams)
    return Search(source, options.min_new_tokens, options.max_new_tokens, tuple(np.frombuffer(digest, "<i4").tolist()))

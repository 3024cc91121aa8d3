"""What a model is timed on. Outputs have a forced length, so the time does not depend on which ids are used."""

import math
import random
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pentode.backends.base import Backend, DraftingBackend
from pentode.bench.timing import Runner
from pentode.core.facts import Cost
from pentode.runtime.model import Model
from pentode.runtime.models.transformer import Transformer
from pentode.runtime.models.weights import Projection

END_TOKEN = 1
WORDS = 32000  # T5's tokens, less its sentinels

# Of 32 sentences to translate.
_SENTENCE_LENGTHS = [21, 27, 30, 25, 22, 28, 31, 26, 27, 33, 36, 31, 28, 34, 37, 32]
_SENTENCE_LENGTHS += [21, 27, 30, 25, 26, 32, 35, 30, 25, 31, 34, 29, 21, 27, 30, 25]

# The sources' lengths, and the new tokens for each.
SHAPES = {"decode": ([128], 64), "encode": ([512], 0), "batch": (_SENTENCE_LENGTHS, 32)}


@dataclass(frozen=True)
class Workload:
    sources: list[list[int]]
    new_tokens: int  # none means the encoder alone

    def __str__(self) -> str:
        lengths = [len(source) for source in self.sources]
        return f"sources: {len(lengths)}, tokens in all: {sum(lengths)}, new tokens for each: {self.new_tokens}"


def workload(lengths: Sequence[int], new_tokens: int, *, words: int = WORDS, end_token: int = END_TOKEN) -> Workload:
    draw = random.Random(0)
    return Workload([[*draw.choices(range(3, words), k=length - 1), end_token] for length in lengths], new_tokens)


def without_drafts(backend: Backend) -> Backend:
    """With drafts the time would depend on the ids, and an answer that may not end is apt to repeat its source."""
    if isinstance(backend, DraftingBackend):
        (backend := copy(backend)).most_forks = 0
    return backend


def pentode_runner(model: Model, work: Workload, **options: Any) -> Runner:
    """It returns the encoder's output, or each source's new ids."""
    if not work.new_tokens:
        return lambda: model.encode(work.sources)

    def run() -> list[list[int]]:
        count = work.new_tokens
        results = model.generate(work.sources, min_new_tokens=count, max_new_tokens=count, **options)
        assert [len(result.ids) for result in results] == [count] * len(work.sources)
        return [result.ids for result in results]

    return run


def shortfall(logits: Tensor, answers: list[list[int]], end_tokens: Sequence[int] = (END_TOKEN,)) -> float:
    """The most by which an id's logit falls short of the best, as a share of the best's lead over the mean.

    `logits` are a reference's after the same ids, and are overwritten. The ids cannot just be compared with the
    reference's own: after one near tie, two right answers part for good.
    """
    mean = logits.mean(1)
    logits[:, [*end_tokens]] = -math.inf  # which the forced length bars
    best, chosen = logits.amax(1), logits.gather(1, torch.tensor(answers, device=logits.device).view(-1, 1))[:, 0]
    return float(((best - chosen) / (best - mean)).max())


def workload_cost(network: Transformer, work: Workload) -> Cost:
    """The operations of matmuls and attention, and the bytes of weights: a batch reads them once for each step."""
    config, weights, steps = network.config, network.weights, work.new_tokens
    lengths = [len(source) for source in work.sources]
    of_input: list[Projection] = []
    of_output: list[Projection] = []
    for attention, feed_forward in weights.encoder.layers:
        of_input += *attention.query_key_value, attention.output, *feed_forward.up, feed_forward.down
    if steps and weights.decoder:
        of_output.append(weights.decoder.head)
        for attention, cross, feed_forward in weights.decoder.layers:
            of_input += cross.key_value
            of_output += *attention.query_key_value, attention.output, cross.query, cross.output
            of_output += *feed_forward.up, feed_forward.down
    scores = config.encoder.depth * sum(n * n for n in lengths)
    scores += config.decoder.depth * sum(steps * n + steps * (steps + 1) // 2 for n in lengths)
    multiply_adds, nbytes = 2 * scores * config.encoder.attention_width, 0
    for matrices, rows, reads in (of_input, sum(lengths), 1), (of_output, steps * len(lengths), steps):
        multiply_adds += rows * sum(x.weight.rows * x.weight.columns for x in matrices)
        nbytes += reads * sum(x.weight.data.nbytes for x in matrices)
    return Cost(2 * multiply_adds, nbytes)

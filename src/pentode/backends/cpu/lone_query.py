"""The attention of one query, a block of keys at a time. A lane of scores is a key, backwards as in the bias line."""

import math
from collections.abc import Iterable

from pentode.backends.cpu.ir import F32, Value, constant, maximum, target, vector
from pentode.backends.cpu.maths import fma, reciprocal_or_zero
from pentode.backends.cpu.pointer import Pointer, local
from pentode.backends.cpu.softmax import NO_SCORE, logsumexp, weight

KEYS = 8  # in a block
MOST_RUNNING = 64
BACKWARDS = range(KEYS)[::-1]


def among_first(count: Value) -> Value:
    """The lanes of a block's first so many keys."""
    return vector(BACKWARDS) < count


def dots(query: Pointer, keys: Iterable[Pointer], size: int) -> Value:
    lanes, parts = math.gcd(size, target().lanes), []
    for key in keys:
        part = query.load(lanes) * key.load(lanes)
        for offset in range(lanes, size, lanes):
            part = fma((query + offset).load(lanes), (key + offset).load(lanes), part)
        parts.append(part)
    return Value.joined(parts).sums(lanes)


class Running:
    """The running softmaxes of a chunk's queries."""

    def __init__(self, head_size: int) -> None:
        self._size, self._outputs = head_size, local(F32, MOST_RUNNING, head_size)
        self._maxima, self._totals = local(F32, MOST_RUNNING), local(F32, MOST_RUNNING, KEYS)
        self._decays, self._weights = local(F32, MOST_RUNNING), local(F32, MOST_RUNNING, KEYS)

    def start(self, query: Value) -> None:
        self._maxima[query] = NO_SCORE
        self._totals.row(query).store(constant(0, F32, KEYS))
        self._outputs.row(query).store(constant(0, F32, self._size))

    def weigh(self, query: Value, scores: Value) -> None:
        largest = maximum(scores.fold(maximum), self._maxima[query])
        weights, decay = weight(scores, largest), weight(self._maxima[query], largest)
        self._maxima[query] = largest
        self._totals.row(query).store(fma(self._totals.row(query).load(KEYS), decay, weights))
        self._weights.row(query).store(weights)
        self._decays[query] = decay

    def add(self, query: Value, values: Iterable[Pointer]) -> None:
        """Those of the keys that it has just weighed."""
        output = self._outputs.row(query).load(self._size) * self._decays[query]
        for key, row in enumerate(values):
            output = fma(self._weights.row(query)[key], row.load(self._size), output)
        self._outputs.row(query).store(output)

    def result(self, query: Value) -> Value:
        return self._outputs.row(query).load(self._size) * reciprocal_or_zero(self._total(query))

    def logsumexp(self, query: Value) -> Value:
        return logsumexp(self._maxima[query], self._total(query))

    def _total(self, query: Value) -> Value:
        return self._totals.row(query).load(KEYS).sum()

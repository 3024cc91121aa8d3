"""Passes over one slot's logits."""

import math
from collections.abc import Callable, Iterator

from pentode.backends.cpu.ir import (
    F32,
    I32,
    Value,
    Variable,
    as_value,
    constant,
    loop,
    maximum,
    minimum,
    select,
    target,
    vector,
)
from pentode.backends.cpu.maths import exp_of_negative, log
from pentode.backends.cpu.pointer import Pointer, sweep

_NEGLIGIBLE = -80.0  # its exponential is not yet subnormal
_RUN = 1024  # tokens for which `take_best` keeps one maximum


class Row:
    """A float for each token of the vocabulary. Lanes past its end read as minus infinity."""

    def __init__(self, start: Pointer, size: Value) -> None:
        self.start, self._size, self.lanes = start, size, 2 * target().lanes

    def fill(self, source: "Row", function: Callable[[Value, Value], Value]) -> None:
        for offset, values, mask in source._vectors():
            (self.start + offset).store(function(vector(range(self.lanes)) + offset, values), mask)

    def ban_all(self) -> None:
        self.fill(self, lambda _, x: constant(-math.inf, F32, self.lanes))

    def logsumexp(self) -> Value:
        largest = self.largest()
        return largest + log(self.total(lambda x: exp_of_negative(x - largest, _NEGLIGIBLE)))

    def total(self, function: Callable[[Value], Value]) -> Value:
        total = Variable(constant(0, F32, self.lanes))
        for _, values, mask in self._vectors():
            total.value += function(values) if mask is None else select(mask, function(values), 0.0)
        return total.value.sum()

    def largest(self) -> Value:
        largest = Variable(constant(-math.inf, F32, self.lanes))
        for _, values, _ in self._vectors():
            largest.value = maximum(values, largest.value)
        return largest.value.fold(maximum)

    def best(self) -> Value:
        """The first token with the largest value. NaN is passed over, so the token always exists."""
        largest, where = Variable(constant(-math.inf, F32, self.lanes)), Variable(constant(0, I32, self.lanes))
        for offset, values, _ in self._vectors():
            where.value = select(values > largest.value, offset, where.value)
            largest.value = maximum(values, largest.value)
        tokens = where.value + vector(range(self.lanes))
        return select(largest.value.equals(largest.value.fold(maximum)), tokens, 2**31 - 1).fold(minimum)

    def take_best(self, count: Value, scratch: Pointer) -> Iterator[tuple[Value, Value, Value]]:
        """So many tokens, best first: each one's place, id and value, which is then banned. One pass finds them all."""
        runs = (self._size + _RUN - 1) // _RUN
        maxima = Row(scratch, runs)
        for run in loop(0, runs):
            scratch[run] = self._run(run).largest()
        for place in loop(0, count):
            token = self._run(run := maxima.best()).best() + run * _RUN
            value, self.start[token] = self.start[token], -math.inf
            scratch[run] = self._run(run).largest()
            yield place, token, value

    def threshold(self, needed: Value, weights: "Row | None" = None) -> Value:
        """The largest t such that the values from t up number, or weigh, at least `needed`."""
        found = Variable(constant(0, I32))  # built from the top bit down, as floats ordered like unsigned integers
        for index in loop(0, 32):
            trial = found.value | (as_value(1) << 31 - index).to(I32)
            bound, total = _from_ordered(trial), Variable(constant(0, F32, self.lanes))
            for offset, values, mask in self._vectors():
                weight = 1.0 if weights is None else (weights.start + offset).load(self.lanes, mask)
                total.value += select(values >= bound, weight, 0.0)
            found.value = select(total.value.sum() >= needed, trial, found.value)
        return maximum(_from_ordered(found.value), -math.inf)

    def _run(self, index: Value) -> "Row":
        return Row(self.start + index * _RUN, minimum(self._size - index * _RUN, _RUN))

    def _vectors(self) -> Iterator[tuple[Value, Value, Value | None]]:
        for offset, mask in sweep(self._size, self.lanes):
            values = (self.start + offset).load(self.lanes, mask)
            yield offset, values if mask is None else select(mask, values, -math.inf), mask


def _from_ordered(bits: Value) -> Value:
    return select(bits < 0, bits & 0x7FFFFFFF, ~bits).view(F32)

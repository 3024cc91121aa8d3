"""From a slot's logits to its best next tokens. Nothing is sorted: top-k and top-p search for their threshold."""

import math
from collections.abc import Callable, Iterator

from pentode.backends.cpu.ir import (
    BOOL,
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
    when,
)
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.maths import exp, log
from pentode.backends.cpu.pointer import Pointer, sweep
from pentode.backends.sampling_arguments import sample_arguments
from pentode.ir.plan import Sample
from pentode.ir.slots import MIX_MULTIPLIERS, NOISE_STRIDE, Field


def sample_task(step: Sample) -> Task:
    return sample.task(step.slots.count, scratch_bytes=4 * step.logits.shape[1], **sample_arguments(step))


@kernel
def sample(
    chunk: Chunk,
    logits: Pointer,
    processed: Pointer,
    state: Pointer,
    float_state: Pointer,
    history: Pointer,
    tokens: Pointer,
    scores: Pointer,
    ranks: Pointer,
    vocabulary: Value,
    candidates: Value,
    end_tokens: Pointer,
    ENDS: int,
    fewest_kept: Value,
    MAY_SAMPLE: bool,
) -> None:
    slot, fields, floats = chunk.index, state.row(chunk.index), float_state.row(chunk.index)
    raw, row = _Row(logits.row(slot), vocabulary), _Row(processed.row(slot), vocabulary)
    position, is_beam = fields[Field.POSITION], candidates > 1
    with when(fields[Field.DONE].equals(0)):
        largest = raw.largest()
        normalizer = largest + log(raw.total(lambda x: exp(x - largest)))
        shift = select(is_beam, normalizer, 0.0)  # beams penalise log-probabilities, the others logits
        row.fill(raw, lambda _, x: x - shift)

        past, repetition_penalty, ngram_size = (
            history.row(slot),
            floats[Field.REPETITION_PENALTY],
            fields[Field.NGRAM_SIZE],
        )
        for index in loop(0, select(repetition_penalty.equals(1.0), 0, position + 1)):
            seen = raw.start[past[index]] - shift
            row.start[past[index]] = select(seen < 0.0, seen * repetition_penalty, seen / repetition_penalty)
        with when(ngram_size > 0):
            _ban_repeats(row.start, past, position + 1, ngram_size - 1)
        with when(position < fields[Field.MIN_TOKENS]):
            for end in range(ENDS):
                row.start[end_tokens.row(slot)[end]] = -math.inf

        samples, random_key = fields[Field.DO_SAMPLE] > 0, fields[Field.RANDOM_KEY]
        if MAY_SAMPLE:
            with when(samples):
                temperature, weights = floats[Field.TEMPERATURE], _Row(chunk.scratch.view(F32), vocabulary)
                row.fill(row, lambda _, x: x / temperature)
                floor = _sampling_floor(row, weights, fields[Field.TOP_K], floats[Field.TOP_P], fewest_kept)
                row.fill(
                    row, lambda token, x: select(x < floor, -math.inf, x + _gumbel_noise(random_key, position, token))
                )

        for candidate in loop(0, candidates):
            token = row.best()
            rank, row.start[token] = row.start[token], -math.inf
            noise = select(samples, _gumbel_noise(random_key, position, token), 0.0) if MAY_SAMPLE else 0.0
            score = select(is_beam, rank - noise, raw.start[token] - normalizer)
            tokens.row(slot)[candidate], scores.row(slot)[candidate], ranks.row(slot)[candidate] = token, score, rank


class _Row:
    """A float for each token of the vocabulary. Lanes past its end read as minus infinity."""

    def __init__(self, start: Pointer, size: Value) -> None:
        self.start, self._size, self.lanes = start, size, 2 * target().lanes

    def fill(self, source: "_Row", function: Callable[[Value, Value], Value]) -> None:
        for offset, values, mask in source._vectors():
            (self.start + offset).store(function(vector(range(self.lanes)) + offset, values), mask)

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

    def threshold(self, needed: Value, weights: "_Row | None" = None) -> Value:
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

    def _vectors(self) -> Iterator[tuple[Value, Value, Value | None]]:
        for offset, mask in sweep(self._size, self.lanes):
            values = (self.start + offset).load(self.lanes, mask)
            yield offset, values if mask is None else select(mask, values, -math.inf), mask


def _from_ordered(bits: Value) -> Value:
    return select(bits < 0, bits & 0x7FFFFFFF, ~bits).view(F32)


def _sampling_floor(row: _Row, weights: _Row, top_k: Value, top_p: Value, fewest_kept: Value) -> Value:
    floor = Variable(-math.inf)
    with when(top_k > 0):
        floor.value = row.threshold(maximum(top_k, fewest_kept))
    with when(top_p < 1.0):
        largest = row.largest()
        weights.fill(row, lambda _, x: select(x < floor.value, 0.0, exp(x - largest)))
        needed = maximum(top_p * weights.total(lambda x: x), 0.5)  # the best token weighs 1, and always stays
        nucleus = Variable(row.threshold(needed, weights))
        with when(fewest_kept > 1):
            nucleus.value = minimum(nucleus.value, row.threshold(fewest_kept))
        floor.value = maximum(nucleus.value, floor.value)
    return floor.value


def _ban_repeats(row: Pointer, past: Pointer, length: Value, stem: Value) -> None:
    """Ban each token that has followed the last `stem` tokens before."""
    for end in loop(stem, length):
        matches = Variable(constant(1, BOOL))
        for back in loop(1, stem + 1):
            matches.value &= past[end - back].equals(past[length - back])
        with when(matches.value):
            row[past[end]] = -math.inf


def _gumbel_noise(random_key: Value, position: Value, token: Value) -> Value:
    def mix(bits: Value) -> Value:
        bits = (bits ^ bits >> 16) * MIX_MULTIPLIERS[0]
        bits = (bits ^ bits >> 13) * MIX_MULTIPLIERS[1]
        return bits ^ bits >> 16

    bits = mix(mix(random_key + position * NOISE_STRIDE) ^ token * NOISE_STRIDE)
    return -log(-log(((bits >> 9).to(F32) + 0.5) * 2.0**-23))

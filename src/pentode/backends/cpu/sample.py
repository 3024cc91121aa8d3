"""From a slot's logits to its best next tokens. Nothing is sorted: top-k and top-p search for their threshold."""

import math

from pentode.backends.cpu.ir import F32, Value, Variable, maximum, minimum, select, when
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.logits import Row
from pentode.backends.cpu.maths import exp, log
from pentode.backends.cpu.pointer import Pointer
from pentode.backends.cpu.processors import Processors
from pentode.backends.sampling_arguments import sample_arguments
from pentode.ir.plan import Sample
from pentode.ir.slots import MIX_MULTIPLIERS, NOISE_STRIDE, Field


def sample_task(step: Sample) -> Task:
    arguments = sample_arguments(step)
    del arguments["processed"]  # a thread's own scratch stays in its cache from slot to slot
    return sample.task(step.slots.count, scratch_bytes=8 * step.logits.shape[1], **arguments)


@kernel
def sample(
    chunk: Chunk,
    logits: Pointer,
    gathered: Pointer,
    tables: Pointer,
    state: Pointer,
    history: Pointer,
    tokens: Pointer,
    ends: Pointer,
    logprobs: Pointer,
    gains: Pointer,
    ranks: Pointer,
    vocabulary: Value,
    candidates: Value,
    MAY_SAMPLE: bool,
    HAS_CONTROLS: bool,
) -> None:
    slot, fields, is_beam = chunk.index, state.row(chunk.index), candidates > 1
    scratch = chunk.scratch.view(F32, vocabulary)
    raw, row, weights = (Row(start, vocabulary) for start in (logits.row(slot), scratch, scratch.row(1)))
    with when(fields[Field.DONE].equals(0)):
        normalizer, processors = raw.logsumexp(), Processors(fields, history.row(slot), tables, HAS_CONTROLS)
        shift = select(is_beam, normalizer, 0.0)  # beams process log-probabilities
        processors.apply(row, raw, shift, gathered.row(slot))

        samples, random_key, position = fields[Field.DO_SAMPLE] > 0, fields[Field.RANDOM_KEY], fields[Field.POSITION]
        if MAY_SAMPLE:
            with when(samples):
                temperature = fields.view(F32)[Field.TEMPERATURE]
                row.fill(row, lambda _, x: x / temperature)
                fewest_kept = select(is_beam, 1 + processors.end_tokens[0], 1)  # a beam keeps a token besides those
                floor = _sampling_floor(row, weights, fields, fewest_kept)
                row.fill(row, lambda _, x: select(x < floor, -math.inf, x))
        if HAS_CONTROLS:
            with when(is_beam & (fields[Field.RENORMALIZES] > 0)):
                total = row.logsumexp()
                row.fill(row, lambda _, x: select(x > -math.inf, x - total, x))
        if MAY_SAMPLE:
            with when(samples):
                row.fill(row, lambda token, x: x + _gumbel_noise(random_key, position, token))

        for candidate, token, rank in row.take_best(candidates, weights.start):
            noise = select(samples, _gumbel_noise(random_key, position, token), 0.0) if MAY_SAMPLE else 0.0
            logprob, exists = raw.start[token] - normalizer, rank > -math.inf
            gain = select(exists, select(is_beam, rank - noise, logprob), -math.inf)
            found = (
                token,
                exists & processors.ends_with(token),
                logprob,
                select(logprob.equals(logprob), gain, logprob),
                rank,
            )
            for buffer, value in zip((tokens, ends, logprobs, gains, ranks), found, strict=True):
                buffer.row(slot)[candidate] = value


def _sampling_floor(row: Row, weights: Row, fields: Pointer, fewest_kept: Value) -> Value:
    top_k, top_p, log_min_p = fields[Field.TOP_K], fields.view(F32)[Field.TOP_P], fields.view(F32)[Field.LOG_MIN_P]
    floor = Variable(-math.inf)
    with when(top_k > 0):
        floor.value = row.threshold(maximum(top_k, fewest_kept))
    with when((top_p < 1.0) | (log_min_p > -math.inf)):
        largest = row.largest()
        least = Variable(largest + log_min_p)
        with when(top_p < 1.0):
            weights.fill(row, lambda _, x: select(x < floor.value, 0.0, exp(x - largest)))
            needed = maximum(top_p * weights.total(lambda x: x), 0.5)  # the best token weighs 1, and always stays
            least.value = maximum(row.threshold(needed, weights), least.value)
        with when(fewest_kept > 1):
            least.value = minimum(least.value, row.threshold(fewest_kept))
        floor.value = maximum(least.value, floor.value)
    return floor.value


def _gumbel_noise(random_key: Value, position: Value, token: Value) -> Value:
    def mix(bits: Value) -> Value:
        bits = (bits ^ bits >> 16) * MIX_MULTIPLIERS[0]
        bits = (bits ^ bits >> 13) * MIX_MULTIPLIERS[1]
        return bits ^ bits >> 16

    bits = mix(mix(random_key + position * NOISE_STRIDE) ^ token * NOISE_STRIDE)
    return -log(-log(((bits >> 9).to(F32) + 0.5) * 2.0**-23))

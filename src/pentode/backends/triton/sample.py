"""From a slot's logits to its best next tokens. Nothing is sorted: top-k and top-p search for their threshold."""

import triton
import triton.language as tl

from pentode.backends.sampling_arguments import sample_arguments
from pentode.backends.triton.common import INFINITY, release_and_await
from pentode.backends.triton.fields import (
    DO_SAMPLE,
    DONE,
    FIELDS,
    MIN_TOKENS,
    NGRAM_SIZE,
    POSITION,
    RANDOM_KEY,
    REPETITION_PENALTY,
    TEMPERATURE,
    TOP_K,
    TOP_P,
)
from pentode.backends.triton.launch import Launch, rows_of
from pentode.core.sizes import next_power_of_two
from pentode.ir.plan import Sample
from pentode.ir.slots import MIX_MULTIPLIERS, NOISE_STRIDE

_STRIDE = tl.constexpr(NOISE_STRIDE)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, MIX_MULTIPLIERS)
_PAST = tl.constexpr(512)  # tokens of history at a time


def sample_launch(step: Sample) -> Launch:
    arguments = sample_arguments(step) | rows_of(logits=step.logits, processed=step.scratch, history=step.slots.history)
    arguments |= {"BLOCK": min(next_power_of_two(step.logits.shape[1]), 16384)}
    return Launch(sample, (step.slots.count,), arguments, warps=16)


@triton.jit(do_not_specialize=["history_stride", "candidates", "fewest_kept"])
def sample(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    processed: tl.tensor,
    processed_stride: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    state: tl.tensor,
    float_state: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    ranks: tl.tensor,
    vocabulary: tl.tensor,
    candidates: tl.tensor,
    end_tokens: tl.tensor,
    fewest_kept: tl.tensor,
    ENDS: tl.constexpr,
    MAY_SAMPLE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Threads read what others wrote in the pass before, hence the barriers."""
    release_and_await(OVERLAP)
    slot = tl.program_id(0).to(tl.int64)
    state, float_state = state + slot * FIELDS, float_state + slot * FIELDS
    if tl.load(state + DONE) != 0:
        return
    raw, row, past = (
        logits + slot * logits_stride,
        processed + slot * processed_stride,
        history + slot * history_stride,
    )
    position, random_key = tl.load(state + POSITION), tl.load(state + RANDOM_KEY)
    repetition_penalty, ngram_size = tl.load(float_state + REPETITION_PENALTY), tl.load(state + NGRAM_SIZE)
    samples = tl.load(state + DO_SAMPLE) != 0

    largest, total = tl.full((), -INFINITY, tl.float32), 0.0
    for first in range(0, vocabulary, BLOCK):
        ids, values = _block(raw, first, vocabulary, BLOCK)
        tl.store(row + ids, values, mask=ids < vocabulary)
        new_largest = tl.maximum(largest, tl.max(values))
        largest, total = new_largest, total * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest))
    normalizer = largest + tl.log(total)
    shift = tl.where(candidates > 1, normalizer, 0.0)  # beams penalise log-probabilities, the others logits
    tl.debug_barrier()
    if repetition_penalty != 1:
        _penalize(row, raw, past, position + 1, repetition_penalty, shift)
    if ngram_size > 0:
        _ban_repeats(row, past, position + 1, ngram_size - 1)
    is_short = position < tl.load(state + MIN_TOKENS)
    for index in tl.static_range(ENDS):
        tl.store(row + tl.load(end_tokens + slot * ENDS + index), -INFINITY, mask=is_short)
    tl.debug_barrier()

    if MAY_SAMPLE and samples:
        temperature, top_k, top_p = (
            tl.load(float_state + TEMPERATURE),
            tl.load(state + TOP_K),
            tl.load(float_state + TOP_P),
        )
        floor = _sampling_floor(row, vocabulary, temperature, top_k, top_p, fewest_kept, BLOCK)
        for first in range(0, vocabulary, BLOCK):
            ids, values = _block(row, first, vocabulary, BLOCK)
            noisy = (values - shift) / temperature + _gumbel_noise(random_key, position, ids)
            tl.debug_barrier()
            tl.store(row + ids, tl.where(values < floor, -INFINITY, noisy), mask=ids < vocabulary)
        tl.debug_barrier()

    for candidate in range(candidates):
        token, rank = _best(row, vocabulary, BLOCK)
        if MAY_SAMPLE and samples:
            gain = rank - _gumbel_noise(random_key, position, token)
        else:
            rank -= shift
            gain = rank
        place = slot * candidates + candidate
        tl.store(tokens + place, token)
        tl.store(ranks + place, rank)
        tl.store(scores + place, tl.where(candidates > 1, gain, tl.load(raw + token) - normalizer))
        tl.store(row + token, -INFINITY)
        tl.debug_barrier()


@triton.jit
def _block(row: tl.tensor, first: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    ids = first + tl.arange(0, BLOCK)
    return ids, tl.load(row + ids, mask=ids < size, other=-INFINITY)


@triton.jit
def _best(row: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first token with the largest value, and that value. NaN is passed over, so the token always exists."""
    token, largest = 0, -INFINITY
    for first in range(0, size, BLOCK):
        ids, values = _block(row, first, size, BLOCK)
        top = tl.max(tl.where(values == values, values, -INFINITY))
        token = tl.where(top > largest, tl.min(tl.where(values == top, ids, size)), token)
        largest = tl.maximum(largest, top)
    return token, largest


@triton.jit
def _penalize(
    row: tl.tensor, raw: tl.tensor, past: tl.tensor, length: tl.tensor, penalty: tl.tensor, shift: tl.tensor
) -> None:
    for first in range(0, length, _PAST):
        seen = tl.load(past + tl.minimum(first + tl.arange(0, _PAST), length - 1))
        values = tl.load(raw + seen) - shift
        tl.store(row + seen, tl.where(values < 0, values * penalty, values / penalty) + shift)
    tl.debug_barrier()


@triton.jit
def _ban_repeats(row: tl.tensor, past: tl.tensor, length: tl.tensor, stem: tl.tensor) -> None:
    """Ban each token that has followed the last `stem` tokens before."""
    for first in range(stem, length, _PAST):
        ends = first + tl.arange(0, _PAST)
        matches = ends < length
        for back in range(1, stem + 1):
            matches &= tl.load(past + ends - back, mask=matches, other=0) == tl.load(past + length - back)
        tl.store(row + tl.load(past + ends, mask=matches, other=0), -INFINITY, mask=matches)


@triton.jit
def _sampling_floor(
    row: tl.tensor,
    size: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    fewest_kept: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    floor = -INFINITY
    if top_k > 0:
        floor = _threshold(row, size, tl.maximum(top_k, fewest_kept), None, temperature, BLOCK)
    if top_p < 1:
        _, largest = _best(row, size, BLOCK)
        needed = top_p * _weigh(row, size, floor, largest, temperature, BLOCK)
        needed = tl.maximum(needed, 0.5)  # the best token weighs 1, and always stays
        nucleus = _threshold(row, size, needed, largest, temperature, BLOCK)
        if fewest_kept > 1:
            nucleus = tl.minimum(nucleus, _threshold(row, size, fewest_kept, None, temperature, BLOCK))
        floor = tl.maximum(floor, nucleus)
    return floor


@triton.jit
def _weigh(
    row: tl.tensor, size: tl.tensor, bound: tl.tensor, largest: tl.tensor, temperature: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The number of values from `bound` up or, given the largest value, their probability relative to it."""
    total = 0.0
    for first in range(0, size, BLOCK):
        _, values = _block(row, first, size, BLOCK)
        weights = 1.0 if largest is None else tl.exp((values - largest) * (1 / temperature))
        total += tl.sum(tl.where(values >= bound, weights, 0.0))
    return total


@triton.jit
def _threshold(
    row: tl.tensor, size: tl.tensor, needed: tl.tensor, largest: tl.tensor, temperature: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The largest bound that weighs at least `needed`: built from the top bit down, as floats ordered like integers."""
    found, bit = tl.zeros((), tl.uint32), tl.full((), 2**31, tl.uint32)
    for _ in range(32):
        enough = _weigh(row, size, _from_ordered(found | bit), largest, temperature, BLOCK) >= needed
        found, bit = tl.where(enough, found | bit, found), bit >> 1
    bound = _from_ordered(found)
    return tl.where(bound == bound, bound, -INFINITY)


@triton.jit
def _from_ordered(bits: tl.tensor) -> tl.tensor:
    signed = bits.to(tl.int32, bitcast=True)
    return tl.where(signed < 0, signed & 0x7FFFFFFF, ~signed).to(tl.float32, bitcast=True)


@triton.jit
def _gumbel_noise(random_key: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    stream = _mix(random_key.to(tl.uint32, bitcast=True) + position.to(tl.uint32) * _STRIDE)
    bits = _mix(stream ^ token.to(tl.uint32) * _STRIDE)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ bits >> 16) * _FIRST_MULTIPLIER
    bits = (bits ^ bits >> 13) * _SECOND_MULTIPLIER
    return bits ^ bits >> 16

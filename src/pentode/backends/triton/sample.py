"""From a slot's logits to its best next tokens. Nothing is sorted: top-k and top-p search for their threshold."""

import triton
import triton.language as tl

from pentode.backends.sampling_arguments import sample_arguments
from pentode.backends.triton import fields
from pentode.backends.triton.common import INFINITY, await_previous, release_next
from pentode.backends.triton.fields import load_float
from pentode.backends.triton.launch import Launch, rows_of
from pentode.backends.triton.processors import mark_ends, prefetch_tables, process
from pentode.core.sizes import next_power_of_two
from pentode.ir.plan import Sample
from pentode.ir.slots import MIX_MULTIPLIERS, NOISE_STRIDE

_STRIDE = tl.constexpr(NOISE_STRIDE)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, MIX_MULTIPLIERS)


def sample_launch(step: Sample) -> Launch:
    arguments = sample_arguments(step) | rows_of(logits=step.logits, processed=step.scratch, history=step.slots.history)
    arguments |= {"BLOCK": min(next_power_of_two(step.logits.shape[1]), 16384), "table_words": len(step.tables)}
    return Launch(sample, (step.slots.count,), arguments, warps=16)


@triton.jit(do_not_specialize=["history_stride", "candidates", "table_words"])
def sample(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    processed: tl.tensor,
    processed_stride: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    gathered: tl.tensor,
    tables: tl.tensor,
    table_words: tl.tensor,
    state: tl.tensor,
    tokens: tl.tensor,
    ends: tl.tensor,
    logprobs: tl.tensor,
    gains: tl.tensor,
    ranks: tl.tensor,
    vocabulary: tl.tensor,
    candidates: tl.tensor,
    MAY_SAMPLE: tl.constexpr,
    HAS_CONTROLS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Threads read what others wrote in the pass before, hence the barriers."""
    release_next(OVERLAP)
    slot = tl.program_id(0).to(tl.int64)
    state += slot * fields.FIELDS
    if HAS_CONTROLS:
        prefetch_tables(state, tables, table_words)  # no step changes them
    await_previous(OVERLAP)
    if tl.load(state + fields.DONE) != 0:
        return
    raw, row, is_beam = logits + slot * logits_stride, processed + slot * processed_stride, candidates > 1
    position, random_key = tl.load(state + fields.POSITION), tl.load(state + fields.RANDOM_KEY)
    samples = tl.load(state + fields.DO_SAMPLE) != 0

    largest, total = tl.full((), -INFINITY, tl.float32), 0.0
    for first in range(0, vocabulary, BLOCK):
        ids, values = _block(raw, first, vocabulary, BLOCK)
        tl.store(row + ids, values, mask=ids < vocabulary)
        new_largest = tl.maximum(largest, tl.max(values))
        largest, total = new_largest, total * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest))
    normalizer = largest + tl.log(total)
    shift = tl.where(is_beam, normalizer, 0.0)  # beams process log-probabilities, the others logits
    tl.debug_barrier()
    past = slot * history_stride
    process(row, raw, vocabulary, shift, state, history + past, gathered + past, tables, HAS_CONTROLS)

    floor, temperature = -INFINITY, 1.0
    if MAY_SAMPLE and samples:
        temperature = load_float(state + fields.TEMPERATURE)
        end_count = tl.load(tables + tl.load(state + fields.END_TOKENS))
        fewest_kept = tl.where(is_beam, 1 + end_count, 1)  # a beam keeps a token besides those
        floor = _sampling_floor(row, vocabulary, state, temperature, fewest_kept, BLOCK)
    if HAS_CONTROLS and is_beam & (tl.load(state + fields.RENORMALIZES) != 0):
        _, largest = _best(row, vocabulary, BLOCK)
        total = _weigh(row, vocabulary, floor, largest, temperature, BLOCK)
        shift = tl.where(largest > -INFINITY, largest + temperature * tl.log(total), shift)
    if MAY_SAMPLE and samples:
        for first in range(0, vocabulary, BLOCK):
            ids, values = _block(row, first, vocabulary, BLOCK)
            noisy = (values - shift) / temperature + _gumbel_noise(random_key, position, ids)
            tl.debug_barrier()
            tl.store(row + ids, tl.where(values < floor, -INFINITY, noisy), mask=ids < vocabulary)
        tl.debug_barrier()

    for place in range(slot * candidates, (slot + 1) * candidates):
        token, rank = _best(row, vocabulary, BLOCK)
        exists, logprob = rank > -INFINITY, tl.load(raw + token) - normalizer
        if MAY_SAMPLE and samples:
            gain = rank - _gumbel_noise(random_key, position, token)
        else:
            rank -= shift
            gain = rank
        gain = tl.where(exists, tl.where(is_beam, gain, logprob), -INFINITY)
        tl.store(tokens + place, token)
        tl.store(logprobs + place, logprob)
        tl.store(gains + place, tl.where(logprob == logprob, gain, logprob))
        tl.store(ranks + place, rank)
        tl.store(row + token, -INFINITY)
        tl.debug_barrier()
    own = slot * candidates
    mark_ends(tokens + own, ranks + own, ends + own, candidates, state, tables, HAS_CONTROLS)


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
def _sampling_floor(
    row: tl.tensor,
    size: tl.tensor,
    state: tl.tensor,
    temperature: tl.tensor,
    fewest_kept: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    top_k, top_p = tl.load(state + fields.TOP_K), load_float(state + fields.TOP_P)
    floor, log_min_p = -INFINITY, load_float(state + fields.LOG_MIN_P)
    if top_k > 0:
        floor = _threshold(row, size, tl.maximum(top_k, fewest_kept), None, temperature, BLOCK)
    if (top_p < 1) | (log_min_p > -INFINITY):
        _, largest = _best(row, size, BLOCK)
        least = largest + temperature * log_min_p
        if top_p < 1:
            needed = top_p * _weigh(row, size, floor, largest, temperature, BLOCK)
            needed = tl.maximum(needed, 0.5)  # the best token weighs 1, and always stays
            least = tl.maximum(least, _threshold(row, size, needed, largest, temperature, BLOCK))
        if fewest_kept > 1:
            least = tl.minimum(least, _threshold(row, size, fewest_kept, None, temperature, BLOCK))
        floor = tl.maximum(floor, least)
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

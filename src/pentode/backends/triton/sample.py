"""From a slot's logits to its best next tokens. Nothing is sorted: top-k and top-p search for their threshold."""

import triton
import triton.language as tl

from pentode.backends.sampling_arguments import sample_arguments
from pentode.backends.triton import fields
from pentode.backends.triton.common import INFINITY, await_previous, release_next
from pentode.backends.triton.fields import load_float
from pentode.backends.triton.launch import Launch, rows_of
from pentode.backends.triton.processors import (
    follow_last_token,
    is_too_early,
    mark_ends,
    needs_processing,
    prefetch_tables,
    process,
)
from pentode.core.sizes import next_power_of_two
from pentode.ir.plan import Sample
from pentode.ir.slots import MIX_MULTIPLIERS, NOISE_STRIDE

_STRIDE = tl.constexpr(NOISE_STRIDE)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, MIX_MULTIPLIERS)
_UNROLL = tl.constexpr(16)
_LOWEST = tl.constexpr(-1e30)  # a finite base, so that a lane with no token adds exp(-inf), and not NaN


def sample_launch(step: Sample) -> Launch:
    arguments = sample_arguments(step) | rows_of(logits=step.logits, processed=step.scratch, history=step.slots.history)
    block = min(next_power_of_two(step.logits.shape[1]), 16384)
    arguments |= {"BLOCK": block, "LANES": min(block, 2048), "table_words": len(step.tables)}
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
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Threads read what others wrote in the pass before, hence the barriers."""
    release_next(OVERLAP)
    slot = tl.program_id(0).to(tl.int64)
    state += slot * fields.FIELDS
    prefetch_tables(state, tables, table_words, HAS_CONTROLS)  # no step changes them
    if tl.load(state + fields.DONE) != 0:
        await_previous(OVERLAP)
        return
    if HAS_CONTROLS:
        follow_last_token(state, tables)  # no earlier kernel of a step touches what it changes
    raw, row, is_beam = logits + slot * logits_stride, processed + slot * processed_stride, candidates > 1
    position, random_key = tl.load(state + fields.POSITION), tl.load(state + fields.RANDOM_KEY)
    samples = tl.load(state + fields.DO_SAMPLE) != 0

    # Most slots ban at most their end tokens. They need no copy to work on, and so no second pass.
    is_processed, has_choices = samples | needs_processing(state, HAS_CONTROLS), tl.load(state + fields.CHOICES) != 0
    await_previous(OVERLAP)

    normalizer, leaders = _survey(raw, vocabulary, row, is_processed, has_choices, LANES)
    shift = tl.where(is_beam, normalizer, 0.0)  # beams process log-probabilities, the others logits
    if is_processed:
        tl.debug_barrier()
        past = slot * history_stride
        process(row, raw, vocabulary, shift, state, history + past, gathered + past, tables, HAS_CONTROLS)

    renormalizes = is_beam & (tl.load(state + fields.RENORMALIZES) != 0)
    if MAY_SAMPLE and samples:
        temperature = load_float(state + fields.TEMPERATURE)
        end_count = tl.load(tables + tl.load(state + fields.END_TOKENS))
        fewest_kept = tl.where(is_beam, 1 + end_count, 1)  # a beam keeps a token besides those
        floor = _sampling_floor(row, vocabulary, state, temperature, fewest_kept, BLOCK)
        if HAS_CONTROLS and renormalizes:
            largest = _largest(row, vocabulary, BLOCK)
            total = _weigh(row, vocabulary, floor, largest, temperature, BLOCK)
            shift = tl.where(largest > -INFINITY, largest + temperature * tl.log(total), shift)
        for first in range(0, vocabulary, BLOCK):
            ids, values = _block(row, first, vocabulary, BLOCK)
            noisy = (values - shift) / temperature + _gumbel_noise(random_key, position, ids)
            tl.debug_barrier()
            tl.store(row + ids, tl.where(values < floor, -INFINITY, noisy), mask=ids < vocabulary)
        tl.debug_barrier()

    if is_processed:
        logsumexp, leaders = _survey(row, vocabulary, None, False, False, LANES)
        if HAS_CONTROLS:
            shift = tl.where(renormalizes & (logsumexp > -INFINITY), logsumexp, shift)
    else:
        row = raw
    for place in range(slot * candidates, (slot + 1) * candidates):
        best = tl.max(leaders)
        while (_unpacked(best)[1] > -INFINITY) & ~is_processed & is_too_early(_unpacked(best)[0], state, tables):
            leaders = _without(leaders, best, row, vocabulary)
            best = tl.max(leaders)
        token, rank = _unpacked(best)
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
        if is_beam:
            leaders = _without(leaders, best, row, vocabulary)
    tl.debug_barrier()
    own = slot * candidates
    mark_ends(tokens + own, ranks + own, ends + own, candidates, state, tables, HAS_CONTROLS)


@triton.jit
def _block(row: tl.tensor, first: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    ids = first + tl.arange(0, BLOCK)
    return ids, tl.load(row + ids, mask=ids < size, other=-INFINITY)


@triton.jit
def _largest(row: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    largest = -INFINITY
    for first in range(0, size, BLOCK):
        _, values = _block(row, first, size, BLOCK)
        largest = tl.maximum(largest, tl.max(values))
    return largest


@triton.jit
def _survey(
    row: tl.tensor, size: tl.tensor, copy: tl.tensor, copies: tl.tensor, bans: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its logsumexp, and each lane's best of the tokens that are LANES apart, so that candidates take no pass.

    If it `copies`, it writes the row to `copy`, or minus infinity if it also `bans`.
    """
    largest, tokens = tl.full((LANES,), -INFINITY, tl.float32), tl.zeros((LANES,), tl.int32)
    bases, totals = tl.full((LANES,), _LOWEST, tl.float32), tl.zeros((LANES,), tl.float32)
    for first in range(0, size, _UNROLL * LANES):
        ids = first + LANES * tl.arange(0, _UNROLL)[:, None] + tl.arange(0, LANES)[None, :]
        values = tl.load(row + ids, mask=ids < size, other=-INFINITY)
        if copy is not None and copies:
            tl.store(copy + ids, tl.where(bans, -INFINITY, values), mask=ids < size)
        tops = tl.max(tl.where(values == values, values, -INFINITY), 0)
        tokens = tl.where(tops > largest, tl.min(tl.where(values == tops[None, :], ids, size), 0), tokens)
        largest = tl.maximum(largest, tops)
        new_bases = tl.maximum(bases, tops)
        bases, totals = new_bases, totals * tl.exp(bases - new_bases) + tl.sum(tl.exp(values - new_bases[None, :]), 0)
    base = tl.max(bases)
    return base + tl.log(tl.sum(totals * tl.exp(bases - base))), _packed(tokens, largest)


@triton.jit
def _without(leaders: tl.tensor, taken: tl.tensor, row: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The lane of the one that was taken gets its next best."""
    LANES: tl.constexpr = leaders.shape[0]
    lane = _unpacked(taken)[0] % LANES
    best = _packed(tl.zeros((32,), tl.int32), tl.full((32,), -INFINITY, tl.float32))
    for first in range(lane, size, 32 * LANES):
        ids = first + LANES * tl.arange(0, 32)
        values = tl.load(row + ids, mask=ids < size, other=-INFINITY)
        keys = _packed(ids, values)
        best = tl.where((values > -INFINITY) & (keys < taken), tl.maximum(best, keys), best)
    return tl.where(tl.arange(0, LANES) == lane, tl.max(best), leaders)


@triton.jit
def _packed(tokens: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Integers that are ordered by value, and then by the lowest id."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))  # minus zero ties with zero
    return (bits ^ bits >> 31 & 0x7FFFFFFF).to(tl.int64) << 32 | (0x7FFFFFFF - tokens).to(tl.int64)


@triton.jit
def _unpacked(key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bits = (key >> 32).to(tl.int32)
    return 0x7FFFFFFF - key.to(tl.int32), (bits ^ bits >> 31 & 0x7FFFFFFF).to(tl.float32, bitcast=True)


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
        largest = _largest(row, size, BLOCK)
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

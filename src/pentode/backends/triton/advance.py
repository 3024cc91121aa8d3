"""Move slots on by one token: each by its first candidate, or a group of beams by its best candidates."""

import triton
import triton.language as tl

from pentode.backends.sampling_arguments import advance_arguments, advance_beams_arguments
from pentode.backends.triton.common import INFINITY, release_and_await
from pentode.backends.triton.fields import (
    DONE,
    FIELDS,
    HOPES_FOR_LONGEST,
    LENGTH_PENALTY,
    MAX_TOKENS,
    POSITION,
    STOPS_EARLY,
    TOKEN,
)
from pentode.backends.triton.launch import Launch
from pentode.core.sizes import ceil_div, next_power_of_two
from pentode.ir.plan import Advance, AdvanceBeams

_SLOTS = 32  # in a program
_COLUMNS = tl.constexpr(64)  # of a table, moved at a time
_LOWEST = tl.constexpr(-3e38)


def advance_launch(step: Advance) -> Launch:
    arguments = dict(advance_arguments(step), count=step.slots.count, capacity=step.slots.capacity, SLOTS=_SLOTS)
    return Launch(advance, (ceil_div(step.slots.count, _SLOTS),), arguments, warps=1)


@triton.jit(do_not_specialize=["count", "capacity"])
def advance(
    tokens: tl.tensor,
    gains: tl.tensor,
    state: tl.tensor,
    scores: tl.tensor,
    history: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    end_tokens: tl.tensor,
    ENDS: tl.constexpr,
    SLOTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release_and_await(OVERLAP)
    slots = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    state, exists = state + slots * FIELDS, slots < count
    live = tl.load(state + DONE, mask=exists, other=1) == 0
    token, length = tl.load(tokens + slots, mask=exists), tl.load(state + POSITION, mask=exists) + 1
    score = tl.load(scores + slots, mask=exists) + tl.load(gains + slots, mask=exists)
    ends = _is_among(token, end_tokens + tl.where(exists, slots, 0) * ENDS, ENDS)
    is_done = ends | (length == tl.load(state + MAX_TOKENS, mask=exists))
    tl.store(history + slots * (capacity + 1) + length, token, mask=live)
    tl.store(scores + slots, score, mask=live)
    tl.store(state + TOKEN, token, mask=live)
    tl.store(state + POSITION, length, mask=live)
    tl.store(state + DONE, is_done.to(tl.int32), mask=live)


def advance_beams_launch(step: AdvanceBeams) -> Launch:
    slots, beams = step.slots, step.beams
    lanes = max(8, next_power_of_two(beams))
    blocks = {"BEAMS": lanes, "CANDIDATES": lanes * next_power_of_two(step.candidates.count // beams)}
    arguments = dict(advance_beams_arguments(step), capacity=slots.capacity, **blocks)
    return Launch(advance_beams, (slots.count // beams,), arguments, warps=1)


@triton.jit(do_not_specialize=["beams", "capacity"])
def advance_beams(
    tokens: tl.tensor,
    gains: tl.tensor,
    ranks: tl.tensor,
    state: tl.tensor,
    scores: tl.tensor,
    history: tl.tensor,
    cache_indirection: tl.tensor,
    finished_tokens: tl.tensor,
    finished_lengths: tl.tensor,
    finished_scores: tl.tensor,
    float_state: tl.tensor,
    beams: tl.tensor,
    capacity: tl.tensor,
    end_tokens: tl.tensor,
    ENDS: tl.constexpr,
    BEAMS: tl.constexpr,
    CANDIDATES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release_and_await(OVERLAP)
    first, width, candidates = tl.program_id(0) * beams, capacity + 1, (1 + ENDS) * beams
    if tl.load(state + first * FIELDS + DONE) != 0:
        return
    length, limit = tl.load(state + first * FIELDS + POSITION) + 1, tl.load(state + first * FIELDS + MAX_TOKENS)
    stops_early, hopes_for_longest = (
        tl.load(state + first * FIELDS + STOPS_EARLY),
        tl.load(state + first * FIELDS + HOPES_FOR_LONGEST),
    )
    length_penalty = tl.load(float_state + first * FIELDS + LENGTH_PENALTY)
    divisor = _power(length, length_penalty)
    beam, candidate = tl.arange(0, BEAMS), tl.arange(0, CANDIDATES)
    slots, is_beam = first + beam, beam < beams

    # Each beam's candidates are in order, so the best candidates come from merging them.
    running, taken = tl.load(scores + slots, mask=is_beam, other=0), tl.zeros((BEAMS,), tl.int32)
    picks = tl.zeros((CANDIDATES,), tl.int32)
    for index in range(candidates):
        heads = slots * candidates + taken
        best = _first_largest(running + tl.load(ranks + heads, mask=is_beam, other=0), is_beam)
        picks = tl.where(candidate == index, _element(heads, best), picks)
        taken += (beam == best).to(tl.int32)
    parents, words = picks // candidates, tl.load(tokens + picks)
    totals = tl.load(scores + parents) + tl.load(gains + picks)

    # Sampled candidates are drawn by rank, but then compete on their scores.
    kept = tl.load(finished_scores + slots, mask=is_beam, other=INFINITY)
    new_parents, new_words, heirs, is_waiting = slots, beam, 0, candidate < candidates
    for place in range(candidates):
        chosen, worst = _first_largest(totals, is_waiting), _first_largest(-kept, is_beam)
        parent, word, total = _element(parents, chosen), _element(words, chosen), _element(totals, chosen)
        is_waiting &= candidate != chosen
        ends, score = _is_among(word, end_tokens + first * ENDS, ENDS), total / divisor
        if (place < beams) & (ends | (length == limit)) & (score > _element(kept, worst)):
            source, destination = history + parent * width, finished_tokens + (first + worst) * width
            for column in range(0, length + 1, _COLUMNS):
                columns = column + tl.arange(0, _COLUMNS)
                tl.store(destination + columns, tl.load(source + columns, columns < length, word), columns <= length)
            tl.store(finished_lengths + first + worst, length)
            kept = tl.where(beam == worst, score, kept)
        if not ends:
            new_parents, new_words = (
                tl.where(beam == heirs, parent, new_parents),
                tl.where(beam == heirs, word, new_words),
            )
            running = tl.where(beam == heirs, total, running)
            heirs += 1
    _reorder(history, width, new_parents, slots, is_beam, length)
    _reorder(cache_indirection, capacity, new_parents, slots, is_beam, length)

    worst_kept = tl.min(kept)
    hope = _element(running, 0) / tl.where(hopes_for_longest != 0, _power(limit, length_penalty), divisor)
    settled = (worst_kept > -INFINITY) & ((stops_early != 0) | (hope <= worst_kept))
    tl.store(finished_scores + slots, kept, mask=is_beam)
    tl.store(scores + slots, running, mask=is_beam)
    tl.store(history + slots * width + length, new_words, mask=is_beam)
    tl.store(state + slots * FIELDS + TOKEN, new_words, mask=is_beam)
    tl.store(state + slots * FIELDS + POSITION, length, mask=is_beam)
    tl.store(state + slots * FIELDS + DONE, (settled | (length == limit)).to(tl.int32), mask=is_beam)


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp2(exponent * tl.log2(base.to(tl.float32)))


@triton.jit
def _is_among(token: tl.tensor, tokens: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    found = token == tl.load(tokens)
    for index in tl.static_range(1, COUNT):
        found |= token == tl.load(tokens + index)
    return found


@triton.jit
def _first_largest(values: tl.tensor, eligible: tl.tensor) -> tl.tensor:
    """Always an eligible index, even among infinities and NaN."""
    return tl.argmax(tl.where(eligible, tl.where(values > _LOWEST, values, _LOWEST), -INFINITY), 0)


@triton.jit
def _element(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0))


@triton.jit
def _reorder(
    table: tl.tensor, width: tl.tensor, sources: tl.tensor, rows: tl.tensor, is_row: tl.tensor, length: tl.tensor
) -> None:
    for column in range(0, length, _COLUMNS):
        columns = column + tl.arange(0, _COLUMNS)[None, :]
        inside = is_row[:, None] & (columns < length)
        moved = tl.load(table + sources[:, None] * width + columns, mask=inside)
        tl.debug_barrier()
        tl.store(table + rows[:, None] * width + columns, moved, mask=inside)

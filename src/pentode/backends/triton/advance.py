"""Move slots on by one token: each by its first candidate, or a group of beams by its best candidates."""

import triton
import triton.language as tl

from pentode.backends.sampling_arguments import advance_arguments, advance_beams_arguments
from pentode.backends.triton import fields
from pentode.backends.triton.common import INFINITY, release_and_await
from pentode.backends.triton.fields import FIELDS, load_float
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
    ends: tl.tensor,
    logprobs: tl.tensor,
    gains: tl.tensor,
    state: tl.tensor,
    scores: tl.tensor,
    history: tl.tensor,
    past_logprobs: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    SLOTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release_and_await(OVERLAP)
    lanes = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    slots = tl.minimum(lanes, count - 1)
    state += slots * FIELDS
    live, length = (lanes < count) & (tl.load(state + fields.DONE) == 0), tl.load(state + fields.POSITION) + 1
    token, logprob, score = (
        tl.load(tokens + slots),
        tl.load(logprobs + slots),
        tl.load(scores + slots) + tl.load(gains + slots),
    )
    is_full = length == tl.load(state + fields.PREFIX_LENGTH) + tl.load(state + fields.MAX_TOKENS)
    has_ended = (tl.load(ends + slots) != 0) | is_full | (score == -INFINITY)
    done = tl.where(has_ended, fields.ENDED, fields.PAUSED * tl.load(state + fields.PAUSES))
    tl.store(history + slots * (capacity + 1) + length, token, mask=live)
    tl.store(past_logprobs + slots * (capacity + 1) + length, logprob, mask=live)
    tl.store(scores + slots, score, mask=live)
    tl.store(state + fields.TOKEN, token, mask=live)
    tl.store(state + fields.POSITION, length, mask=live)
    tl.store(state + fields.DONE, done, mask=live)


def advance_beams_launch(step: AdvanceBeams) -> Launch:
    slots, beams = step.slots, step.beams
    lanes = max(8, next_power_of_two(beams))
    blocks = {"BEAMS": lanes, "CANDIDATES": lanes * next_power_of_two(step.candidates.count // beams)}
    arguments = dict(advance_beams_arguments(step), capacity=slots.capacity, **blocks)
    return Launch(advance_beams, (slots.count // beams,), arguments, warps=1)


@triton.jit(do_not_specialize=["beams", "candidates", "capacity"])
def advance_beams(
    tokens: tl.tensor,
    ends: tl.tensor,
    logprobs: tl.tensor,
    gains: tl.tensor,
    ranks: tl.tensor,
    state: tl.tensor,
    scores: tl.tensor,
    history: tl.tensor,
    past_logprobs: tl.tensor,
    cache_indirection: tl.tensor,
    finished_tokens: tl.tensor,
    finished_logprobs: tl.tensor,
    finished_lengths: tl.tensor,
    finished_scores: tl.tensor,
    beams: tl.tensor,
    candidates: tl.tensor,
    capacity: tl.tensor,
    BEAMS: tl.constexpr,
    CANDIDATES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    release_and_await(OVERLAP)
    first, width = tl.program_id(0) * beams, capacity + 1
    shared = state + first * FIELDS
    if tl.load(shared + fields.DONE) != 0:
        return
    length, limit = tl.load(shared + fields.POSITION) + 1, tl.load(shared + fields.MAX_TOKENS)
    written, length_penalty = (
        length - tl.load(shared + fields.PREFIX_LENGTH),
        load_float(shared + fields.LENGTH_PENALTY),
    )
    beam, candidate, divisor = tl.arange(0, BEAMS), tl.arange(0, CANDIDATES), _power(written, length_penalty)
    slots, is_beam = first + beam, beam < beams

    # Each beam's candidates are in order, so the best candidates come from merging them.
    running, taken = tl.load(scores + slots, mask=is_beam, other=0), tl.zeros((BEAMS,), tl.int32)
    picks = tl.zeros((CANDIDATES,), tl.int32)  # they count over all slots' candidates
    for index in range(candidates):
        heads = slots * candidates + taken
        best = _first_largest(running + tl.load(ranks + heads, mask=is_beam, other=0), is_beam)
        picks = tl.where(candidate == index, _element(heads, best), picks)
        taken += (beam == best).to(tl.int32)
    totals, are_ends = tl.load(scores + picks // candidates) + tl.load(gains + picks), tl.load(ends + picks)

    # Sampled candidates are drawn by rank, but then compete on their scores.
    kept, running = (
        tl.load(finished_scores + slots, mask=is_beam, other=INFINITY),
        tl.full((BEAMS,), -INFINITY, tl.float32),
    )
    heirs, alive, is_waiting = slots * candidates, 0, candidate < candidates
    for place in range(candidates):
        chosen, worst = _first_largest(totals, is_waiting), _first_largest(-kept, is_beam)
        pick, total, is_end = _element(picks, chosen), _element(totals, chosen), _element(are_ends, chosen) != 0
        is_waiting &= candidate != chosen
        if (place < beams) & (is_end | (written == limit)) & (total / divisor > _element(kept, worst)):
            origin, destination = pick // candidates * width, (first + worst) * width
            _copy_with(finished_tokens + destination, history + origin, length, tl.load(tokens + pick))
            _copy_with(finished_logprobs + destination, past_logprobs + origin, length, tl.load(logprobs + pick))
            tl.store(finished_lengths + first + worst, length)
            kept = tl.where(beam == worst, total / divisor, kept)
        if ~is_end & (total != -INFINITY):
            heirs, running = tl.where(beam == alive, pick, heirs), tl.where(beam == alive, total, running)
            alive += 1

    parents, is_alive = heirs // candidates, is_beam & (beam < alive)
    words, word_logprobs = (
        tl.load(tokens + heirs, mask=is_alive, other=0),
        tl.load(logprobs + heirs, mask=is_alive, other=0),
    )
    node = tl.load(state + parents * FIELDS + fields.CHOICE_NODE, mask=is_beam)
    stop_state = tl.load(state + parents * FIELDS + fields.STOP_STATE, mask=is_beam)
    for column in range(0, length, _COLUMNS):
        columns = column + tl.arange(0, _COLUMNS)[None, :]
        inside, origins, rows = is_beam[:, None] & (columns < length), parents[:, None], slots[:, None]
        moved_tokens = tl.load(history + origins * width + columns, mask=inside)
        moved_logprobs = tl.load(past_logprobs + origins * width + columns, mask=inside)
        moved_rows = tl.load(cache_indirection + origins * capacity + columns, mask=inside)
        tl.debug_barrier()
        tl.store(history + rows * width + columns, moved_tokens, mask=inside)
        tl.store(past_logprobs + rows * width + columns, moved_logprobs, mask=inside)
        tl.store(cache_indirection + rows * capacity + columns, moved_rows, mask=inside)

    worst_kept, is_hopeful = tl.min(kept), tl.load(shared + fields.HOPES_FOR_LONGEST) != 0
    hope = _element(running, 0) / tl.where(is_hopeful, _power(limit, length_penalty), divisor)
    is_settled = (hope <= worst_kept) | ((tl.load(shared + fields.STOPS_EARLY) != 0) & (worst_kept > -INFINITY))
    done = tl.where(is_settled | (written == limit), fields.ENDED, fields.PAUSED * tl.load(shared + fields.PAUSES))
    tl.store(finished_scores + slots, kept, mask=is_beam)
    tl.store(scores + slots, running, mask=is_beam)
    tl.store(history + slots * width + length, words, mask=is_beam)
    tl.store(past_logprobs + slots * width + length, word_logprobs, mask=is_beam)
    state += slots * FIELDS
    tl.store(state + fields.TOKEN, words, mask=is_beam)
    tl.store(state + fields.POSITION, length, mask=is_beam)
    tl.store(state + fields.DONE, done, mask=is_beam)
    tl.store(state + fields.CHOICE_NODE, node, mask=is_beam)
    tl.store(state + fields.STOP_STATE, stop_state, mask=is_beam)


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp2(exponent * tl.log2(base.to(tl.float32)))


@triton.jit
def _first_largest(values: tl.tensor, eligible: tl.tensor) -> tl.tensor:
    """Always an eligible index, even among infinities and NaN."""
    return tl.argmax(tl.where(eligible, tl.where(values > _LOWEST, values, _LOWEST), -INFINITY), 0)


@triton.jit
def _element(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0))


@triton.jit
def _copy_with(destination: tl.tensor, source: tl.tensor, length: tl.tensor, last: tl.tensor) -> None:
    for column in range(0, length + 1, _COLUMNS):
        columns = column + tl.arange(0, _COLUMNS)
        tl.store(destination + columns, tl.load(source + columns, columns < length, last), columns <= length)

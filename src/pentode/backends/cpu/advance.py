"""Move slots on by one token: each by its first candidate, or a group of beams by its best candidates."""

import math
from collections.abc import Callable

from pentode.backends.cpu.ir import F32, I32, Value, Variable, loop, maximum, select, when
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.maths import exp, log
from pentode.backends.cpu.pointer import Pointer
from pentode.backends.sampling_arguments import advance_arguments, advance_beams_arguments
from pentode.ir.plan import Advance, AdvanceBeams
from pentode.ir.slots import ENDED, PAUSED, Field

_LOWEST = -3e38  # stands in for minus infinity and NaN, so that every candidate gets its turn


def advance_task(step: Advance) -> Task:
    return advance.task(1, slots=step.slots.count, **advance_arguments(step))


@kernel
def advance(chunk: Chunk, slots: Value, state: Pointer, **buffers: Pointer) -> None:
    for slot in loop(0, slots):
        with when(state.row(slot)[Field.DONE].equals(0)):
            append(slot, slot, state, **buffers)


def append(
    slot: Value,
    candidate: Value,
    state: Pointer,
    tokens: Pointer,
    ends: Pointer,
    logprobs: Pointer,
    gains: Pointer,
    scores: Pointer,
    history: Pointer,
    past_logprobs: Pointer,
) -> None:
    fields = state.row(slot)
    fields[Field.POSITION] = length = fields[Field.POSITION] + 1
    history.row(slot)[length] = fields[Field.TOKEN] = tokens[candidate]
    past_logprobs.row(slot)[length] = logprobs[candidate]
    scores[slot] += gains[candidate]
    is_full = length.equals(fields[Field.PREFIX_LENGTH] + fields[Field.MAX_TOKENS])
    has_ended = (ends[candidate] > 0) | is_full | scores[slot].equals(-math.inf)
    fields[Field.DONE] = select(has_ended, ENDED, PAUSED * fields[Field.PAUSES])


def advance_beams_task(step: AdvanceBeams) -> Task:
    groups, work_rows = step.slots.count // step.beams, 7
    return advance_beams.task(
        groups, scratch_bytes=4 * work_rows * step.candidates.count, **advance_beams_arguments(step)
    )


@kernel
def advance_beams(
    chunk: Chunk,
    tokens: Pointer,
    ends: Pointer,
    logprobs: Pointer,
    gains: Pointer,
    ranks: Pointer,
    state: Pointer,
    scores: Pointer,
    history: Pointer,
    past_logprobs: Pointer,
    cache_indirection: Pointer,
    finished_tokens: Pointer,
    finished_logprobs: Pointer,
    finished_lengths: Pointer,
    finished_scores: Pointer,
    beams: Value,
    candidates: Value,
) -> None:
    first, fields = chunk.index * beams, state.row(chunk.index * beams)
    length, limit = fields[Field.POSITION] + 1, fields[Field.MAX_TOKENS]
    written, work = length - fields[Field.PREFIX_LENGTH], chunk.scratch.view(I32, candidates)
    taken, picks, heirs, parents, column = (work.row(i) for i in range(5))  # a pick counts over all slots' candidates
    totals, waiting = work.row(5).view(F32), work.row(6).view(F32)
    sequences = (history, finished_tokens, tokens), (past_logprobs, finished_logprobs, logprobs)

    def divisor(length: Value) -> Value:
        return exp(fields.view(F32)[Field.LENGTH_PENALTY] * log(length.to(F32)))

    def worst_finished() -> Value:
        return first + _first_largest(beams, lambda beam: -finished_scores[first + beam])

    def inherit(table: Pointer) -> None:
        """One column."""
        for beam in loop(0, beams):
            column[beam] = table.view(I32, table.stride).row(parents[beam])[0]
        for beam in loop(0, beams):
            table.view(I32, table.stride).row(first + beam)[0] = column[beam]

    with when(fields[Field.DONE].equals(0)):
        # Each beam's candidates are in order, so the best candidates come from merging them.
        for beam in loop(0, beams):
            taken[beam], parents[beam] = (first + beam) * candidates, first + beam
        for index in loop(0, candidates):
            beam = _first_largest(beams, lambda beam: scores[first + beam] + ranks[taken[beam]])
            picks[index], totals[index] = taken[beam], scores[first + beam] + gains[taken[beam]]
            waiting[index] = maximum(totals[index], _LOWEST)
            taken[beam] += 1

        # Sampled candidates are drawn by rank, but then compete on their scores.
        alive = Variable(0)
        for place in loop(0, candidates):
            index = _first_largest(candidates, lambda index: waiting[index])
            waiting[index] = -math.inf
            pick, parent, is_end = picks[index], picks[index] // candidates, ends[picks[index]] > 0
            worst, score = worst_finished(), totals[index] / divisor(written)
            with when((place < beams) & (is_end | written.equals(limit)) & (score > finished_scores[worst])):
                for past, finished, new in sequences:
                    for position in loop(0, length):
                        finished.row(worst)[position] = past.row(parent)[position]
                    finished.row(worst)[length] = new[pick]
                finished_lengths[worst], finished_scores[worst] = length, score
            with when(~is_end & ~totals[index].equals(-math.inf) & (alive.value < beams)):
                heirs[alive.value], parents[alive.value], scores[first + alive.value] = pick, parent, totals[index]
                alive.value += 1
        for beam in loop(alive.value, beams):
            heirs[beam], scores[first + beam] = 0, -math.inf

        for table in (history, past_logprobs, cache_indirection):
            for position in loop(0, length):
                inherit(table + position)
        for field in (Field.CHOICE_NODE, Field.STOP_STATE):
            inherit(state + field)

        worst_kept = finished_scores[worst_finished()]
        hope = scores[first] / divisor(select(fields[Field.HOPES_FOR_LONGEST] > 0, limit, written))
        is_settled = (hope <= worst_kept) | ((fields[Field.STOPS_EARLY] > 0) & (worst_kept > -math.inf))
        done = select(is_settled | written.equals(limit), ENDED, PAUSED * fields[Field.PAUSES])
        for beam in loop(0, beams):
            for past, _, new in sequences:
                past.row(first + beam)[length] = select(beam < alive.value, new[heirs[beam]], 0)
            own = state.row(first + beam)
            own[Field.TOKEN], own[Field.POSITION], own[Field.DONE] = history.row(first + beam)[length], length, done


def _first_largest(count: Value, key: Callable[[Value], Value]) -> Value:
    best = Variable(0)
    for index in loop(1, count):
        best.value = select(key(index) > key(best.value), index, best.value)
    return best.value

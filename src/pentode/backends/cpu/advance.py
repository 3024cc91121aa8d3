"""Move slots on by one token: each by its first candidate, or a group of beams by its best candidates."""

import math
from collections.abc import Callable
from functools import reduce
from operator import or_

from pentode.backends.cpu.ir import F32, I32, Value, Variable, loop, maximum, select, when
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.maths import exp, log
from pentode.backends.cpu.pointer import Pointer
from pentode.backends.sampling_arguments import advance_arguments, advance_beams_arguments
from pentode.ir.plan import Advance, AdvanceBeams
from pentode.ir.slots import Field

_LOWEST = -3e38  # stands in for minus infinity and NaN, so that every candidate gets its turn


def advance_task(step: Advance) -> Task:
    return advance.task(1, slots=step.slots.count, **advance_arguments(step))


@kernel
def advance(
    chunk: Chunk,
    tokens: Pointer,
    gains: Pointer,
    state: Pointer,
    scores: Pointer,
    history: Pointer,
    slots: Value,
    end_tokens: Pointer,
    ENDS: int,
) -> None:
    for slot in loop(0, slots):
        fields = state.row(slot)
        with when(fields[Field.DONE].equals(0)):
            token, length = tokens.row(slot)[0], fields[Field.POSITION] + 1
            history.row(slot)[length] = fields[Field.TOKEN] = token
            scores[slot] += gains.row(slot)[0]
            fields[Field.POSITION] = length
            fields[Field.DONE] = _is_among(token, end_tokens.row(slot), ENDS) | length.equals(fields[Field.MAX_TOKENS])


def advance_beams_task(step: AdvanceBeams) -> Task:
    groups, work_rows = step.slots.count // step.beams, 7
    return advance_beams.task(
        groups, scratch_bytes=4 * work_rows * step.candidates.count, **advance_beams_arguments(step)
    )


@kernel
def advance_beams(
    chunk: Chunk,
    tokens: Pointer,
    gains: Pointer,
    ranks: Pointer,
    state: Pointer,
    scores: Pointer,
    history: Pointer,
    cache_indirection: Pointer,
    finished_tokens: Pointer,
    finished_lengths: Pointer,
    finished_scores: Pointer,
    float_state: Pointer,
    beams: Value,
    end_tokens: Pointer,
    ENDS: int,
) -> None:
    first, candidates = chunk.index * beams, (1 + ENDS) * beams
    length, limit = state.row(first)[Field.POSITION] + 1, state.row(first)[Field.MAX_TOKENS]
    work = chunk.scratch.view(I32, candidates)
    taken, parents, words, heirs, column = (work.row(i) for i in range(5))
    totals, waiting = work.row(5).view(F32), work.row(6).view(F32)

    def divisor(length: Value) -> Value:
        return exp(float_state.row(first)[Field.LENGTH_PENALTY] * log(length.to(F32)))

    def worst_finished() -> Value:
        return first + _first_largest(beams, lambda beam: -finished_scores[first + beam])

    with when(state.row(first)[Field.DONE].equals(0)):
        # Each beam's candidates are in order, so the best candidates come from merging them.
        for beam in loop(0, beams):
            taken[beam] = heirs[beam] = 0
        for index in loop(0, candidates):
            beam = _first_largest(beams, lambda beam: scores[first + beam] + ranks.row(first + beam)[taken[beam]])
            slot, candidate = first + beam, taken[beam]
            parents[index], words[index] = slot, tokens.row(slot)[candidate]
            totals[index] = scores[slot] + gains.row(slot)[candidate]
            waiting[index] = maximum(totals[index], _LOWEST)
            taken[beam] += 1

        # Sampled candidates are drawn by rank, but then compete on their scores.
        heir_count = Variable(0)
        for place in loop(0, candidates):
            index = _first_largest(candidates, lambda index: waiting[index])
            waiting[index] = -math.inf
            ends = _is_among(words[index], end_tokens.row(first), ENDS)
            worst, score = worst_finished(), totals[index] / divisor(length)
            with when((place < beams) & (ends | length.equals(limit)) & (score > finished_scores[worst])):
                for position in loop(0, length):
                    finished_tokens.row(worst)[position] = history.row(parents[index])[position]
                finished_tokens.row(worst)[length] = words[index]
                finished_lengths[worst], finished_scores[worst] = length, score
            with when(~ends & (heir_count.value < beams)):
                heirs[heir_count.value], scores[first + heir_count.value] = index, totals[index]
                heir_count.value += 1

        for table in (history, cache_indirection):
            for position in loop(0, length):
                for beam in loop(0, beams):
                    column[beam] = table.row(parents[heirs[beam]])[position]
                for beam in loop(0, beams):
                    table.row(first + beam)[position] = column[beam]

        worst_kept = finished_scores[worst_finished()]
        hope = scores[first] / divisor(select(state.row(first)[Field.HOPES_FOR_LONGEST] > 0, limit, length))
        settled = (worst_kept > -math.inf) & ((state.row(first)[Field.STOPS_EARLY] > 0) | (hope <= worst_kept))
        for beam in loop(0, beams):
            fields = state.row(first + beam)
            history.row(first + beam)[length] = fields[Field.TOKEN] = words[heirs[beam]]
            fields[Field.POSITION], fields[Field.DONE] = length, settled | length.equals(limit)


def _is_among(token: Value, tokens: Pointer, count: int) -> Value:
    return reduce(or_, (token.equals(tokens[index]) for index in range(count)))


def _first_largest(count: Value, key: Callable[[Value], Value]) -> Value:
    best = Variable(0)
    for index in loop(1, count):
        best.value = select(key(index) > key(best.value), index, best.value)
    return best.value

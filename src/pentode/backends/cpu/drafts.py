"""Fork slots along drafts from their sources, and keep the tokens that the model agrees with."""

from pentode.backends.cpu.advance import append
from pentode.backends.cpu.ir import Value, Variable, as_value, loop, maximum, minimum, select, when
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.pointer import Pointer, sweep
from pentode.backends.cpu.processors import Processors
from pentode.backends.sampling_arguments import advance_arguments
from pentode.ir.drafts import MATCHED_TOKENS, Accept, Draft
from pentode.ir.plan import Advance
from pentode.ir.slots import Field

_LANES = 16


def draft_task(step: Draft) -> Task:
    slots, forks = step.slots, step.forks
    return draft.task(
        1,
        state=slots.state,
        history=slots.history,
        cache_indirection=slots.cache_indirection,
        tables=step.tables,
        fork_state=forks.state,
        fork_history=forks.history,
        fork_indirection=forks.cache_indirection,
        owners=step.owners,
        counts=step.counts,
        slots=slots.count,
        most_forks=forks.count,
    )


@kernel
def draft(
    chunk: Chunk,
    state: Pointer,
    history: Pointer,
    cache_indirection: Pointer,
    tables: Pointer,
    fork_state: Pointer,
    fork_history: Pointer,
    fork_indirection: Pointer,
    owners: Pointer,
    counts: Pointer,
    slots: Value,
    most_forks: Value,
) -> None:
    running, made, drafted = Variable(0), Variable(0), Variable(0)
    for slot in loop(0, slots):
        running.value += state.row(slot)[Field.DONE].equals(0)

    for slot in loop(0, slots):
        fields, past = state.row(slot), history.row(slot)
        with when(fields[Field.DONE].equals(0)):
            position, source = fields[Field.POSITION], tables + fields[Field.SOURCE_IDS]
            start, run = _best_match(source + 1, source[0], past, position + 1)
            unwritten = fields[Field.PREFIX_LENGTH] + fields[Field.MAX_TOKENS] - position
            room = minimum(minimum(source[0] - start, unwritten - 1), most_forks - running.value - drafted.value)
            declines = (fields[Field.DO_SAMPLE] | fields[Field.PAUSES] | fields[Field.SOURCE_NGRAM_SIZE]) > 0
            length = select(declines, 0, maximum(minimum(2 * run - running.value, room), 0))

            for depth in loop(0, length + 1):
                fork = made.value + depth
                own, own_past = fork_state.row(fork), fork_history.row(fork)
                owners[fork] = slot
                _copy(own, fork_state.row(fork - 1).unless(depth.equals(0), fields), len(Field))
                _copy(own_past, past, position + 1)
                _copy(own_past + position + 1, source + 1 + start, depth)
                _copy(fork_indirection.row(fork), cache_indirection.row(slot), position + depth + 1)
                with when(depth > 0):
                    Processors(own, own_past, tables, has_controls=True).follow_last_token()
                    own[Field.TOKEN], own[Field.POSITION] = own_past[position + depth], position + depth
            made.value += length + 1
            drafted.value += length
    counts[0], counts[1] = made.value, drafted.value


def _best_match(source: Pointer, size: Value, past: Pointer, length: Value) -> tuple[Value, Value]:
    """Where the source goes on after it, and how many of the last tokens agree without a break."""
    best, start, best_run = Variable(0), Variable(0), Variable(0)
    for end in loop(1, size):
        with when(source[end - 1].equals(past[length - 1])):
            agreement, run = Variable(0), Variable(0)
            for back in loop(0, minimum(minimum(end, length), MATCHED_TOKENS)):
                with when(source[end - 1 - back].equals(past[length - 1 - back])):
                    agreement.value |= as_value(1) << MATCHED_TOKENS - back
                    run.value += run.value.equals(back)
            with when(agreement.value > best.value):
                best.value, start.value, best_run.value = agreement.value, end, run.value
    return start.value, best_run.value


def _copy(destination: Pointer, source: Pointer, count: Value | int) -> None:
    for offset, mask in sweep(count, _LANES):
        (destination + offset).store((source + offset).load(_LANES, mask), mask)


def accept_task(step: Accept) -> Task:
    arguments = advance_arguments(Advance(step.candidates, step.slots))
    return accept.task(1, fork_state=step.forks.state, owners=step.owners, forks=step.forks.count, **arguments)


@kernel
def accept(
    chunk: Chunk, fork_state: Pointer, owners: Pointer, forks: Value, state: Pointer, **buffers: Pointer
) -> None:
    for fork in loop(0, forks):
        own, fields = fork_state.row(fork), state.row(owners[fork])
        is_reached = fields[Field.TOKEN].equals(own[Field.TOKEN]) & fields[Field.POSITION].equals(own[Field.POSITION])
        with when(is_reached & fields[Field.DONE].equals(0)):
            for field in (Field.CHOICE_NODE, Field.STOP_STATE):
                fields[field] = own[field]
            append(owners[fork], fork, state, **buffers)

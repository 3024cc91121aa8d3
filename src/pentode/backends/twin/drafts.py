"""The twins of the steps of speculative decoding."""

from pentode.backends.twin.processors import Processors
from pentode.backends.twin.sampling import append
from pentode.ir.drafts import MATCHED_TOKENS, Accept, Draft
from pentode.ir.slots import Field


def draft(step: Draft) -> None:
    slots, forks = step.slots, step.forks
    running = [slot for slot in range(slots.count) if not slots.state[slot, Field.DONE]]
    fork = drafted = 0
    for slot in running:
        fields = slots.state[slot].tolist()
        past, table = (
            slots.history[slot, : fields[Field.POSITION] + 1].tolist(),
            step.tables[fields[Field.SOURCE_IDS] :],
        )
        tokens = _drafted(fields, past, table[1:][: table[0]].tolist(), len(running))
        tokens = tokens[: forks.count - len(running) - drafted]
        drafted += len(tokens)
        for depth in range(len(tokens) + 1):
            step.owners[fork], forks.state[fork] = slot, forks.state[fork - 1] if depth else slots.state[slot]
            end = len(past) + depth
            forks.history[fork, :end] = forks.history.new_tensor(past + tokens[:depth])
            forks.cache_indirection[fork, :end] = slots.cache_indirection[slot, :end]
            if depth:
                Processors(forks, fork, step.tables)
                forks.state[fork, Field.TOKEN], forks.state[fork, Field.POSITION] = tokens[depth - 1], end - 1
            fork += 1
    step.counts[0], step.counts[1] = fork, drafted


def _drafted(fields: list[int], past: list[int], source: list[int], running: int) -> list[int]:
    def agreement(end: int) -> list[bool]:
        backs = range(1, MATCHED_TOKENS + 1)
        return [back <= min(end, len(past)) and source[end - back] == past[-back] for back in backs]

    if fields[Field.DO_SAMPLE] or fields[Field.PAUSES] or fields[Field.SOURCE_NGRAM_SIZE]:
        return []
    start = max(range(len(source)), key=agreement, default=0)
    run = [*agreement(start), False].index(False)
    unwritten = fields[Field.PREFIX_LENGTH] + fields[Field.MAX_TOKENS] - fields[Field.POSITION]
    return source[start:][: max(min(2 * run - running, unwritten - 1), 0)]


def accept(step: Accept) -> None:
    place, nodes = [Field.TOKEN, Field.POSITION], [Field.CHOICE_NODE, Field.STOP_STATE]
    for fork, own in enumerate(step.forks.state):
        state = step.slots.state[slot := int(step.owners[fork])]
        if not state[Field.DONE] and state[place].equal(own[place]):
            state[nodes] = own[nodes]
            append(step.slots, slot, step.candidates, fork)

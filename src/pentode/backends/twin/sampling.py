"""The twins of the steps that choose tokens, one slot at a time."""

from typing import Any

import torch
from torch import Tensor

from pentode.backends.twin.processors import Processors, fields_of
from pentode.ir.plan import Advance, AdvanceBeams, Sample
from pentode.ir.slots import ENDED, MIX_MULTIPLIERS, NOISE_STRIDE, PAUSED, Candidates, Field, Slots

_WORD = 0xFFFFFFFF


def sample(step: Sample) -> None:
    for slot in range(step.slots.count):
        if not step.slots.state[slot, Field.DONE]:
            _sample_slot(step, slot, Processors(step.slots, slot, step.tables))


def _sample_slot(step: Sample, slot: int, processors: Processors) -> None:
    fields, candidates, is_beam = processors.fields, step.candidates, step.candidates.count > 1
    logprobs, noise = step.logits[slot].log_softmax(-1), torch.zeros_like(step.logits[slot])
    scores = (logprobs if is_beam else step.logits[slot]).clone()
    processors.apply(scores)
    if fields[Field.DO_SAMPLE]:
        fewest_kept = 1 + is_beam * len(processors.end_tokens)  # a beam keeps a token besides those
        scores = _truncate(scores / fields[Field.TEMPERATURE], fields, fewest_kept)
        noise.copy_(gumbel_noise(fields[Field.RANDOM_KEY], fields[Field.POSITION], len(scores)))
    if fields[Field.RENORMALIZES] and scores.max() > -torch.inf:
        scores = scores.log_softmax(-1)
    ranks, best = (x[: candidates.count] for x in (scores + noise).sort(descending=True, stable=True))
    exists = ranks > -torch.inf
    candidates.tokens[slot] = best = best * exists
    candidates.ends[slot] = exists & exists.new_tensor([*map(processors.ends_with, best.tolist())])
    candidates.logprobs[slot], candidates.ranks[slot] = logprobs[best], ranks
    gains = torch.where(exists, (scores if is_beam else logprobs)[best], -torch.inf)
    candidates.scores[slot] = gains.masked_fill(logprobs[best].isnan(), torch.nan)


def gumbel_noise(random_key: int, position: int, vocabulary: int) -> Tensor:
    def mix(bits: Tensor) -> Tensor:
        bits = bits & _WORD
        bits = (bits ^ bits >> 16) * MIX_MULTIPLIERS[0] & _WORD
        bits = (bits ^ bits >> 13) * MIX_MULTIPLIERS[1] & _WORD
        return bits ^ bits >> 16

    bits = mix(mix(torch.tensor(random_key + position * NOISE_STRIDE)) ^ torch.arange(vocabulary) * NOISE_STRIDE)
    return -(-(((bits >> 9) + 0.5) / 2**23).log()).log()


def _truncate(scores: Tensor, fields: list[Any], fewest_kept: int) -> Tensor:
    ordered = scores.sort(descending=True).values
    if fields[Field.TOP_K]:
        ordered = ordered[~(ordered < ordered[: max(fields[Field.TOP_K], fewest_kept)][-1])]
    if fields[Field.TOP_P] < 1:
        needed = int((ordered.softmax(-1).cumsum(-1) < fields[Field.TOP_P]).sum()) + 1
        ordered = ordered[: max(needed, fewest_kept)]
    ordered = ordered[: max(int((ordered >= ordered[0] + fields[Field.LOG_MIN_P]).sum()), fewest_kept)]
    return scores.masked_fill(scores < ordered[-1], -torch.inf)


def advance(step: Advance) -> None:
    for slot in range(step.slots.count):
        if not step.slots.state[slot, Field.DONE]:
            append(step.slots, slot, step.candidates, slot)


def append(slots: Slots, slot: int, candidates: Candidates, row: int) -> None:
    state = slots.state[slot]
    state[Field.POSITION] = length = int(state[Field.POSITION]) + 1
    slots.history[slot, length] = state[Field.TOKEN] = candidates.tokens[row, 0]
    slots.logprobs[slot, length] = candidates.logprobs[row, 0]
    slots.scores[slot] += candidates.scores[row, 0]
    is_full = length == state[Field.PREFIX_LENGTH] + state[Field.MAX_TOKENS]
    has_ended = candidates.ends[row, 0] or is_full or slots.scores[slot] == -torch.inf
    state[Field.DONE] = ENDED if has_ended else PAUSED * state[Field.PAUSES]


def advance_beams(step: AdvanceBeams) -> None:
    for first in range(0, step.slots.count, step.beams):
        if not step.slots.state[first, Field.DONE]:
            _advance_group(step, first)


def _advance_group(step: AdvanceBeams, first: int) -> None:
    slots, candidates, finished, fields = step.slots, step.candidates, step.finished, fields_of(step.slots, first)
    group, length = slice(first, first + step.beams), fields[Field.POSITION] + 1
    written, limit = length - fields[Field.PREFIX_LENGTH], fields[Field.MAX_TOKENS]

    running = slots.scores[group, None]
    best = (running + candidates.ranks[group]).flatten().argsort(descending=True, stable=True)[: candidates.count]
    scores, order = (running + candidates.scores[group]).flatten()[best].sort(descending=True, stable=True)
    parents = first + best[order] // candidates.count
    tokens, logprobs, ends = (
        x[group].flatten()[best[order]] for x in (candidates.tokens, candidates.logprobs, candidates.ends)
    )

    for rank in range(step.beams):
        worst = first + int(finished.scores[group].argmin())
        score = scores[rank] / written ** fields[Field.LENGTH_PENALTY]
        if (ends[rank] or written == limit) and score > finished.scores[worst]:
            finished.tokens[worst, :length] = slots.history[parents[rank], :length]
            finished.logprobs[worst, :length] = slots.logprobs[parents[rank], :length]
            finished.tokens[worst, length], finished.logprobs[worst, length] = tokens[rank], logprobs[rank]
            finished.lengths[worst], finished.scores[worst] = length, score

    heirs = ((ends == 0) & (scores != -torch.inf)).nonzero()[: step.beams, 0]
    alive, dead = slice(first, first + len(heirs)), slice(first + len(heirs), group.stop)
    for table in (slots.history, slots.logprobs, slots.cache_indirection):
        table[alive, :length] = table[parents[heirs], :length]
    for field in (Field.CHOICE_NODE, Field.STOP_STATE):
        slots.state[alive, field] = slots.state[parents[heirs], field]
    slots.history[alive, length], slots.logprobs[alive, length] = tokens[heirs], logprobs[heirs]
    slots.history[dead, length] = slots.logprobs[dead, length] = 0
    slots.scores[alive], slots.scores[dead] = scores[heirs], -torch.inf
    slots.state[group, Field.TOKEN], slots.state[group, Field.POSITION] = slots.history[group, length], length

    worst_kept = finished.scores[group].min()
    hope = slots.scores[first] / (limit if fields[Field.HOPES_FOR_LONGEST] else written) ** fields[Field.LENGTH_PENALTY]
    is_settled = hope <= worst_kept or (fields[Field.STOPS_EARLY] and worst_kept > -torch.inf)
    slots.state[group, Field.DONE] = ENDED if written == limit or is_settled else PAUSED * fields[Field.PAUSES]

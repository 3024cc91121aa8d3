"""The twins of token choice, one slot at a time."""

import torch
from torch import Tensor

from pentode.ir.plan import Advance, AdvanceBeams, Sample
from pentode.ir.slots import MIX_MULTIPLIERS, NOISE_STRIDE, Field, SamplingParams

_WORD = 0xFFFFFFFF


def sample(step: Sample) -> None:
    rules = step.rules
    for slot, state in enumerate(step.slots.state.tolist()):
        if state[Field.DONE]:
            continue
        position, logits = state[Field.POSITION], step.logits[slot]
        log_probabilities = logits.log_softmax(-1)
        scores = (logits if rules.num_beams == 1 else log_probabilities).clone()
        _penalize(scores, step.slots.history[slot, : position + 1].tolist(), rules)
        if position < state[Field.MIN_TOKENS]:
            scores[step.slots.end_tokens[slot]] = -torch.inf
        ranks = scores
        if rules.do_sample:
            scores = _truncate(scores / rules.temperature, rules)
            ranks = scores + gumbel_noise(state[Field.RANDOM_KEY], position, len(scores)).to(scores.device)
        best = ranks.argsort(descending=True, stable=True)[: rules.candidates]
        step.candidates.tokens[slot] = best
        step.candidates.scores[slot] = (log_probabilities if rules.num_beams == 1 else scores)[best]
        step.candidates.ranks[slot] = ranks[best]


def gumbel_noise(random_key: int, position: int, vocabulary: int) -> Tensor:
    def mix(bits: Tensor) -> Tensor:
        bits = bits & _WORD
        bits = (bits ^ bits >> 16) * MIX_MULTIPLIERS[0] & _WORD
        bits = (bits ^ bits >> 13) * MIX_MULTIPLIERS[1] & _WORD
        return bits ^ bits >> 16

    bits = mix(mix(torch.tensor(random_key + position * NOISE_STRIDE)) ^ torch.arange(vocabulary) * NOISE_STRIDE)
    return -(-(((bits >> 9) + 0.5) / 2**23).log()).log()


def _penalize(scores: Tensor, history: list[int], rules: SamplingParams) -> None:
    seen = scores[history]
    scores[history] = torch.where(seen < 0, seen * rules.repetition_penalty, seen / rules.repetition_penalty)
    if rules.no_repeat_ngram_size:
        stem = rules.no_repeat_ngram_size - 1
        for end in range(stem, len(history)):
            if history[end - stem : end] == history[len(history) - stem :]:
                scores[history[end]] = -torch.inf


def _truncate(scores: Tensor, rules: SamplingParams) -> Tensor:
    ordered = scores.sort(descending=True).values
    if rules.top_k:
        ordered = ordered[ordered >= ordered[: max(rules.top_k, rules.fewest_kept)][-1]]
    if rules.top_p < 1:
        needed = int((ordered.softmax(-1).cumsum(-1) < rules.top_p).sum()) + 1
        ordered = ordered[: max(needed, rules.fewest_kept)]
    return scores.masked_fill(scores < ordered[-1], -torch.inf)


def advance(step: Advance) -> None:
    slots = step.slots
    for slot, state in enumerate(slots.state):
        if state[Field.DONE]:
            continue
        token, length = step.candidates.tokens[slot, 0], int(state[Field.POSITION]) + 1
        slots.history[slot, length] = state[Field.TOKEN] = token
        slots.scores[slot] += step.candidates.scores[slot, 0]
        state[Field.POSITION] = length
        state[Field.DONE] = (token in slots.end_tokens[slot]) | (length == state[Field.MAX_TOKENS])


def advance_beams(step: AdvanceBeams) -> None:
    for first in range(0, step.slots.count, step.rules.num_beams):
        if not step.slots.state[first, Field.DONE]:
            _advance_group(step, first)


def _advance_group(step: AdvanceBeams, first: int) -> None:
    slots, candidates, rules, finished = step.slots, step.candidates, step.rules, step.finished
    group = slice(first, first + rules.num_beams)
    length, limit = int(slots.state[first, Field.POSITION]) + 1, int(slots.state[first, Field.MAX_TOKENS])

    running = slots.scores[group, None]
    best = (running + candidates.ranks[group]).flatten().argsort(descending=True, stable=True)[: rules.candidates]
    scores, order = (running + candidates.scores[group]).flatten()[best].sort(descending=True, stable=True)
    parents, tokens = first + best[order] // rules.candidates, candidates.tokens[group].flatten()[best[order]]
    ends = torch.isin(tokens, slots.end_tokens[first])

    for rank in range(rules.num_beams):
        worst, score = first + int(finished.scores[group].argmin()), scores[rank] / finished.divisors[length]
        if (ends[rank] or length == limit) and score > finished.scores[worst]:
            finished.tokens[worst, :length] = slots.history[parents[rank], :length]
            finished.tokens[worst, length] = tokens[rank]
            finished.lengths[worst], finished.scores[worst] = length, score

    heirs = scores.masked_fill(ends, -torch.inf).argsort(descending=True, stable=True)[: rules.num_beams]
    slots.history[group, :length] = slots.history[parents[heirs], :length]
    slots.cache_indirection[group, :length] = slots.cache_indirection[parents[heirs], :length]
    slots.history[group, length] = slots.state[group, Field.TOKEN] = tokens[heirs]
    slots.scores[group] = scores.masked_fill(ends, -torch.inf)[heirs]
    slots.state[group, Field.POSITION] = length

    worst_kept = finished.scores[group].min()
    hope = slots.scores[first] / finished.divisors[limit if rules.hopes_for_longest else length]
    settled = worst_kept > -torch.inf and (rules.early_stopping is True or hope <= worst_kept)
    slots.state[group, Field.DONE] = bool(length == limit or settled)

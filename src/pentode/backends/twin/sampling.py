"""The twins of the steps that choose tokens, one slot at a time."""

from typing import Any

import torch
from torch import Tensor

from pentode.ir.plan import Advance, AdvanceBeams, Sample
from pentode.ir.slots import MIX_MULTIPLIERS, NOISE_STRIDE, Field, Slots

_WORD = 0xFFFFFFFF


def sample(step: Sample) -> None:
    is_beam = step.candidates.count > 1
    for slot in range(step.slots.count):
        if (fields := _fields(step.slots, slot))[Field.DONE]:
            continue
        position, logits = fields[Field.POSITION], step.logits[slot]
        log_probabilities = logits.log_softmax(-1)
        scores = (log_probabilities if is_beam else logits).clone()
        history = step.slots.history[slot, : position + 1].tolist()
        _penalize(scores, history, fields[Field.REPETITION_PENALTY], fields[Field.NGRAM_SIZE])
        if position < fields[Field.MIN_TOKENS]:
            scores[step.slots.end_tokens[slot]] = -torch.inf
        ranks = scores
        if fields[Field.DO_SAMPLE]:
            scores = _truncate(
                scores / fields[Field.TEMPERATURE], fields[Field.TOP_K], fields[Field.TOP_P], step.fewest_kept
            )
            ranks = scores + gumbel_noise(fields[Field.RANDOM_KEY], position, len(scores)).to(scores.device)
        best = ranks.argsort(descending=True, stable=True)[: step.candidates.count]
        step.candidates.tokens[slot] = best
        step.candidates.scores[slot] = (scores if is_beam else log_probabilities)[best]
        step.candidates.ranks[slot] = ranks[best]


def _fields(slots: Slots, slot: int) -> list[Any]:
    return [*slots.state[slot, : Field.TEMPERATURE].tolist(), *slots.float_state[slot, Field.TEMPERATURE :].tolist()]


def gumbel_noise(random_key: int, position: int, vocabulary: int) -> Tensor:
    def mix(bits: Tensor) -> Tensor:
        bits = bits & _WORD
        bits = (bits ^ bits >> 16) * MIX_MULTIPLIERS[0] & _WORD
        bits = (bits ^ bits >> 13) * MIX_MULTIPLIERS[1] & _WORD
        return bits ^ bits >> 16

    bits = mix(mix(torch.tensor(random_key + position * NOISE_STRIDE)) ^ torch.arange(vocabulary) * NOISE_STRIDE)
    return -(-(((bits >> 9) + 0.5) / 2**23).log()).log()


def _penalize(scores: Tensor, history: list[int], penalty: float, ngram_size: int) -> None:
    seen = scores[history]
    scores[history] = torch.where(seen < 0, seen * penalty, seen / penalty)
    if ngram_size:
        stem = ngram_size - 1
        for end in range(stem, len(history)):
            if history[end - stem : end] == history[len(history) - stem :]:
                scores[history[end]] = -torch.inf


def _truncate(scores: Tensor, top_k: int, top_p: float, fewest_kept: int) -> Tensor:
    ordered = scores.sort(descending=True).values
    if top_k:
        ordered = ordered[ordered >= ordered[: max(top_k, fewest_kept)][-1]]
    if top_p < 1:
        needed = int((ordered.softmax(-1).cumsum(-1) < top_p).sum()) + 1
        ordered = ordered[: max(needed, fewest_kept)]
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
    for first in range(0, step.slots.count, step.beams):
        if not step.slots.state[first, Field.DONE]:
            _advance_group(step, first)


def _advance_group(step: AdvanceBeams, first: int) -> None:
    slots, candidates, finished, fields = step.slots, step.candidates, step.finished, _fields(step.slots, first)
    group = slice(first, first + step.beams)
    length, limit = fields[Field.POSITION] + 1, fields[Field.MAX_TOKENS]

    running = slots.scores[group, None]
    best = (running + candidates.ranks[group]).flatten().argsort(descending=True, stable=True)[: candidates.count]
    scores, order = (running + candidates.scores[group]).flatten()[best].sort(descending=True, stable=True)
    parents, tokens = first + best[order] // candidates.count, candidates.tokens[group].flatten()[best[order]]
    ends = torch.isin(tokens, slots.end_tokens[first])

    for rank in range(step.beams):
        worst, score = (
            first + int(finished.scores[group].argmin()),
            scores[rank] / length ** fields[Field.LENGTH_PENALTY],
        )
        if (ends[rank] or length == limit) and score > finished.scores[worst]:
            finished.tokens[worst, :length] = slots.history[parents[rank], :length]
            finished.tokens[worst, length] = tokens[rank]
            finished.lengths[worst], finished.scores[worst] = length, score

    heirs = scores.masked_fill(ends, -torch.inf).argsort(descending=True, stable=True)[: step.beams]
    slots.history[group, :length] = slots.history[parents[heirs], :length]
    slots.cache_indirection[group, :length] = slots.cache_indirection[parents[heirs], :length]
    slots.history[group, length] = slots.state[group, Field.TOKEN] = tokens[heirs]
    slots.scores[group] = scores.masked_fill(ends, -torch.inf)[heirs]
    slots.state[group, Field.POSITION] = length

    worst_kept = finished.scores[group].min()
    hope = slots.scores[first] / (limit if fields[Field.HOPES_FOR_LONGEST] else length) ** fields[Field.LENGTH_PENALTY]
    settled = worst_kept > -torch.inf and (fields[Field.STOPS_EARLY] or hope <= worst_kept)
    slots.state[group, Field.DONE] = bool(length == limit or settled)

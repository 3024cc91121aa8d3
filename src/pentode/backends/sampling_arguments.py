"""The steps of token choice as kernel arguments, under the names that every backend's kernels use."""

from typing import Any

from pentode.ir.plan import Advance, AdvanceBeams, Sample


def sample_arguments(step: Sample) -> dict[str, Any]:
    rules = step.rules
    return {
        "logits": step.logits,
        "processed": step.scratch,
        "state": step.slots.state,
        "history": step.slots.history,
        "tokens": step.candidates.tokens,
        "scores": step.candidates.scores,
        "ranks": step.candidates.ranks,
        "vocabulary": step.logits.shape[1],
        "candidates": rules.candidates,
        "end_tokens": step.slots.end_tokens,
        "ENDS": len(rules.end_tokens),
        "repetition_penalty": rules.repetition_penalty,
        "ngram_size": rules.no_repeat_ngram_size,
        "temperature": rules.temperature,
        "top_k": rules.top_k,
        "top_p": rules.top_p,
        "fewest_kept": rules.fewest_kept,
    }


def advance_arguments(step: Advance | AdvanceBeams) -> dict[str, Any]:
    return {
        "tokens": step.candidates.tokens,
        "gains": step.candidates.scores,
        "state": step.slots.state,
        "scores": step.slots.scores,
        "history": step.slots.history,
        "end_tokens": step.slots.end_tokens,
        "ENDS": len(step.rules.end_tokens),
    }


def advance_beams_arguments(step: AdvanceBeams) -> dict[str, Any]:
    return advance_arguments(step) | {
        "ranks": step.candidates.ranks,
        "cache_indirection": step.slots.cache_indirection,
        "finished_tokens": step.finished.tokens,
        "finished_lengths": step.finished.lengths,
        "finished_scores": step.finished.scores,
        "divisors": step.finished.divisors,
        "beams": step.rules.num_beams,
        "stops_early": int(step.rules.early_stopping is True),
        "hopes_for_longest": int(step.rules.hopes_for_longest),
    }

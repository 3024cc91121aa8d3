"""The steps that choose tokens as kernel arguments, under the names that every backend's kernels use."""

from typing import Any

from pentode.ir.plan import Advance, AdvanceBeams, Sample


def sample_arguments(step: Sample) -> dict[str, Any]:
    return _shared(step) | {
        "logits": step.logits,
        "processed": step.scratch,
        "float_state": step.slots.float_state,
        "scores": step.candidates.scores,
        "ranks": step.candidates.ranks,
        "vocabulary": step.logits.shape[1],
        "candidates": step.candidates.count,
        "fewest_kept": step.fewest_kept,
        "MAY_SAMPLE": step.may_sample,
    }


def advance_arguments(step: Advance | AdvanceBeams) -> dict[str, Any]:
    return _shared(step) | {"gains": step.candidates.scores, "scores": step.slots.scores}


def advance_beams_arguments(step: AdvanceBeams) -> dict[str, Any]:
    return advance_arguments(step) | {
        "float_state": step.slots.float_state,
        "ranks": step.candidates.ranks,
        "cache_indirection": step.slots.cache_indirection,
        "finished_tokens": step.finished.tokens,
        "finished_lengths": step.finished.lengths,
        "finished_scores": step.finished.scores,
        "beams": step.beams,
    }


def _shared(step: Sample | Advance | AdvanceBeams) -> dict[str, Any]:
    return {
        "state": step.slots.state,
        "history": step.slots.history,
        "tokens": step.candidates.tokens,
        "end_tokens": step.slots.end_tokens,
        "ENDS": step.slots.end_tokens.shape[1],
    }

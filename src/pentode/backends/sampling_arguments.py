"""The steps that choose tokens as kernel arguments, under the names that every backend's kernels use."""

from typing import Any

from pentode.ir.plan import Advance, AdvanceBeams, Sample


def sample_arguments(step: Sample) -> dict[str, Any]:
    return _shared(step) | {
        "logits": step.logits,
        "processed": step.scratch,
        "gathered": step.gathered,
        "tables": step.tables,
        "ranks": step.candidates.ranks,
        "vocabulary": step.logits.shape[1],
        "candidates": step.candidates.count,
        "MAY_SAMPLE": step.may_sample,
        "HAS_CONTROLS": step.has_controls,
    }


def advance_arguments(step: Advance | AdvanceBeams) -> dict[str, Any]:
    return _shared(step) | {"scores": step.slots.scores, "past_logprobs": step.slots.logprobs}


def advance_beams_arguments(step: AdvanceBeams) -> dict[str, Any]:
    return advance_arguments(step) | {
        "ranks": step.candidates.ranks,
        "cache_indirection": step.slots.cache_indirection,
        **{f"finished_{name}": buffer for name, buffer in vars(step.finished).items()},
        "beams": step.beams,
        "candidates": step.candidates.count,
    }


def _shared(step: Sample | Advance | AdvanceBeams) -> dict[str, Any]:
    return {
        "state": step.slots.state,
        "history": step.slots.history,
        "tokens": step.candidates.tokens,
        "ends": step.candidates.ends,
        "logprobs": step.candidates.logprobs,
        "gains": step.candidates.scores,
    }

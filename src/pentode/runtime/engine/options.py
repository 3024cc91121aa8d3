"""The options of `generate`, checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, cast

from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.ir.slots import SamplingParams, candidate_count
from pentode.runtime.models.t5.config import Config

MAX_TOKENS = 16384  # of one input, and of one output
MAX_BEAMS = 64

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (Integral, 1, MAX_TOKENS),
    "min_new_tokens": (Integral, 0, MAX_TOKENS),
    "num_beams": (Integral, 1, MAX_BEAMS),
    "no_repeat_ngram_size": (Integral, 0, MAX_TOKENS),
    "num_return_sequences": (Integral, 1, 2**20),
    "top_k": (Integral, 0, math.inf),
    "top_p": (Real, 0, 1),
    "seed": (Integral, -math.inf, math.inf),
    # These bounds keep length ** penalty, and a logit over a temperature or a penalty, inside float32.
    "length_penalty": (Real, -8, 8),
    "repetition_penalty": (Real, 1e-6, 1e6),
    "temperature": (Real, 0, 1e6),
}


@dataclass(frozen=True)
class Rules:
    num_beams: int
    params: SamplingParams


@dataclass(frozen=True, kw_only=True)
class Options:
    max_new_tokens: int = 256
    min_new_tokens: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    num_return_sequences: int = 1
    seed: int | None = None

    def __post_init__(self) -> None:
        """The values have each been through `checked_options`. These are the rules between them."""
        if self.do_sample and self.temperature < 1e-12:
            raise ArgumentError("sampling needs a temperature above 0: for greedy decoding, leave do_sample off")
        if self.min_new_tokens > self.max_new_tokens:
            raise ArgumentError(
                f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens})"
            )
        if self.num_return_sequences > self.num_beams and not self.samples_independently:
            raise ArgumentError(
                f"num_return_sequences ({self.num_return_sequences}) exceeds num_beams ({self.num_beams}): "
                "use more beams, or sample with one"
            )

    @property
    def samples_independently(self) -> bool:
        """Whether each returned sequence is a search of its own, rather than one beam of a shared search."""
        return self.do_sample and self.num_beams == 1

    def rules(self, config: Config) -> "Rules":
        """Options that have no effect are left out, so that equal searches share a plan."""
        samples, searches = self.do_sample, self.num_beams > 1
        params = SamplingParams(
            max_new_tokens=0,
            length_penalty=float(self.length_penalty) if searches else 1.0,
            early_stopping=self.early_stopping if searches else False,
            do_sample=samples,
            temperature=float(self.temperature) if samples else 1.0,
            top_k=int(self.top_k) if samples and self.top_k < config.vocabulary else 0,
            top_p=float(self.top_p) if samples else 1.0,
            repetition_penalty=float(self.repetition_penalty),
            no_repeat_ngram_size=int(self.no_repeat_ngram_size),
        )
        rules = Rules(int(self.num_beams), params)
        if candidate_count(rules.num_beams, len(config.end_tokens)) > config.vocabulary:
            most = config.vocabulary // (1 + len(config.end_tokens))
            raise ArgumentError(f"num_beams can be at most {most}, for a vocabulary of {config.vocabulary} tokens")
        return rules


def checked_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are given, each checked by itself. None means not given, but top_k=None keeps every token."""
    if unknown := arguments.keys() - Options.__dataclass_fields__:
        raise ArgumentTypeError(f"generation has no option {', '.join(sorted(unknown))}")
    given = {name: 0 if x is None else x for name, x in arguments.items() if x is not None or name == "top_k"}
    for name, value in given.items():
        if name in _RANGES:
            _require_range(name, value, *_RANGES[name])
        elif name == "do_sample" and not isinstance(value, bool):
            raise ArgumentTypeError(f"do_sample must be True or False, not {value!r}")
        elif name == "early_stopping" and not isinstance(value, bool) and value != "never":
            raise ArgumentError(f"early_stopping must be True, False or 'never', not {value!r}")
    return given


def _require_range(name: str, value: Any, kind: type, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise ArgumentTypeError(f"{name} must be {'an integer' if kind is Integral else 'a number'}, not {value!r}")
    if not least <= cast(float, value) <= most:
        bounds = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:.7g}"
        raise ArgumentError(f"{name} must be {bounds}, not {value}")

"""The options of `generate`, checked."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from pentode.backends.slots import ChoiceRules
from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.t5.config import Config

MAX_TOKENS = 16384  # of one input, and of one output
MAX_BEAMS = 64


@dataclass(frozen=True, kw_only=True)
class Options:
    max_new_tokens: int = 256
    min_new_tokens: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int | None = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    num_return_sequences: int = 1
    seed: int | None = None

    def __post_init__(self) -> None:
        self._require("max_new_tokens", Integral, 1, MAX_TOKENS)
        self._require("min_new_tokens", Integral, 0, MAX_TOKENS)
        self._require("num_beams", Integral, 1, MAX_BEAMS)
        self._require("no_repeat_ngram_size", Integral, 0, MAX_TOKENS)
        self._require("num_return_sequences", Integral, 1, 2**20)
        # These bounds keep length ** penalty, and a logit over a temperature or a penalty, inside float32.
        self._require("length_penalty", Real, -8, 8)
        self._require("repetition_penalty", Real, 1e-6, 1e6)
        self._require("temperature", Real, 0, 1e6)
        self._require("top_p", Real, 0, 1)
        if self.top_k is not None:
            self._require("top_k", Integral, 0, math.inf)
        if self.seed is not None:
            self._require("seed", Integral, -math.inf, math.inf)
        if not isinstance(self.do_sample, bool):
            raise ArgumentTypeError(f"do_sample must be True or False, not {self.do_sample!r}")
        if not isinstance(self.early_stopping, bool) and self.early_stopping != "never":
            raise ArgumentError(f"early_stopping must be True, False or 'never', not {self.early_stopping!r}")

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

    def rules(self, config: Config) -> ChoiceRules:
        """Options that have no effect are left out, so that equal searches share a plan."""
        samples, searches = self.do_sample, self.num_beams > 1
        rules = ChoiceRules(
            end_tokens=(config.end_token,),
            num_beams=int(self.num_beams),
            length_penalty=float(self.length_penalty) if searches else 1.0,
            early_stopping=self.early_stopping if searches else False,
            do_sample=samples,
            temperature=float(self.temperature) if samples else 1.0,
            top_k=int(self.top_k) if samples and self.top_k and self.top_k < config.vocabulary else 0,
            top_p=float(self.top_p) if samples else 1.0,
            repetition_penalty=float(self.repetition_penalty),
            no_repeat_ngram_size=int(self.no_repeat_ngram_size),
        )
        if rules.nominees > config.vocabulary:
            raise ArgumentError(f"num_beams can be at most half the vocabulary, which has {config.vocabulary} tokens")
        return rules

    def _require(self, name: str, kind: type, least: float, most: float) -> None:
        value, wanted = getattr(self, name), "an integer" if kind is Integral else "a number"
        if isinstance(value, bool) or not isinstance(value, kind):
            raise ArgumentTypeError(f"{name} must be {wanted}, not {value!r}")
        if not least <= getattr(self, name) <= most:
            bounds = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:.7g}"
            raise ArgumentError(f"{name} must be {bounds}, not {value}")

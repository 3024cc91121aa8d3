"""The options of generation, declared once for Python, the command line and jobs. It loads without PyTorch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from pentode.core.errors import ArgumentError, ArgumentTypeError

MAX_TOKENS = 16384  # of one input, and of one output
MAX_BEAMS = 64


class Declaration(NamedTuple):
    kind: type  # int, float or bool
    help: str
    least: float = -math.inf
    most: float = math.inf
    words: tuple[str, ...] = ()  # that it may also be


def _option(default: object, *declaration: Any, **more: Any) -> Any:
    return field(default=default, metadata={"declaration": Declaration(*declaration, **more)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The bounds keep length ** penalty, and a logit over a temperature or a penalty, inside float32."""

    max_new_tokens: int = _option(256, int, "Stop after this many tokens.", 1, MAX_TOKENS)
    min_new_tokens: int = _option(0, int, "Forbid the end token until this many are written.", 0, MAX_TOKENS)
    num_beams: int = _option(1, int, "More than 1 for beam search.", 1, MAX_BEAMS)
    length_penalty: float = _option(1.0, float, "A beam's score is divided by its length to this power.", -8, 8)
    early_stopping: bool | Literal["never"] = _option(False, bool, "Stop once enough beams end.", words=("never",))
    do_sample: bool = _option(False, bool, "Sample, rather than take the likeliest token.")
    temperature: float = _option(1.0, float, "For sampling: divides the logits.", 0, 1e6)
    top_k: int = _option(50, int, "For sampling: keep this many tokens, or all if 0.", 0)
    top_p: float = _option(1.0, float, "For sampling: keep the likeliest tokens up to this probability.", 0, 1)
    repetition_penalty: float = _option(1.0, float, "Above 1, discourages tokens already written.", 1e-6, 1e6)
    no_repeat_ngram_size: int = _option(0, int, "Never repeat a run of this many tokens.", 0, MAX_TOKENS)
    num_return_sequences: int = _option(1, int, "Answers for each input.", 1, 2**20)
    seed: int | None = _option(None, int, "For sampling: repeats a run.")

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


DECLARATIONS: dict[str, Declaration] = {option.name: option.metadata["declaration"] for option in fields(Options)}


def checked_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are given, each checked by itself. None means not given, but top_k=None keeps every token."""
    if unknown := arguments.keys() - DECLARATIONS:
        raise ArgumentTypeError(f"generation has no option {', '.join(sorted(unknown))}")
    given = {name: 0 if x is None else x for name, x in arguments.items() if x is not None or name == "top_k"}
    return {name: _checked(name, value) for name, value in given.items()}


def _checked(name: str, value: Any) -> Any:
    kind, _, least, most, words = DECLARATIONS[name]
    if kind is bool:
        if not (isinstance(value, bool) or (isinstance(value, str) and value in words)):
            mistake = ArgumentError if words else ArgumentTypeError
            raise mistake(f"{name} must be {' or '.join(map(repr, (True, False, *words)))}, not {value!r}")
        return value
    if isinstance(value, bool) or not isinstance(value, Integral if kind is int else Real):
        raise ArgumentTypeError(f"{name} must be {'an integer' if kind is int else 'a number'}, not {value!r}")
    if not least <= (number := kind(value)) <= most:
        bounds = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:.7g}"
        raise ArgumentError(f"{name} must be {bounds}, not {value}")
    return number

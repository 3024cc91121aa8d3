"""The language codes of a translation model, and where their tokens go."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Literal

from pentode.core.errors import ArgumentError, some_of

Option = Literal["source_lang", "target_lang"]

_ALL_CODES = "pentode inspect lists them all"


class Scheme(StrEnum):
    FIRST = "first"  # M2M100, NLLB, mBART-50: `language text </s>`, and an answer's first token is forced
    LAST = "last"  # NLLB's legacy_behaviour: `text </s> language`, and an answer's first token is still forced
    STARTS_DECODER = "starts_decoder"  # mBART-25: `text </s> language`, and the target's is the decoder's start token
    IN_SOURCE = "in_source"  # Marian: the source starts with the target's language


@dataclass(frozen=True)
class Languages:
    """A code that has no token is the only language on its side, so it need not be given."""

    scheme: str
    sources: Mapping[str, int | None]
    targets: Mapping[str, int | None]
    usual_source: str | None = None

    @cached_property
    def tokens(self) -> frozenset[int]:
        return frozenset(token for token in self.targets.values() if token is not None)

    @property
    def follows_end(self) -> bool:
        return self.scheme in (Scheme.LAST, Scheme.STARTS_DECODER)

    def token(self, option: Option, code: str) -> int | None:
        """Marian's and M2M100's codes may also be given as their tokens are spelt: >>fra<< or __fr__."""
        if (bare := code.strip("<>_")) not in (known := self._codes(option)):
            raise self.unknown(option, code)
        return known[bare]

    def unknown(self, option: Option, code: str) -> ArgumentError:
        if not (known := self._codes(option)):
            return needless(option)
        *others, last = _nearest(code, [*known])
        nearest = f"{', '.join(others)} or {last}" if others else last
        return ArgumentError(
            f"{option} {code[:60]!r} is not one of this model's codes: did you mean {nearest}? ({_ALL_CODES})"
        )

    def missing(self, option: Option) -> ArgumentError:
        codes = [*self._codes(option)]
        examples = some_of([*dict.fromkeys([*_nearest("eng", codes)[:1], *codes])])
        return ArgumentError(
            f"{option} is missing, and this model needs it for text: give one of {examples} ({_ALL_CODES})"
        )

    def nearest_pair(self, source: str, target: str) -> dict[str, str]:
        """As options. A side that has no codes is left out."""
        wanted: dict[Option, str] = {"source_lang": source, "target_lang": target}
        return {name: _nearest(code, known)[0] for name, code in wanted.items() if (known := [*self._codes(name)])}

    def _codes(self, option: Option) -> Mapping[str, int | None]:
        return self.sources if option == "source_lang" else self.targets


def needless(option: Option) -> ArgumentError:
    return ArgumentError(f"{option} is for a model with language codes, and this one has none for it: leave it out")


def _nearest(code: str, codes: list[str]) -> list[str]:
    """Up to three. Another model's code for a language, or its name, mostly starts with the same letters."""
    wanted = code[:60].strip("<>_ ").lower().replace("-", "_")
    alike = ([known for known in codes if known.lower().startswith(wanted[:size])] for size in (3, 2, 0))
    rivals = next(filter(None, alike))
    return sorted(rivals, key=lambda known: -difflib.SequenceMatcher(None, wanted, known.lower()).ratio())[:3]

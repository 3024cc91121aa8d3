"""What transformers keeps beside a vocabulary: tokenizer_config.json, special_tokens_map.json and added_tokens.json."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import count
from typing import Any, Self, TypeVar

from pentode.core.errors import ModelError
from pentode.runtime.files.source import Source
from pentode.runtime.files.tokenizer.added import AddedToken
from pentode.runtime.files.tokenizer.backend import Settings

T = TypeVar("T")

# In the order in which transformers numbers those that a vocabulary lacks.
_ROLES = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"
_LISTS = "additional_special_tokens", "extra_special_tokens"
_FLAGS = [flag.name for flag in fields(AddedToken)[1:]]
_CLEAN_UP_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_MOST_SENTINELS = 2**16


@dataclass(frozen=True)
class TokenizerConfig:
    where: object
    values: Mapping[str, Any] = field(default_factory=dict)
    added_ids: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, source: Source) -> Self:
        def values_of(filename: str) -> dict[str, Any]:
            return {key: value for key, value in source.settings(filename).items() if value is not None}

        values = values_of("tokenizer_config.json")
        if "auto_map" in values:
            raise cls(source.name).error("its auto_map names code, which Pentode does not run: name another tokenizer")
        if "added_tokens_decoder" not in values:  # which took this file's place
            for key, value in values_of("special_tokens_map.json").items():
                are_lists = isinstance(value, list) and isinstance(values.get(key), list)
                values[key] = values[key] + value if are_lists else value
        return cls(source.name, values, values_of("added_tokens.json"))

    def with_defaults(self, **defaults: object) -> Self:
        return replace(self, values={**defaults, **self.values})

    def with_listed(self, tokens: Sequence[str]) -> Self:
        """These are special too."""
        return replace(self, values={**self.values, _LISTS[0]: [*self.get(_LISTS[0], list[Any]()), *tokens]})

    def get(self, name: str, default: T) -> T:
        value: T = self.values.get(name, default)
        if type(value) is not type(default):
            raise self.error(f"{name} must be a {type(default).__name__}, not {value!r:.60}")
        return value

    def error(self, problem: str) -> ModelError:
        return ModelError(f"the tokenizer of {self.where}: {problem}")

    @property
    def tokenizer_class(self) -> str:
        return self.get("tokenizer_class", "").removesuffix("Fast")

    def extra_ids(self, default: int) -> int:
        sentinels = self.values.get("extra_ids", default)
        if type(sentinels) is not int or not 0 <= sentinels <= _MOST_SENTINELS:
            raise self.error(f"extra_ids must be an integer from 0 to {_MOST_SENTINELS}, not {sentinels!r:.60}")
        return sentinels

    def settings(self, start_ids: list[int], end_ids: list[int], *, is_bpe: bool = False) -> Settings:
        if (side := self.get("truncation_side", "right")) not in ("left", "right"):
            raise self.error(f"truncation_side must be 'left' or 'right', not {side!r:.60}")
        # transformers leaves a BPE's text alone, whose spaces are all meant.
        cleans = self.values.get("clean_up_tokenization_spaces") and (not is_bpe or self.values.get(_CLEAN_UP_BPE))
        return Settings(start_ids, end_ids, bool(cleans), side)

    def id_of(self, role: str, added: Mapping[int, AddedToken]) -> int:
        """Of the token in a role such as eos_token, among those that `added_tokens` gave."""
        content = self._token(self.values[role]).content
        return next(index for index, token in added.items() if token.content == content)

    def numbered(self) -> dict[str, int]:
        """The ids that these files state."""
        ids = dict(self.added_ids) | {token.content: index for index, token in self._described().items()}
        for content, index in ids.items():
            if not content or type(index) is not int:
                raise self.error(f"added_tokens.json must give ids to tokens, not {index!r:.60} to {content!r:.60}")
        return ids

    def listed(self) -> list[str]:
        """The special tokens that have no role, and any that are numbered."""
        numbered = self.numbered()
        listed = (self._token(value).content for value in self._special_values()[1])
        return [*dict.fromkeys([*sorted(numbered, key=numbered.__getitem__), *listed])]

    def added_tokens(
        self,
        size: int,
        id_in_vocabulary: Callable[[str], int | None],
        *,
        implied: Mapping[int, AddedToken],
        written: Mapping[int, AddedToken],
    ) -> dict[int, AddedToken]:
        """All of them by id, for a vocabulary of `size` whose kind implies some and whose own file writes some out."""
        named, listed = self._special_values()
        specials = [self._token(value, special=True) for value in named + listed]
        accounts = [  # where two differ on a token's flags, the later holds
            *(AddedToken(content, normalized=True) for content in self.added_ids),
            *specials,
            *implied.values(),
            *(token for token, value in zip(specials, named + listed, strict=True) if isinstance(value, dict)),
            *written.values(),
            *self._described().values(),
        ]
        tokens = {token.content: token for token in accounts}
        tokens |= {token.content: replace(tokens[token.content], special=True) for token in specials[: len(named)]}

        stated = self.numbered()
        ids = {token.content: index for index, token in (*implied.items(), *written.items())}
        free = count(max([size - 1, *ids.values()]) + 1)
        for content in [*sorted(stated, key=stated.__getitem__), *(token.content for token in specials)]:
            if content not in ids:
                ids[content] = next(free) if (found := id_in_vocabulary(content)) is None else found
                if stated.get(content, ids[content]) != ids[content]:
                    raise self.error(f"it gives {content!r} the id {stated[content]}, but that must be {ids[content]}")
        return {ids[content]: tokens[content] for content in sorted(ids, key=ids.__getitem__)}

    def _special_values(self) -> tuple[list[Any], list[Any]]:
        """Those with a role, such as eos_token or a model's own image_token, and those merely listed."""
        roles = [*_ROLES, *(key for key in self.values if key.endswith("_token") and key not in _ROLES)]
        named = [value for role in roles if (value := self.values.get(role)) and isinstance(value, str | dict)]
        listed: list[Any] = []
        for key in _LISTS:
            if isinstance(self.values.get(key), dict):
                named += self.values[key].values()
            else:
                listed += self.get(key, list[Any]())
        return named, listed

    def _described(self) -> dict[int, AddedToken]:
        described = self.get("added_tokens_decoder", dict[str, Any]())
        if not all(index.isdecimal() for index in described):
            raise self.error("the keys of added_tokens_decoder must be ids")
        return {int(index): self._token(value) for index, value in described.items()}

    def _token(self, value: object, special: bool = False) -> AddedToken:
        given = value if isinstance(value, dict) else {"content": value}
        if not isinstance(content := given.get("content"), str) or not content:
            raise self.error(f"a special or added token must have text, and {value!r:.60} has none")
        flags = {flag: bool(given[flag]) for flag in _FLAGS if flag in given}
        special = special or flags.get("special", False)
        return AddedToken(content, **{"normalized": not special, **flags, "special": special})

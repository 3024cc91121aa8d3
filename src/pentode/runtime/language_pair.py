"""The languages of one call: the tokenizers that mark them, and how an answer comes to be in the target's."""

from collections.abc import Sequence
from functools import cached_property

from pentode.core.errors import ArgumentError, ModelError
from pentode.runtime.engine.request import Ids, Started
from pentode.runtime.files.tokenizer import FILENAMES, Tokenizer
from pentode.runtime.files.tokenizer.languages import Languages, Option, Scheme, needless
from pentode.runtime.files.tokenizer.renumbered import MARIAN_CODE
from pentode.runtime.network import NetworkConfig


class LanguagePair:
    """A code that is given is checked at once. One that is not is missed only when a text needs it."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        config: NetworkConfig,
        usual_first: Ids = (),
        source_lang: str | None = None,
        target_lang: str | None = None,
    ) -> None:
        """`usual_first` is the checkpoint's forced_bos_token_id."""
        self._tokenizer, self._config, self._usual_first = tokenizer, config, usual_first
        self._source, self._target = self._token("source_lang", source_lang), self._token("target_lang", target_lang)

    @property
    def tokenizer(self) -> Tokenizer:
        """It marks no language."""
        if self._tokenizer is None:
            raise ModelError(
                f"this checkpoint has no {FILENAMES}: name one with --tokenizer, or in Python use tokenizer= or ids"
            )
        return self._tokenizer

    @cached_property
    def for_sources(self) -> Tokenizer:
        if (languages := self._languages) is None or languages.scheme == Scheme.IN_SOURCE:
            return self.tokenizer.in_language(self._target)
        token = self._token("source_lang", languages.usual_source) if self._source is None else self._source
        if token is None:
            raise languages.missing("source_lang")
        return self.tokenizer.in_language(token)

    @cached_property
    def for_targets(self) -> Tokenizer:
        if (languages := self._languages) is None or languages.scheme == Scheme.IN_SOURCE:
            return self.tokenizer.for_targets()
        for token in (self._target, *self._usual_first, self._config.start_token):
            if token in languages.tokens:
                return self.tokenizer.in_language(token)
        raise languages.missing("target_lang")

    @cached_property
    def first(self) -> tuple[int, ...]:
        """The token that an answer must begin with, if any."""
        if self._target is not None and self._scheme in (Scheme.FIRST, Scheme.LAST):
            return (self._target,)
        return tuple(self._usual_first)

    @cached_property
    def start(self) -> int | None:
        """The decoder's start token, unless it is the checkpoint's own."""
        return self._target if self._target is not None and self._scheme == Scheme.STARTS_DECODER else None

    @cached_property
    def lacks_target(self) -> bool:
        """Whether the decoder must be told a language, and the checkpoint's start token is none."""
        languages = self._languages
        if languages is None or languages.scheme == Scheme.IN_SOURCE:
            return False
        return self._target is None and self._config.start_token not in languages.tokens

    def is_language(self, ids: Ids) -> bool:
        """Whether they begin with one."""
        return bool(ids and self._languages and ids[0] in self._languages.tokens)

    def missing_target(self) -> ArgumentError:
        assert self._languages is not None
        return self._languages.missing("target_lang")

    def mistake_in_text(self, text: str, ids: Ids) -> ArgumentError | None:
        """Marian's target is named in each input, by target_lang or by the text itself."""
        if self._scheme != Scheme.IN_SOURCE or not (languages := self._languages) or not languages.tokens:
            return None
        if (code := MARIAN_CODE.match(text)) and code[1] not in languages.targets:
            return languages.unknown("target_lang", code[1])
        return self.missing_target() if len(languages.tokens) > 1 and not self.is_language(ids) else None

    def each_with_its_code(self, parts: Sequence[str]) -> list[str]:
        """Of a text that was split. Marian's code holds for the parts after its own, up to the next code."""
        if self._scheme != Scheme.IN_SOURCE:
            return [*parts]
        coded, code = [], ""
        for part in parts:
            if own := MARIAN_CODE.match(part):
                code = f"{own[0]} "
            coded.append(part if own else code + part)
        return coded

    def mistake_in_ids(self, ids: Ids, what: str) -> ArgumentError | None:
        """Ids are read as they are, so Marian's target_lang would be lost on them."""
        if self._target is None or self._scheme != Scheme.IN_SOURCE or self._target in ids:
            return None
        return ArgumentError(
            f"target_lang goes into a text, and {what} is ids: put the id {self._target} first in them"
        )

    def started(self, ids: Ids) -> Ids:
        """A target, with its start token. As in transformers, that is any language that it ends with."""
        start, follows_end = self.start, len(ids) > 1 and ids[-2] in self._config.end_tokens
        if follows_end and self._scheme == Scheme.STARTS_DECODER and self.is_language(ids[-1:]):
            start = ids[-1]
        return ids if start is None else Started(ids, start)

    @cached_property
    def _languages(self) -> Languages | None:
        return self._tokenizer.languages if self._tokenizer else None

    @cached_property
    def _scheme(self) -> str | None:
        return self._languages.scheme if self._languages else None

    def _token(self, option: Option, code: str | None) -> int | None:
        if code is None:
            return None
        if (languages := self.tokenizer.languages) is None:
            raise needless(option)
        if (token := languages.token(option, code)) is not None and token >= self._config.vocabulary:
            raise ModelError(f"the tokenizer gives {code} the id {token}, which the model lacks: is it this model's?")
        return token

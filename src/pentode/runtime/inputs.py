"""Whatever a user passes as input, turned into checked lists of ids. Kernels trust what leaves this module."""

import logging
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from copy import copy
from functools import lru_cache, partial
from itertools import takewhile
from numbers import Integral
from operator import eq
from threading import Event
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor

from pentode.core.errors import ArgumentError, ArgumentTypeError, PentodeError
from pentode.runtime.engine.request import Ids, Source
from pentode.runtime.files.tokenizer import Tokenizer
from pentode.runtime.language_pair import LanguagePair
from pentode.runtime.network import NetworkConfig
from pentode.runtime.option_kinds import as_integers, as_list
from pentode.runtime.options import MAX_TOKENS, checked
from pentode.runtime.template import Framed

log = logging.getLogger("pentode")

MAX_CHARACTERS = 32 * MAX_TOKENS  # longer text is refused, or cut, without the wait for its tokens
_SURROGATE = re.compile("[\ud800-\udfff]")
_IGNORED_LABEL = -100  # transformers' collators pad labels with it
# Of a text. A short Chinese sentence after an English instruction passes it, and a stray symbol does not.
_MUCH_UNKNOWN = 0.2
_KEPT_PAIRS = 256  # of languages
_CONTEXT = 64  # characters of a text that can change how what follows is tokenized

_MASK_SHAPE = "attention_mask must have a row for each input and a value for each of its tokens"

Inputs = str | Iterable[str] | Iterable[int] | Iterable[Iterable[int]] | Tensor | Mapping[str, Any]
Mask = Tensor | Sequence[int] | Sequence[Sequence[int]]
Result = TypeVar("Result")


class Row(NamedTuple):
    """One input, as it was given."""

    name: str  # by which an error is to call it
    value: object  # a text, which may be `Framed`, or ids
    mask: object = None
    max_tokens: int | None = None  # to cut it to


class Truncated(list[int]):
    """The ids of an input that was cut short."""


class InputReader:
    def __init__(self, tokenizer: Tokenizer | None, config: NetworkConfig, usual_first: Ids = ()) -> None:
        """`usual_first` is the checkpoint's forced_bos_token_id."""
        self.tokenizer, self._config = tokenizer, config
        self._most, self._sizes = config.max_tokens, (config.source_vocabulary, config.vocabulary)
        self._pair = lru_cache(_KEPT_PAIRS)(partial(LanguagePair, tokenizer, config, usual_first))
        self.languages = self._pair()
        self._has_met_unknown_text = Event()  # which its copies share

    def in_languages(self, source_lang: object, target_lang: object) -> "InputReader":
        if source_lang is None and target_lang is None:
            return self
        reader = copy(self)
        reader.languages = self._pair(checked("source_lang", source_lang), checked("target_lang", target_lang))
        return reader

    def require_tokenizer(self) -> Tokenizer:
        return self.languages.tokenizer

    def sources(self, rows: Sequence[Row]) -> list[Source | PentodeError]:
        """Without their padding, which a mask marks if there is one, so that each is read as it would be alone."""
        return self._sources(rows, self._listed(rows), False)

    def targets(self, rows: Sequence[Row]) -> list[Ids | PentodeError]:
        sources = self._sources(rows, self._listed(rows, lambda: self.languages.for_targets), True)
        return [x.ids if isinstance(x, Source) else x for x in sources]

    def whole(self, rows: Sequence[Row], are_targets: bool = False) -> list[Source]:
        """With every token, padding included."""
        listed = self._listed(rows, (lambda: self.languages.for_targets) if are_targets else None)
        pairs = zip(rows, sound(listed), strict=True)
        return [
            Source(self._checked(ids, row.name, are_targets, may_be_cut=False), _visible(row.mask, len(ids)))
            for row, ids in pairs
        ]

    def prefix(self, value: object, what: str) -> list[int]:
        """Without the padding and the end token that a tokenizer adds, or a start token that is one of those."""
        if isinstance(value, str):
            tokenizer = self.require_tokenizer()
            ids = tokenizer.unframed(sound(self._listed([Row(what, value)], tokenizer.for_targets))[0])
        else:
            ids, ends = self._unpadded(_integers(value, what), ()), self._config.end_tokens
            ids = ids[1:] if ids and ids[0] == self._config.start_token and ids[0] in ends else ids
            ids = ids[:-1] if ids[1:] and ids[-2] in ends and self.languages.is_language(ids[-1:]) else ids
            ids = ids[:-1] if ids and ids[-1] in ends else ids
        return self.in_vocabulary(ids, what)

    def ids(self, value: object, what: str) -> list[int]:
        return self.in_vocabulary(_integers(value, what, "a list of ids"), what)

    def in_vocabulary(self, ids: list[int], what: str, is_target: bool = True) -> list[int]:
        size = self._sizes[is_target]
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < size:
                raise ArgumentError(f"{what} holds id {extreme}, outside the vocabulary of 0 to {size - 1}")
        return ids

    def _sources(
        self, rows: Sequence[Row], listed: list[list[int] | PentodeError], are_targets: bool
    ) -> list[Source | PentodeError]:
        sources: list[Source | PentodeError] = []
        for row, ids in zip(rows, listed, strict=True):
            try:
                sources.append(ids if isinstance(ids, PentodeError) else self._source(row, ids, are_targets))
            except PentodeError as error:
                sources.append(error)
        return sources

    def _listed(
        self, rows: Sequence[Row], for_targets: Callable[[], Tokenizer] | None = None
    ) -> list[list[int] | PentodeError]:
        """With one call of the tokenizer, which is that of sources unless `for_targets` gives another."""
        listed: list[Any] = []
        for row in rows:
            try:
                if isinstance(row.value, str | Framed):
                    listed.append(self._text(row))
                else:
                    ids = _integers(row.value, row.name)
                    listed.append((not for_targets and self.languages.mistake_in_ids(ids, row.name)) or ids)
            except PentodeError as error:
                listed.append(error)
        if places := [place for place, x in enumerate(listed) if isinstance(x, str)]:
            tokenizer = for_targets() if for_targets else self.languages.for_sources
            for place, ids in zip(places, tokenizer.encode_many([listed[place] for place in places]), strict=True):
                self._notice_unknown(tokenizer, listed[place], ids)
                listed[place] = (not for_targets and self.languages.mistake_in_text(listed[place], ids)) or ids
        return listed

    def _text(self, row: Row) -> str:
        text, frame = _framed(row)
        if row.max_tokens and (room := (MAX_CHARACTERS - sum(map(len, frame))) // max(len(frame) - 1, 1)) > 0:
            text = text[-room:] if len(text) > room and self.require_tokenizer().cuts_start else text[:room]
        if len(whole := text.join(frame)) > MAX_CHARACTERS:
            raise ArgumentError(f"{row.name} has {len(whole)} characters and the limit is {MAX_CHARACTERS}: split it")
        return require_unicode(whole, row.name)

    def _source(self, row: Row, ids: list[int], is_target: bool) -> Source:
        if (visible := _visible(row.mask, len(ids))) is None:
            if ids and not (ids := self._unpadded(ids, (_IGNORED_LABEL,) * is_target)):
                raise ArgumentError(f"{row.name} holds only padding")
        elif any(visible):
            kept = slice(visible.index(True), len(visible) - visible[::-1].index(True))
            ids, visible = ids[kept], None if all(visible[kept]) else visible[kept]
        elif ids:
            raise ArgumentError(f"attention_mask hides all of {row.name}: leave at least its end token visible")
        if row.max_tokens and len(ids) > row.max_tokens and isinstance(row.value, Framed) and len(row.value.frame) > 2:
            ids, visible = Truncated(self._with_each_copy_cut(row, row.max_tokens)), None
        elif row.max_tokens and len(ids) > row.max_tokens:
            start, end = self._excess(row, ids, row.max_tokens)
            ids, visible = Truncated(ids[:start] + ids[end:]), visible and visible[:start] + visible[end:]
        elif row.max_tokens and isinstance(row.value, str | Framed) and len(_framed(row).whole) > MAX_CHARACTERS:
            ids = Truncated(ids)
        return Source(self._checked(ids, row.name, is_target, may_be_cut=not is_target), visible)

    def _unpadded(self, ids: list[int], other_pads: tuple[int, ...]) -> list[int]:
        """Without a run of padding at either end. Where the pad id is also an end token, the first at the end stays."""
        pad = self._config.pad_token
        pads, first, end = (pad, *other_pads), 0, len(ids)
        while first < end and ids[end - 1] in pads:
            end -= 1
        while first < end and ids[first] in pads:
            first += 1
        end += end < len(ids) and ids[end] == pad and pad in self._config.end_tokens
        return ids if end - first == len(ids) else ids[first:end]

    def _excess(self, row: Row, ids: list[int], most: int) -> tuple[int, int]:
        """The tokens to drop. They are never the start token, the end token or those of the template."""
        tokenizer = self.tokenizer
        head, tail = tokenizer.framing(ids) if tokenizer else (0, 0)
        tail = max(tail, ids[-1] in self._config.end_tokens)
        if tokenizer and isinstance(row.value, Framed):
            (text, frame), ending = row.value, row.value.text[-_CONTEXT:].encode(errors="ignore").decode()
            before, alone, followed = self.languages.for_sources.encode_many([frame[0], ending, ending + frame[-1]])
            head = max(head, shared_length(before[: len(before) - tail], ids))
            tail = len(followed) - shared_length(alone[: len(alone) - tail], followed)
            if any(frame) and text and head + tail >= most:
                raise ArgumentError(
                    f"{row.name} cannot be cut to {most} tokens: the rest of its prompt has {head + tail}"
                )
        if head + tail > most:
            raise ArgumentError(f"{row.name} cannot be cut to {most} tokens: the least is {head + tail}")
        start = head if tokenizer and tokenizer.cuts_start else most - tail
        return start, start + len(ids) - most

    def _with_each_copy_cut(self, row: Row, most: int) -> list[int]:
        """For a template that has the text more than once."""
        (text, frame), tokenizer = _framed(row), self.languages.for_sources

        def ids(size: int) -> list[int]:
            kept = text[len(text) - size :] if tokenizer.cuts_start else text[:size]
            return tokenizer.encode(kept.strip().join(frame))

        sizes = range(1, min(len(text), MAX_CHARACTERS // len(frame)) + 1)
        if not (size := bisect_right(sizes, most, key=lambda size: len(ids(size)))):
            raise ArgumentError(f"{row.name} cannot be cut to {most} tokens: the rest of its prompt has {len(ids(0))}")
        return ids(size)

    def _checked(self, ids: list[int], what: str, is_target: bool, may_be_cut: bool) -> list[int]:
        if len(ids) > (most := self._most):
            cure = f"split it, or cut it with max_input_tokens={most}" if may_be_cut else "shorten it"
            raise ArgumentError(f"{what} has {len(ids)} tokens and the limit is {most}: {cure}")
        if not ids:
            raise ArgumentError(f"{what} is empty: it needs at least the end token")
        return self.in_vocabulary(ids, what, is_target)

    def _notice_unknown(self, tokenizer: Tokenizer, text: str, ids: list[int]) -> None:
        """Once for each model. The text itself stays out of the log."""
        if not self._has_met_unknown_text.is_set() and (share := tokenizer.unknown_share(text, ids)) >= _MUCH_UNKNOWN:
            self._has_met_unknown_text.set()
            log.warning(
                "This model cannot read %.0f%% of a text, which is unknown to its vocabulary. "
                "Its answers ignore that part of any such text: use a model that knows the language",
                100 * share,
            )


def rows_of(inputs: Inputs, what: str, mask: Mask | None = None, max_tokens: int | None = None) -> list[Row]:
    """A string or a list of ids is one row, and a tokenizer's result brings its own mask."""
    if isinstance(inputs, Mapping) and "input_ids" in inputs:
        inputs, mask = inputs["input_ids"], inputs.get("attention_mask") if mask is None else mask
    values = [inputs] if isinstance(inputs, str) else None if isinstance(inputs, Set) else as_list(inputs)
    if values is None:
        raise ArgumentTypeError(
            f"{what}s must be a string, a list of strings or a list of id lists, not {type(inputs).__name__}"
        )
    is_one = isinstance(inputs, str) or is_ids(values)
    values = [values] if is_ids(values) else values
    masks = [None] * len(values) if mask is None else as_list(mask)
    masks = [masks] if is_one and masks and isinstance(masks[0], Integral | float) else masks
    if masks is None or len(masks) != len(values):
        raise ArgumentError(_MASK_SHAPE)
    pairs = enumerate(zip(values, masks, strict=True))
    return [Row(what if is_one else f"{what} {index}", *pair, max_tokens) for index, pair in pairs]


def in_template(rows: list[Row], frame: tuple[str, ...], strips: bool = True) -> list[Row]:
    """As in jobs, a text is stripped, since a trailing space may be a token."""
    framed = []
    for row in rows:
        if not isinstance(text := row.value, str):
            raise ArgumentTypeError(f"{row.name} goes in a template, so it must be a string, not {type(text).__name__}")
        framed.append(row._replace(value=Framed(text.strip() if strips else text, frame)))
    return framed


def is_ids(values: list[Any]) -> bool:
    """Rather than a list of rows."""
    return bool(values) and not isinstance(values[0], str) and isinstance(as_integers(values[:1])[0], Integral)


def sound(results: list[Result | PentodeError]) -> list[Result]:
    """Raises the first error among them."""
    for result in results:
        if isinstance(result, PentodeError):
            raise result
    return cast("list[Result]", results)


def first_error_or_all(results: list[Any]) -> Any:
    return next((result for result in results if isinstance(result, Exception)), results)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of the start that they have in common."""
    return sum(1 for _ in takewhile(bool, map(eq, first, second)))


def require_unicode(text: str, what: str) -> str:
    if not text.isascii() and (found := _SURROGATE.search(text)):
        raise ArgumentError(f"{what} is not valid Unicode at character {found.start()}: give it as UTF-8")
    return text


def _framed(row: Row) -> Framed:
    return row.value if isinstance(row.value, Framed) else Framed(str(row.value), ("", ""))


def _visible(mask: object, length: int) -> list[bool] | None:
    if mask is None:
        return None
    if (flags := as_list(mask)) is None or len(flags) != length:
        raise ArgumentError(_MASK_SHAPE)
    if any(flag not in (0, 1) for flag in flags):
        raise ArgumentError("attention_mask must hold only 1 (attend) and 0 (hide)")
    return [*map(bool, flags)]


def _integers(value: object, what: str, wanted: str = "a string or a list of ids") -> list[int]:
    if (ids := as_list(value)) is None:
        raise ArgumentTypeError(f"{what} must be {wanted}, not {type(value).__name__}")
    if set(map(type, ids)) == {int}:
        return ids
    for kind in set(map(type, ids := as_integers(ids))):
        if kind is not int and (kind is bool or not issubclass(kind, Integral)):
            raise ArgumentTypeError(f"{what} holds a {kind.__name__}, and ids must be integers")
    return ids

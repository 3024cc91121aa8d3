"""Whatever a user passes as input, turned into checked lists of ids. Kernels trust what leaves this module."""

import logging
import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from pentode.core.errors import ArgumentError, ArgumentTypeError, ModelError, PentodeError
from pentode.runtime.engine.options import MAX_TOKENS
from pentode.runtime.engine.request import Source
from pentode.runtime.files.tokenizer import FILENAMES, Tokenizer
from pentode.runtime.network import NetworkConfig

log = logging.getLogger("pentode")

MAX_CHARACTERS = 32 * MAX_TOKENS  # longer text is refused without the wait for its tokens
_SURROGATE = re.compile("[\ud800-\udfff]")
_IGNORED_LABEL = -100  # transformers' collators pad labels with it
_MUCH_UNKNOWN = (
    0.2  # of a text. A short Chinese sentence after an English instruction passes it, and a stray symbol does not.
)

_MASK_SHAPE = "attention_mask must have a row for each input and a value for each of its tokens"

Inputs = str | Sequence[str] | Sequence[Sequence[int]] | Tensor
Mask = Tensor | Sequence[Sequence[int]]


class Truncated(list[int]):
    """The ids of a text that was cut short."""


class InputReader:
    def __init__(self, tokenizer: Tokenizer | None, config: NetworkConfig) -> None:
        self.tokenizer, self._config = tokenizer, config
        self._has_met_unknown_text = False

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ModelError(
                f"this checkpoint has no {FILENAMES}: name one with --tokenizer, or in Python use tokenizer= or ids"
            )
        return self.tokenizer

    def whole(self, inputs: Inputs, attention_mask: Mask | None) -> list[Source]:
        """With every token, padding included."""
        return [self._whole(row, mask, name) for name, row, mask in _with_masks(inputs, attention_mask)]

    def sources(self, inputs: Inputs, attention_mask: Mask | None) -> list[Source]:
        return [self.source(row, mask, name) for name, row, mask in _with_masks(inputs, attention_mask)]

    def source(self, row: object, mask: object, what: str) -> Source:
        """Without its padding, which the mask marks if there is one. Positions are relative, so that is safe."""
        if mask is None:
            return Source(self.unpadded(row, what))
        ids, visible = self._whole(row, mask, what)
        if not visible or not any(visible):
            raise ArgumentError(f"attention_mask hides all of {what}: leave at least its end token visible")
        kept = slice(visible.index(True), len(visible) - visible[::-1].index(True))
        return Source(ids[kept], None if all(visible[kept]) else visible[kept])

    def targets(self, targets: Inputs) -> list[list[int]]:
        return [self.unpadded(row, name, _IGNORED_LABEL) for name, row in named_rows(targets, "target")]

    def unpadded(self, row: object, what: str, *other_pads: int, max_tokens: int | None = None) -> list[int]:
        """Without a run of padding at either end. Where the pad id is also an end token, the first at the end stays."""
        ids, pad = self._listed(row, what, max_tokens), self._config.pad_token
        pads, first, end = (pad, *other_pads), 0, len(ids)
        while first < end and ids[end - 1] in pads:
            end -= 1
        while first < end and ids[first] in pads:
            first += 1
        end += end < len(ids) and ids[end] == pad and pad in self._config.end_tokens
        if ids and first == end:
            raise ArgumentError(f"{what} holds only padding")
        return self._checked(ids if end - first == len(ids) else ids[first:end], what)

    def each(self, texts: Sequence[str], what: str, max_tokens: int | None = None) -> list[list[int] | PentodeError]:
        """What `unpadded` returns or raises for each text, from one call of the tokenizer."""
        sound = [
            i for i, x in enumerate(texts) if len(x) <= MAX_CHARACTERS and (x.isascii() or not _SURROGATE.search(x))
        ]
        encoded = dict(zip(sound, self.require_tokenizer().encode_many([texts[i] for i in sound]), strict=True))
        results: list[list[int] | PentodeError] = []
        vocabulary, pad, most = self._config.vocabulary, self._config.pad_token, max_tokens or MAX_TOKENS
        for index, text in enumerate(texts):
            ids = encoded.get(index)
            if ids and len(ids) <= most and max(ids) < vocabulary and ids[0] != pad != ids[-1]:  # the usual case
                self._notice_unknown(text, ids)
                results.append(ids)
                continue
            try:
                results.append(self.unpadded(text, what, max_tokens=max_tokens))
            except PentodeError as error:
                results.append(error)
        return results

    def one(self, row: object, what: str) -> list[int]:
        return self._checked(self._listed(row, what), what)

    def ids(self, row: object, what: str) -> list[int]:
        if (ids := _as_list(row)) is None:
            raise ArgumentTypeError(f"{what} must be a list of ids, not {type(row).__name__}")
        return self._in_vocabulary(_integers(ids, what), what)

    def _whole(self, row: object, mask: object, what: str) -> Source:
        ids = self.one(row, what)
        if mask is None:
            return Source(ids)
        if (flags := _as_list(mask)) is None or len(flags) != len(ids):
            raise ArgumentError(_MASK_SHAPE)
        if any(flag not in (0, 1) for flag in flags):
            raise ArgumentError("attention_mask must hold only 1 (attend) and 0 (hide)")
        return Source(ids, [*map(bool, flags)])

    def _listed(self, row: object, what: str, max_tokens: int | None = None) -> list[int]:
        """Only a text is cut to `max_tokens`."""
        if not isinstance(row, str):
            if (ids := _as_list(row)) is None:
                raise ArgumentTypeError(f"{what} must be a string or a list of ids, not {type(row).__name__}")
            return _integers(ids, what)
        if len(row) > MAX_CHARACTERS:
            raise ArgumentError(f"{what} has {len(row)} characters and the limit is {MAX_CHARACTERS}: split it")
        ids = self.require_tokenizer().encode(row)
        self._notice_unknown(row, ids)
        if max_tokens and len(ids) > max_tokens:
            return Truncated(self.require_tokenizer().truncate(ids, max_tokens))
        return ids

    def _checked(self, ids: list[int], what: str) -> list[int]:
        if len(ids) > MAX_TOKENS:
            raise ArgumentError(f"{what} has {len(ids)} tokens and the limit is {MAX_TOKENS}: split it")
        if not ids:
            raise ArgumentError(f"{what} is empty: it needs at least the end token")
        return self._in_vocabulary(ids, what)

    def _in_vocabulary(self, ids: list[int], what: str) -> list[int]:
        size = self._config.vocabulary
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < size:
                raise ArgumentError(f"{what} holds id {extreme}, outside the vocabulary of 0 to {size - 1}")
        return ids

    def _notice_unknown(self, text: str, ids: list[int]) -> None:
        """Once for each model. The text itself stays out of the log."""
        if (
            not self._has_met_unknown_text
            and (share := self.require_tokenizer().unknown_share(text, ids)) >= _MUCH_UNKNOWN
        ):
            self._has_met_unknown_text = True
            log.warning(
                "This model cannot read %.0f%% of a text, which is unknown to its vocabulary. "
                "Its answers ignore that part of any such text: use a model that knows the language",
                100 * share,
            )


def named_rows(inputs: Inputs, what: str) -> list[tuple[str, object]]:
    """Each with the name by which an error is to call it."""
    if isinstance(inputs, str):
        return [(what, inputs)]
    rows = _as_list(inputs)
    if rows is None or (rows and isinstance(rows[0], Integral)):
        raise ArgumentTypeError(f"{what}s must be a string, a list of strings or a list of id lists")
    return [(f"{what} {index}", row) for index, row in enumerate(rows)]


def _with_masks(inputs: Inputs, attention_mask: Mask | None) -> list[tuple[str, object, object]]:
    rows = named_rows(inputs, "input")
    masks = [None] * len(rows) if attention_mask is None else _as_list(attention_mask)
    if masks is None or len(masks) != len(rows):
        raise ArgumentError(_MASK_SHAPE)
    return [(name, row, mask) for (name, row), mask in zip(rows, masks, strict=True)]


def _integers(ids: list[Any], what: str) -> list[int]:
    for kind in set(map(type, ids)):
        if kind is bool or not issubclass(kind, Integral):
            raise ArgumentTypeError(f"{what} holds a {kind.__name__}, and ids must be integers")
    return ids


def _as_list(value: object) -> list[Any] | None:
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray) else None

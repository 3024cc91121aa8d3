"""Whatever a user passes as input, turned into checked lists of ids. Kernels trust what leaves this module."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from pentode.core.errors import ArgumentError, ArgumentTypeError, ModelError, PentodeError
from pentode.files.tokenizer import FILENAMES, Tokenizer
from pentode.generation.options import MAX_TOKENS

MAX_CHARACTERS = 32 * MAX_TOKENS  # longer text is refused without the wait for its tokens
_SURROGATE = re.compile("[\ud800-\udfff]")

Inputs = str | Sequence[str] | Sequence[Sequence[int]] | Tensor


class InputReader:
    def __init__(self, tokenizer: Tokenizer | None, vocabulary: int) -> None:
        self.tokenizer, self._vocabulary = tokenizer, vocabulary

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ModelError(
                f"this checkpoint has no {FILENAMES}: name one with --tokenizer, or in Python use tokenizer= or ids"
            )
        return self.tokenizer

    def many(self, inputs: Inputs, what: str) -> list[list[int]]:
        if isinstance(inputs, str):
            return [self.one(inputs, what)]
        rows = _as_list(inputs)
        if rows is None or (rows and isinstance(rows[0], Integral)):
            raise ArgumentTypeError(f"{what}s must be a string, a list of strings or a list of id lists")
        return [self.one(row, f"{what} {index}") for index, row in enumerate(rows)]

    def each(self, texts: Sequence[str], what: str) -> list[list[int] | PentodeError]:
        """What `one` returns or raises for each text, from one call of the tokenizer."""
        sound = [
            i for i, x in enumerate(texts) if len(x) <= MAX_CHARACTERS and (x.isascii() or not _SURROGATE.search(x))
        ]
        encoded = dict(zip(sound, self.require_tokenizer().encode_many([texts[i] for i in sound]), strict=True))
        results: list[list[int] | PentodeError] = []
        for index, text in enumerate(texts):
            ids = encoded.get(index)
            if ids and len(ids) <= MAX_TOKENS and max(ids) < self._vocabulary:  # all that a tokenizer can get wrong
                results.append(ids)
                continue
            try:
                results.append(self.one(text, what))
            except PentodeError as error:
                results.append(error)
        return results

    def one(self, row: object, what: str) -> list[int]:
        if isinstance(row, str):
            if len(row) > MAX_CHARACTERS:
                raise ArgumentError(f"{what} has {len(row)} characters and the limit is {MAX_CHARACTERS}: split it")
            row = self.require_tokenizer().encode(row)
        ids = _as_list(row)
        if ids is None:
            raise ArgumentTypeError(f"{what} must be a string or a list of ids, not {type(row).__name__}")
        if len(ids) > MAX_TOKENS:
            raise ArgumentError(f"{what} has {len(ids)} tokens and the limit is {MAX_TOKENS}: split it")
        if not ids:
            raise ArgumentError(f"{what} is empty: it needs at least the end token")
        return self.ids(ids, what)

    def ids(self, row: object, what: str) -> list[int]:
        ids = _as_list(row)
        if ids is None:
            raise ArgumentTypeError(f"{what} must be a list of ids, not {type(row).__name__}")
        for kind in set(map(type, ids)):
            if kind is bool or not issubclass(kind, Integral):
                raise ArgumentTypeError(f"{what} holds a {kind.__name__}, and ids must be integers")
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < self._vocabulary:
                raise ArgumentError(f"{what} holds id {extreme}, outside the vocabulary of 0 to {self._vocabulary - 1}")
        return ids


def without_padding(ids: list[int], end_token: int, pad_token: int) -> list[int]:
    """Drop the pad ids that follow an end token, as a tokenizer leaves them in a batch."""
    length = len(ids)
    while length > 1 and ids[length - 1] == pad_token:
        length -= 1
    return ids[:length] if ids[length - 1] == end_token != pad_token else ids


def read_mask(attention_mask: object, lengths: list[int]) -> list[list[bool]]:
    rows = [_as_list(row) for row in _as_list(attention_mask) or []]
    if [row and len(row) for row in rows] != lengths:
        raise ArgumentError("attention_mask must have a row for each input and a value for each of its tokens")
    if any(value not in (0, 1) for row in rows for value in row or ()):
        raise ArgumentError("attention_mask must hold only 1 (attend) and 0 (hide)")
    return [[bool(value) for value in row or ()] for row in rows]


def _as_list(value: object) -> list[Any] | None:
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray) else None

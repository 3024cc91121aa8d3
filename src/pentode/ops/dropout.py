"""Dropout that keeps no mask. As in attention, a hash of its row's and its column's random words decides each value."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pentode.backends.work import MIXERS, dropout_boost, dropout_threshold
from pentode.core.sizes import round_up
from pentode.formula import Expr
from pentode.formula.functions import cast, where
from pentode.kernels import kernel

_ALIGNMENT = 4  # words, so that no length changes which kernels are compiled


class Dropout(NamedTuple):
    """A formula's last arguments, which it hands to `dropped`."""

    row_words: Tensor | None  # with a last axis of 1
    column_words: Tensor | None
    threshold: int
    boost: float


NO_DROPOUT = Dropout(None, None, 0, 1.0)


class Noise:
    """Hands out runs of random words that were drawn together."""

    def __init__(self, words: Any) -> None:
        self._words, self._used = words, 0

    @staticmethod
    def words_for(rows: int, columns: int) -> int:
        """Enough for one dropout."""
        return rows + columns + 2 * _ALIGNMENT

    def take(self, *shape: int) -> Tensor:
        first, count = self._used, math.prod(shape)
        self._used += round_up(count, _ALIGNMENT)
        run: Tensor = self._words[first : first + count]
        return run.view(shape)

    def dropout(self, rate: float, shape: Sequence[int]) -> Dropout:
        return _dropout(rate, self.take(*shape[:-1], 1), self.take(shape[-1])) if rate else NO_DROPOUT


def draw_noise(beside: Tensor, *shape: int) -> Tensor:
    """From PyTorch's generator, so seeds, gradient checkpointing and CUDA graphs treat it as they do any dropout."""
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=beside.device)


def draw_dropout(x: Tensor, rate: float) -> Dropout:
    return _dropout(rate, draw_noise(x, *x.shape[:-1], 1), draw_noise(x, x.shape[-1])) if rate else NO_DROPOUT


def dropped(x: Expr, row_word: Any, column_word: Any, threshold: Expr, boost: Expr) -> Expr:
    if row_word is None:
        return x
    mixed = (row_word ^ column_word) * MIXERS[0]
    return where((mixed ^ mixed >> 15) * MIXERS[1] >= threshold, x * boost, 0)


def dropped_as(x: Tensor, dtype: torch.dtype, dropout: Dropout) -> Tensor:
    out: Tensor = x if dropout is NO_DROPOUT and x.dtype == dtype else _drop(x, dtype, *dropout)
    return out


@kernel
def add_dropped(x: Expr, branch: Expr, *dropout: Any) -> Expr:
    return x + dropped(branch, *dropout)


@kernel
def _drop(x: Expr, dtype: torch.dtype, *dropout: Any) -> Expr:
    return cast(dropped(x, *dropout), dtype)


def _dropout(rate: float, row_words: Tensor, column_words: Tensor) -> Dropout:
    return Dropout(row_words, column_words, dropout_threshold(rate), dropout_boost(rate))

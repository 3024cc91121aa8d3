"""Dropout that keeps no mask. As in attention, a hash of its row's and its column's random words decides each value."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pentode.backends.work import MIXERS, dropout_boost, dropout_threshold
from pentode.formula import Expr
from pentode.formula.functions import where


class Dropout(NamedTuple):
    """A formula's last arguments, which it hands to `dropped`."""

    row_words: Tensor | None  # [rows, 1]
    column_words: Tensor | None
    threshold: int
    boost: float

    @staticmethod
    def of(rate: float, row_words: Tensor, column_words: Tensor) -> "Dropout":
        return Dropout(row_words, column_words, dropout_threshold(rate), dropout_boost(rate)) if rate else NO_DROPOUT


NO_DROPOUT = Dropout(None, None, 0, 1.0)


def draw_noise(beside: Tensor, *shape: int) -> Tensor:
    """From PyTorch's generator, so seeds, gradient checkpointing and CUDA graphs treat it as they do any dropout."""
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=beside.device)


def dropped(x: Expr, row_word: Any, column_word: Any, threshold: Expr, boost: Expr) -> Expr:
    if row_word is None:
        return x
    mixed = (row_word ^ column_word) * MIXERS[0]
    return where((mixed ^ mixed >> 15) * MIXERS[1] >= threshold, x * boost, 0)

"""A batch's slots as the host sees them, from one asynchronous copy."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Backend
from pentode.ir.slots import Field, Hypotheses, Slots


class Snapshot:
    """Each array is [places, beams, ...]. An answer is a finished hypothesis, or with one beam the slot itself."""

    def __init__(self, table: np.ndarray, width: int) -> None:
        floats = table.view(np.float32)
        self.done, self.positions, self.running_scores = table[:, 0, 0], table[:, 0, 1], floats[..., 2]
        self.lengths, self.scores = table[..., 3], floats[..., 4]
        self.tokens, self.logprobs = table[..., 5 : 5 + width], floats[..., 5 + width : 5 + 2 * width]
        self.history = table[..., 5 + 2 * width :]


def copy_slots(
    backend: Backend,
    slots: Slots,
    finished: Hypotheses | None,
    places: int,
    beams: int,
    longest: int,
    has_history: bool,
) -> Callable[[], Snapshot]:
    """Of the first places, up to the `longest` position. Calling the result waits for the copy."""
    count, width, positions = places * beams, min(longest, slots.capacity) + 1, slots.state[:, Field.POSITION]
    answers = finished or Hypotheses(slots.history, slots.logprobs, positions, slots.scores)
    columns: list[Tensor] = [slots.state[:, Field.DONE], positions, slots.scores, answers.lengths, answers.scores]
    rows = answers.tokens, answers.logprobs, *[slots.history] * has_history
    parts = [*(column[:count, None] for column in columns), *(row[:count, :width] for row in rows)]
    wait = backend.copy_to_host(torch.cat([part.view(torch.int32) for part in parts], 1))
    return lambda: Snapshot(wait().numpy().reshape(places, beams, -1), width)

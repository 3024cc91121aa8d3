"""A kernel writes in no fixed order, so what it overwrites must share no memory with its other operands."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from pentode.core.errors import ArgumentError
from pentode.formula import Formula

_MOST_WORK = 10**6  # for NumPy's exact test, which can take exponential time


class Overlaps:
    """For tensors laid out as these are. `names` has those of one run of the call's tensors."""

    def __init__(self, formula: Formula, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        self._formula, self._names = formula, names
        written = {result.into for result in formula.results}
        self._is_written = [names[slot % len(names)] in written for slot in range(len(tensors))]
        self._spans = [_span(tensor) * tensor.itemsize for tensor in tensors]

    def are_possible(self, addresses: Sequence[int]) -> bool:
        reach = written_reach = 0
        for start, span, is_written in sorted(zip(addresses, self._spans, self._is_written, strict=True)):
            if start < (reach if is_written else written_reach):
                return True
            if start + span > reach:
                reach = start + span
            if is_written:
                written_reach = start + span
        return False

    def separated(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """With copies in place of inputs that would be overwritten before they are read."""
        safe, width = list(tensors), len(self._names)
        starts = np.array([tensor.data_ptr() for tensor in tensors])
        ends = starts + self._spans
        for slot in np.flatnonzero(self._is_written).tolist():
            for other in np.flatnonzero((starts < ends[slot]) & (ends > starts[slot])).tolist():
                if other == slot or not _share_memory(tensors[slot], safe[other]):
                    continue
                if self._is_written[other]:
                    first, second = self._names[slot % width], self._names[other % width]
                    raise ArgumentError(f"{self._formula.name}: {first} and {second} are overwritten, but share memory")
                is_twin = tensors[slot].itemsize == tensors[other].itemsize and tensors[slot].is_set_to(tensors[other])
                is_in_step = is_twin and other // width == slot // width
                if not is_in_step or any(result.into and result.reduction for result in self._formula.results):
                    whole = tensors[other].as_strided([_span(tensors[other])], [1]).clone()
                    safe[other] = whole.as_strided(tensors[other].shape, tensors[other].stride())
        return safe


def _span(tensor: Tensor) -> int:
    """From its first element to its last."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


def _share_memory(a: Tensor, b: Tensor) -> bool:
    def footprint(tensor: Tensor) -> np.ndarray:
        """An array at the same addresses, which is never read."""
        strides = tuple(step * tensor.itemsize for step in tensor.stride())
        layout = {"shape": tuple(tensor.shape), "strides": strides, "typestr": f"|V{tensor.itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__={"data": (tensor.data_ptr(), True), **layout}))

    try:
        return np.shares_memory(footprint(a), footprint(b), max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True

"""Run a formula on real tensors. All that follows from their layout is worked out once, and kept."""

import operator
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from pentode.backends.layout import Layout, Operand
from pentode.backends.select import backend_for
from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.core.plan_cache import PlanCache
from pentode.core.torch_private import increment_versions, is_intercepting, is_zero_tensor, tensor_guards
from pentode.formula import Formula
from pentode.formula.expression import checked_int32
from pentode.kernels.overlap import Overlaps

OPTION_TYPES = (bool, str, type(None), torch.dtype)  # arguments that are compiled in

_PLAIN_TYPES = Tensor, Parameter
_address, _traits = Tensor.data_ptr, operator.attrgetter("dtype", "shape", "device", "requires_grad")

plans = PlanCache[Any](4096)


def is_watched(tensors: Iterable[Tensor]) -> bool:
    """Whether PyTorch must see a call on these tensors."""
    return is_intercepting() or not all(map(is_plain, tensors))


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES and not is_virtual(tensor)


def is_virtual(tensor: Tensor) -> bool:
    """Whether its values are not simply what lies at its address."""
    return tensor.is_meta or tensor.is_neg() or is_zero_tensor(tensor)


def require_memory(title: str, tensors: Iterable[Tensor]) -> None:
    if any(not x.data_ptr() and x.numel() for x in tensors):
        raise ArgumentError(f"{title}: a tensor has no memory: its storage has been freed")


def split(owner: Hashable, arguments: Iterable[Any]) -> tuple[Hashable, list[Tensor], list[float]] | None:
    """The key of a call's plan, its tensors and its numbers. None unless all are plain, and none is watched."""
    if is_intercepting():
        return None
    key: list[Any] = [owner, torch.is_grad_enabled()]
    tensors, numbers = [], []
    for x in arguments:
        kind = type(x)
        if kind is Tensor or kind is Parameter:
            key += _traits(x), x.stride(), x.is_neg() or is_zero_tensor(x)
            tensors.append(x)
        elif kind is float or kind is int:
            key.append(kind)
            numbers.append(x)
        elif kind in OPTION_TYPES:
            key.append(x)
        else:
            return None
    return tuple(key), tensors, numbers


class Resplitter:
    """Splits arguments that would have the same key as these, in a third of the time that making it takes."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._types, self._has_gradients = list(map(type, arguments)), torch.is_grad_enabled()
        self._is_tensor = [isinstance(x, Tensor) for x in arguments]
        self._is_number = [kind in (int, float) for kind in self._types]
        self._options = [(place, x) for place, x in enumerate(arguments) if isinstance(x, OPTION_TYPES)]
        self._are_alike = tensor_guards(compress(arguments, self._is_tensor))

    def split(self, arguments: Sequence[Any]) -> tuple[list[Tensor], list[float]] | None:
        if list(map(type, arguments)) != self._types or torch.is_grad_enabled() != self._has_gradients:
            return None
        for place, option in self._options:
            if arguments[place] != option:
                return None
        tensors = list(compress(arguments, self._is_tensor))
        if is_intercepting() or not self._are_alike(*tensors):
            return None
        return tensors, list(compress(arguments, self._is_number))


class Call:
    """A formula, ready for any operands that are laid out as these are."""

    def __init__(self, formula: Formula, operands: Sequence[Operand]) -> None:
        layout, self._title = Layout(formula, operands), formula.name
        backend, self._count = backend_for(layout.device), len(layout.numbers)
        self._allocators = [backend.allocator(*blank) for blank in layout.blanks]
        self._results, self._fills, self._fetched = layout.results, layout.fills, list(layout.fetched.values())
        self._integers = [i for i, name in enumerate(layout.numbers) if formula.inputs[name] == torch.int32]
        self._overwrites = bool(formula.overwrites)
        names = [name for name in formula.inputs if name not in layout.numbers]
        self._overlaps = Overlaps(formula, names, [x for x in operands if isinstance(x, Tensor)])
        self._apart: list[int] = []  # the last addresses that were found not to overlap
        slots = layout.operand_slots + len(layout.blanks)
        self._run = backend.compile_formula(layout.jobs, self._count + len(self._fetched), slots)

    def __call__(self, tensors: list[Tensor], numbers: list[float]) -> list[Tensor]:
        try:
            addresses = list(map(_address, tensors))
        except RuntimeError:  # a sparse tensor, which has the strides of an expanded one
            raise ArgumentTypeError(f"{self._title}: every tensor must be dense") from None
        if 0 in addresses:
            require_memory(self._title, tensors)
        if self._overwrites and addresses != self._apart:
            if self._overlaps.are_possible(addresses):
                tensors = self._overlaps.separated(tensors)
                addresses = list(map(_address, tensors))
            else:
                self._apart = addresses
        return self.run_apart(tensors, addresses, numbers[: self._count])

    def require_apart(self, tensors: list[Tensor]) -> None:
        require_memory(self._title, tensors)
        may_overlap = self._overlaps.are_possible(list(map(_address, tensors)))
        if may_overlap and any(map(operator.is_not, self._overlaps.separated(tensors), tensors)):
            raise ArgumentError(f"{self._title}: a tensor that is overwritten shares memory with one that is read")

    def run_apart(self, tensors: list[Tensor], addresses: list[int], numbers: list[float]) -> list[Tensor]:
        """For a caller who knows that nothing overlaps."""
        for place in self._integers:
            checked_int32(int(numbers[place]))
        if self._fetched:
            numbers = numbers + [tensors[slot].item() for slot in self._fetched]
        if self._allocators:
            new = list(map(operator.call, self._allocators))
            tensors, addresses = tensors + new, [*addresses, *map(_address, new)]
        self._run(tensors, addresses, numbers)
        for slot, value in self._fills:
            tensors[slot].fill_(value)
        results = list(map(tensors.__getitem__, self._results))
        if self._overwrites:  # so that autograd notices. New results are no worse for it.
            increment_versions(results)
        return results

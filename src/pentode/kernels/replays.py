"""A call's checks and launches follow from its arguments' layout, so a later one can replay them from a tape.

It then only compares the layout, allocates and launches. A call that wants a gradient, that PyTorch must see, or that
needs an operator of PyTorch's, such as a copy, runs the function itself.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from pentode.backends.select import backend_for
from pentode.backends.tape import ALIGNMENT, Replay, UnrecordableError, active, recorders
from pentode.core.generated import forwarder, generated, listed
from pentode.core.torch_private import is_intercepting, tensor_guards
from pentode.kernels.call import OPTION_TYPES, is_watched, plans

F = TypeVar("F", bound=Callable[..., Any])
Arguments = Sequence[Any]  # one for each parameter, in order
Run = Callable[[Arguments], Any]

_MOST_ALIKE = 8  # layouts with the same options and numbers of elements

# For arguments of some types. A tensor whose memory has been freed has the address 0.
_CALL = """def call(arguments):
    if is_intercepting() or active.recording is not None:
        return run(arguments)
    {names} = arguments
    key = signature, is_grad_enabled(), {options}{counts}
    for layout in find(key, ()):
        if layout.fits({tensors}):
            if layout.is_recordable:
                {addresses} = {pointers}
                if {are_all_set} and not ({any_bits}) % {alignment} and (layout.replay or layout.record(arguments)):
                    return layout.replay({addresses})[layout.returned]
            return run(arguments)
    return signature.meet(key, arguments)"""


def replayed(function: F) -> F:
    """For a function that writes to no argument, and that returns a tensor or a tuple of them.

    An operator has it twice: around its checks, and around the kernel that autograd and compiled graphs call.
    """
    parameters = inspect.signature(function).parameters.values()
    keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]

    def run(arguments: Arguments) -> Any:
        if not keywords:
            return function(*arguments)
        return function(*arguments[: -len(keywords)], **dict(zip(keywords, arguments[-len(keywords) :], strict=True)))

    return cast(F, functools.update_wrapper(forwarder(function, replaying(run, (int, float, *OPTION_TYPES))), function))


def replaying(run: Run, option_types: Collection[type]) -> Run:
    """Each value of an option has tapes of its own. A call with any other kind of argument is never replayed."""
    by_types: dict[tuple[type, ...], Run] = {}

    def call(arguments: Arguments) -> Any:
        if is_dynamo_compiling() or not recorders:
            return run(arguments)
        if not (own := by_types.get(types := (*map(type, arguments),))):
            others = {*types} - {*option_types}
            own = by_types[types] = _Signature(run, types).call if others and others <= {Tensor, Parameter} else run
        return own(arguments)

    return call


class _Signature:
    """The types of a call's arguments."""

    def __init__(self, run: Run, types: Sequence[type]) -> None:
        self._run, self.places = run, [place for place, kind in enumerate(types) if issubclass(kind, Tensor)]
        source = _CALL.format(
            names=listed("x{}", range(len(types))),
            options=listed("x{}", (place for place in range(len(types)) if place not in self.places)),
            counts=listed("x{}.numel()", self.places),
            tensors=listed("x{}", self.places),
            addresses=listed("a{}", self.places),
            pointers=listed("x{}.data_ptr()", self.places),
            are_all_set=" and ".join(map("a{}".format, self.places)),
            any_bits=" | ".join(map("a{}".format, self.places)),
            alignment=ALIGNMENT,
        )
        states = {"is_intercepting": is_intercepting, "active": active, "is_grad_enabled": torch.is_grad_enabled}
        self.call: Run = generated(source, run=run, signature=self, find=plans.get, **states)

    def meet(self, key: tuple[Any, ...], arguments: Arguments) -> Any:
        """A layout's first call, which makes every check."""
        results, tensors = self._run(arguments), [arguments[place] for place in self.places]
        if not is_watched(tensors) and backend_for(tensors[0].device) in recorders:
            plans.add(key, (_Layout(self, tensors, results), *plans.get(key, ())[: _MOST_ALIKE - 1]))
        return results

    def as_pass(self, arguments: Arguments, *tensors: Tensor) -> Any:
        own = dict(zip(self.places, tensors, strict=True))
        results = self._run(tuple(own.get(place, x) for place, x in enumerate(arguments)))
        return results if isinstance(results, tuple) else (results,)


class _Layout:
    """It is recorded at its second call, since many never have one."""

    def __init__(self, signature: _Signature, tensors: Sequence[Tensor], results: Any) -> None:
        self._signature, self.fits = signature, tensor_guards(tensors)
        self.returned = slice(None) if isinstance(results, tuple) else 0
        wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        self.is_recordable = not wants_gradient and len({x.device for x in tensors}) == 1
        self.replay: Replay | None = None

    def record(self, arguments: Arguments) -> Replay | None:
        tensors = [arguments[place] for place in self._signature.places]
        try:
            self.replay = backend_for(tensors[0].device).record(self._signature.as_pass, tuple(arguments), tensors)
        except UnrecordableError:
            self.is_recordable = False
        return self.replay

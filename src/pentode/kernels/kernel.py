"""`@pentode.kernel`: a Python formula, called like any function of tensors."""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pentode.backends.layout import Operand, device_of
from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.core.generated import forwarder
from pentode.core.torch_private import constant_when_compiled
from pentode.formula import Expr
from pentode.formula.expression import FLOAT, constant
from pentode.formula.tracing import TensorType, Trace, call_flat, names_of, trace
from pentode.kernels.autograd import Plan, execute, execute_rows, made_safe, make_plan
from pentode.kernels.call import OPTION_TYPES, Resplitter, plans, split
from pentode.kernels.dispatch import dispatch
from pentode.kernels.lowered import Lowered
from pentode.kernels.replays import replaying

Arguments = Sequence[Any]  # one for each parameter, in order

_kernels: weakref.WeakValueDictionary[str, "Kernel"] = weakref.WeakValueDictionary()


class _Planned(NamedTuple):
    plan: Plan
    returns_tuple: bool
    resplitter: Resplitter


class Kernel:
    """A function that is traced once for each combination of dtypes and options, and runs as one fused kernel."""

    def __init__(self, function: Callable[..., Any], inplace: str | Sequence[str] = ()) -> None:
        if not inspect.isfunction(function):
            raise ArgumentTypeError(f"kernel takes a function written with def or lambda, not {function!r}")
        self._function, self._inplace = function, (inplace,) if isinstance(inplace, str) else tuple(inplace)
        self._title, self._id = function.__name__, hex(id(self))  # torch.compile could make an int symbolic
        parameters = inspect.signature(function).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            raise ArgumentTypeError(f"{self._title}: a kernel's parameters need names, so it cannot take **keywords")
        if len(set(self._inplace) & set(parameters)) < len(self._inplace):
            raise ArgumentError(f"{self._title}: inplace must name parameters, each once, but is {self._inplace}")
        self._traces: dict[tuple[object, ...], Trace] = {}
        self._flatten = forwarder(function, lambda arguments: arguments)
        # A number is no option: it may be new at every call.
        self._enter = self._call if self._inplace else replaying(self._call, OPTION_TYPES)
        functools.update_wrapper(self, function, updated=())
        _kernels[self._id] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._enter(self._flatten(*args, **kwargs))

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """The formula, facts, cost and generated source for these arguments. Nothing is run."""
        rows = self._rows(self._checked(self._flatten(*args, **kwargs)))
        formulas = {self._trace(_types(row)).formula for row in rows}
        if len(formulas) > 1:
            raise ArgumentError(f"{self._title}: lists of mixed dtypes take a kernel for each: lower one at a time")
        return Lowered(formulas.pop(), [x for row in rows for x in _operands(row)])

    def __reduce__(self) -> str:
        return self._function.__qualname__  # by name, as a function is

    def __repr__(self) -> str:
        return f"<kernel {self._title}>"

    def _call(self, arguments: Arguments) -> Any:
        if is_dynamo_compiling():
            return self._call_in_graph(arguments)
        planned = plans.get(self)  # the last one used, which is the likeliest
        if not (planned and (found := planned.resplitter.split(arguments))):
            try:
                keyed = split(self, arguments)
            except RuntimeError:  # a tensor with no strides, which the checks will name
                keyed = None
            if keyed is None:
                return self._call_unplanned(arguments)
            key, found = keyed[0], keyed[1:]
            if (planned := plans.get(key)) is None:
                planned = plans.add(key, self._plan(arguments))
            plans[self] = planned
        self._check_values(arguments)
        results = planned.plan(*found)
        return tuple(results) if planned.returns_tuple else results[0]

    def _plan(self, arguments: Arguments) -> _Planned:
        formula, returns_tuple = self._trace(_types(checked := self._checked(arguments)))
        return _Planned(make_plan(formula, _operands(checked)), returns_tuple, Resplitter(arguments))

    def _call_unplanned(self, arguments: Arguments) -> Any:
        if any(isinstance(x, Expr) for x in arguments):
            return self._inlined(arguments)
        rows = self._rows(arguments := self._checked(arguments))
        traces = [self._trace(_types(row)) for row in rows]
        work: list[Any] = [(traced.formula, _operands(row)) for traced, row in zip(traces, rows, strict=True)]
        if self._inplace and any(traced is not traces[0] for traced in traces):
            work = made_safe(work)
        return _packed(execute_rows(work, execute), arguments, traces[0].returns_tuple)

    def _inlined(self, arguments: Arguments) -> Any:
        """Inside another formula, which takes this one in. A float is rounded, as it would be at run time."""
        return call_flat(self._function, [constant(x, FLOAT) if isinstance(x, float) else x for x in arguments])

    def _call_in_graph(self, arguments: Arguments) -> Any:
        rows = self._rows(arguments)
        traces = [_traced_text(self._id, _types(row)) for row in rows]
        results = execute_rows([(t[0], _operands(row)) for t, row in zip(traces, rows, strict=True)], dispatch)
        return _packed(results, arguments, traces[0][1])

    def _checked(self, arguments: Arguments) -> Arguments:
        """Checks all that is not in a number's value. NumPy's scalars become Python's."""
        arguments = [x.item() if isinstance(x, np.generic) else x for x in arguments]
        for name, argument in zip(names_of(self._function, len(arguments)), arguments, strict=True):
            if not isinstance(argument, (Tensor, int, float, torch.SymInt, torch.SymFloat, list, tuple, *OPTION_TYPES)):
                kinds = "a tensor, a list of tensors, a number, a bool, a string, a dtype or None"
                raise ArgumentTypeError(f"{self._title}: {name} must be {kinds}, not {type(argument).__name__}")
            for x in argument if isinstance(argument, list | tuple) else [argument]:
                if not isinstance(x, Tensor) and x is not argument:
                    raise ArgumentTypeError(f"{self._title}: the list {name} holds {type(x).__name__}, not tensors")
                if isinstance(x, Tensor) and (x.layout != torch.strided or x.is_nested):
                    raise ArgumentTypeError(f"{self._title}: {name} must be a dense tensor")
        return arguments

    def _check_values(self, arguments: Arguments) -> None:
        """Checks what a plan cannot answer for."""

    def _rows(self, arguments: Arguments) -> list[Arguments]:
        """The arguments for each element of the lists."""
        lists = [x for x in arguments if isinstance(x, list | tuple)]
        if not lists:
            return [arguments]
        if not lists[0] or any(len(tensors) != len(lists[0]) for tensors in lists):
            raise ArgumentError(f"{self._title}: lists need one length above 0, not {[len(x) for x in lists]}")
        listed = [tensor for tensors in lists for tensor in tensors]
        device = device_of(self._title, [*listed, *arguments])
        if any(tensor.device != device for tensor in listed):
            raise ArgumentError(f"{self._title}: every tensor of a list must be on {device}")
        return [[x[index] if isinstance(x, list | tuple) else x for x in arguments] for index in range(len(lists[0]))]

    def _trace(self, types: tuple[object, ...]) -> Trace:
        if types not in self._traces:
            self._traces[types] = trace(self._function, types, self._inplace)
        return self._traces[types]


@overload
def kernel(function: Callable[..., Any], /, *, inplace: str | Sequence[str] = ()) -> Kernel: ...
@overload
def kernel(*, inplace: str | Sequence[str] = ()) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, *, inplace: str | Sequence[str] = ()) -> Any:
    """Make a formula into one fused, differentiable kernel, for the CPU and the GPU.

    The formula may use Python's operators and `pentode.math`. Its first results overwrite the arguments that `inplace`
    names. Given lists of tensors, it maps over them.
    """
    return functools.partial(Kernel, inplace=inplace) if function is None else Kernel(function, inplace)


@constant_when_compiled
def _traced_text(kernel_id: str, types: tuple[object, ...]) -> tuple[str, bool]:
    formula, returns_tuple = _kernels[kernel_id]._trace(types)
    return formula.text, returns_tuple


def _types(arguments: Arguments) -> tuple[object, ...]:
    def type_of(x: object) -> object:
        if isinstance(x, Tensor):
            return TensorType(x.dtype, x.dim() > 0)
        return x if isinstance(x, OPTION_TYPES) else int if isinstance(x, int | torch.SymInt) else float

    return tuple(map(type_of, arguments))


def _operands(arguments: Arguments) -> list[Operand]:
    return [x for x in arguments if not isinstance(x, OPTION_TYPES)]


def _packed(rows: list[list[Tensor]], arguments: Arguments, returns_tuple: bool) -> Any:
    is_listed = any(isinstance(x, list | tuple) for x in arguments)
    results = [[row[index] for row in rows] if is_listed else rows[0][index] for index in range(len(rows[0]))]
    return tuple(results) if returns_tuple else results[0]

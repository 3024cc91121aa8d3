"""From a Python function, and what is known of its arguments, to a formula."""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch

from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.core.facts import dtype_name
from pentode.formula.expression import (
    AXIS_REDUCTIONS,
    BOOL,
    FLOAT,
    INT,
    INT64,
    KINDS,
    REDUCTIONS,
    WIDE,
    Expr,
    Kind,
    as_kind,
    kind_of,
    variable,
    walk,
)
from pentode.formula.formula import Formula, Result, unused_name

_Parameter = inspect.Parameter


class TensorType(NamedTuple):
    dtype: torch.dtype
    has_axes: bool = True  # as in PyTorch, a 0-d tensor gives way to the others in choosing a result's dtype


class Trace(NamedTuple):
    formula: Formula
    returns_tuple: bool


def names_of(function: Callable[..., Any], arguments: int) -> list[str]:
    """A name for each of so many arguments. Those that `*rest` gathers are `rest0`, `rest1` and so on."""
    parameters = inspect.signature(function).parameters
    names = []
    for name, parameter in parameters.items():
        if parameter.kind is _Parameter.VAR_POSITIONAL:
            names += [unused_name(f"{name}{index}", parameters) for index in range(arguments - len(parameters) + 1)]
        else:
            names.append(name)
    return names


def trace(function: Callable[..., Any], arguments: Sequence[object], inplace: Sequence[str] = ()) -> Trace:
    """Each argument is a `TensorType`, `int` or `float` for a number that comes at run time, or a value to compile in.

    The first results overwrite the arguments named by `inplace`.
    """
    title = re.sub(r"^[\W\d]+|\W", "", getattr(function, "__name__", ""), flags=re.ASCII) or "formula"
    named = dict(zip(names_of(function, len(arguments)), arguments, strict=True))
    tensors = {name: argument for name, argument in named.items() if isinstance(argument, TensorType)}
    for name, tensor in tensors.items():
        if tensor.dtype not in KINDS:
            raise ArgumentTypeError(f"{title}: {name} is {dtype_name(tensor.dtype)}, not one of {_DTYPE_NAMES}")
    if not tensors:
        raise ArgumentTypeError(f"{title}: at least one argument must be a tensor")
    if missing := [name for name in inplace if name not in tensors]:
        raise ArgumentTypeError(f"{title}: {missing[0]} is overwritten, so it must be a tensor")

    # Among floats alone, 1 is traced as 1.0 is, so that a later 0.5 does not recompile.
    has_integers = any(KINDS[tensor.dtype] in (INT, INT64) for tensor in tensors.values())
    inputs = {
        name: tensors[name].dtype if name in tensors else WIDE[INT if argument is int and has_integers else FLOAT]
        for name, argument in named.items()
        if name in tensors or argument is int or argument is float
    }
    returned = call_flat(function, [variable(n, KINDS[inputs[n]]) if n in inputs else x for n, x in named.items()])
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    if returned is None or len(values) < max(1, len(inplace)):
        raise ArgumentError(f"{title} must return a value, and one for each argument that it overwrites")
    destinations = [*inplace, *[None] * (len(values) - len(inplace))]
    results = tuple(_result(title, value, into, tensors) for value, into in zip(values, destinations, strict=True))
    if axes := [result.per for result in results if isinstance(result.per, str) and named[result.per] is int]:
        raise ArgumentTypeError(f"{title}: an axis must be written in the formula, but {axes[0]} comes at run time")
    nodes = walk((result.value for result in results), values_only=False)
    axis = next((x.leaf for x in nodes if x.primitive in AXIS_REDUCTIONS), None)
    return Trace(Formula(title, inputs, results, axis), isinstance(returned, tuple | list))


def call_flat(function: Callable[..., Any], arguments: Sequence[object]) -> Any:
    """Call with one value for each parameter, in order, keyword-only ones too."""
    keywords = [p.name for p in inspect.signature(function).parameters.values() if p.kind is _Parameter.KEYWORD_ONLY]
    positional = len(arguments) - len(keywords)
    return function(*arguments[:positional], **dict(zip(keywords, arguments[positional:], strict=True)))


def _result(title: str, returned: Any, into: str | None, tensors: dict[str, TensorType]) -> Result:
    is_reduced = isinstance(returned, Expr) and returned.primitive in REDUCTIONS
    reduction, per = (returned.primitive, returned.leaf) if is_reduced else (None, None)
    value = returned.operands[0] if is_reduced else as_kind(returned, kind_of(returned))
    if is_reduced and value.kind is INT64:
        dtype = torch.float32 if reduction == "mean" else torch.int64
        if into and KINDS[tensors[into].dtype] < KINDS[dtype]:
            held, wanted = dtype_name(tensors[into].dtype), dtype_name(dtype)
            raise ArgumentTypeError(f"{title}: {into} is {held}, but a {reduction} of integers needs {wanted}")
        dtype = tensors[into].dtype if into else dtype
    elif into:
        dtype = tensors[into].dtype
        if value.kind > KINDS[dtype]:
            raise ArgumentTypeError(f"{title}: {into} is {dtype_name(dtype)}, so its new value needs a cast")
        value = as_kind(value, KINDS[dtype])
    elif value.primitive == "cast":
        dtype, (inner,) = value.leaf, value.operands
        if inner.primitive == f"round_to_{dtype_name(dtype)}" and not is_reduced:
            (value,) = inner.operands  # storing it rounds
    else:
        dtype = _promoted(value.kind, (tensors[name] for name in _sources(value) if name in tensors))
    return Result(value, dtype, reduction, per, into)


def _sources(value: Expr) -> set[str]:
    """The inputs that a value is made of, leaving out those that only decide a condition."""
    conditions = {x for x in walk([value]) if x.kind is BOOL}
    return {x.leaf for x in walk([value], conditions) if x.primitive == "input"}


def _promoted(kind: Kind, tensors: Iterable[TensorType]) -> torch.dtype:
    voters = [tensor for tensor in tensors if KINDS[tensor.dtype] is kind]
    dtypes = [tensor.dtype for tensor in voters if tensor.has_axes] or [tensor.dtype for tensor in voters]
    return reduce(lambda a, b: a if a == b else WIDE[kind], dtypes) if dtypes else WIDE[kind]


_DTYPE_NAMES = ", ".join(map(dtype_name, KINDS))

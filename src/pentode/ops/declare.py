"""Composite operators that are formulas. A parameter's annotation is its role, which gives its checks and schema."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, cast, get_args

import numpy as np
import torch
from torch import Tensor

from pentode.core.errors import ArgumentError
from pentode.core.facts import FLOATS
from pentode.core.generated import forwarder
from pentode.formula import Expr
from pentode.formula.tracing import TensorType, Trace
from pentode.kernels.dispatch import as_tensor
from pentode.kernels.kernel import Arguments, Kernel
from pentode.ops.checks import require_device, require_tensor, require_type
from pentode.ops.operator import composite_op

ANY = (*FLOATS, torch.int32, torch.int8, torch.uint8)


def _like(what: str, value: Any, main: Tensor) -> None:
    require_tensor(what, value, [main.dtype], main.shape)
    require_device(what, value, main)


def _broadcasting(what: str, value: Any, main: Tensor) -> None:
    require_tensor(what, value, [main.dtype])


def _scalar(what: str, value: Any, main: Tensor, dtype: torch.dtype | None = None) -> None:
    if not isinstance(value, Tensor):
        return require_type(what, value, Tensor, int, *([] if dtype else [float]))
    # A 0-d float32 tensor stands for a Python number.
    dtypes = [dtype] if dtype else list(dict.fromkeys([main.dtype, *[torch.float32] * (value.dim() == 0)]))
    return require_tensor(what, value, dtypes, (1,) if value.dim() else ())


def _per_channel(what: str, value: Any, main: Tensor) -> None:
    require_tensor(what, value, [main.dtype], main.shape[-1:] or None)
    if not main.dim():
        raise ArgumentError(f"{what} has a value for each index of the data's last axis, but the data is 0-d")


def _condition(what: str, value: Any, main: Tensor) -> None:
    require_tensor(what, value, [torch.bool, torch.int8, torch.int32])
    sizes = zip(reversed(value.shape), reversed(main.shape), strict=False)
    if value.dim() > main.dim() or any(size != 1 and size != whole for size, whole in sizes):
        raise ArgumentError(f"{what} is {list(value.shape)}, which does not broadcast to {list(main.shape)}")


@dataclass(frozen=True)
class Role:
    public: object  # the type that a caller sees
    schema: str
    check: Callable[[str, Any, Tensor], None]
    number: torch.dtype | None = None  # what a Python number stands for


def _plain(kind: type, *accepted: type) -> Role:
    return Role(kind, kind.__name__, lambda what, value, _: require_type(what, value, kind, *accepted))


_ALIKE, _BROADCAST = Role(Tensor, "Tensor", _like), Role(Tensor, "Tensor", _broadcasting)
_OPTIONS = {bool: _plain(bool), str: _plain(str)}

# The first tensor of these three roles is the main one, whose dtype and shape the others follow.
Overwritten = Annotated[Expr, _ALIKE, "overwritten"]
Alike = Annotated[Expr, _ALIKE]
Broadcast = Annotated[Expr, _BROADCAST]
Scalar = Annotated[Expr, Role(Tensor | float, "Tensor", _scalar, torch.float32)]
IntScalar = Annotated[Expr, Role(Tensor | int, "Tensor", lambda *given: _scalar(*given, torch.int32), torch.int32)]
PerChannel = Annotated[Expr, Role(Tensor, "Tensor", _per_channel)]
Condition = Annotated[Expr, Role(Tensor, "Tensor", _condition)]
Float = Annotated[Expr | float, _plain(float, int)]
Int = Annotated[Expr | int, _plain(int)]

# Rules on plain values, in words. Each test takes the arguments that its parameters name.
Requirements = Mapping[str, Callable[..., bool]]


class _Operator(Kernel):
    def __init__(self, function: Callable[..., Any], dtypes: Sequence[torch.dtype], requires: Requirements) -> None:
        signature = inspect.signature(function)
        parameters = signature.parameters.values()
        super().__init__(function, [p.name for p in parameters if "overwritten" in get_args(p.annotation)])
        self._names, self._dtypes = list(signature.parameters), dtypes
        self._roles: list[Role] = [_OPTIONS.get(p.annotation) or get_args(p.annotation)[1] for p in parameters]
        self._main = next(i for i, role in enumerate(self._roles) if role in (_ALIKE, _BROADCAST))
        self._requirements = [
            (words, test, [self._names.index(name) for name in inspect.signature(test).parameters])
            for words, test in requires.items()
        ]

        declared = []
        for index, (parameter, role) in enumerate(zip(parameters, self._roles, strict=True)):
            alias = f"(a{index}!)" * (parameter.name in self._inplace)
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            declared.append(f"{role.schema}{alias} {parameter.name}{default}")
        returned = get_args(signature.return_annotation)
        self._varies = tuple[Expr, ...] in returned  # the number of results does, with the options
        returns = (
            "()" if self._inplace else "Tensor[]" if self._varies else ", ".join(["Tensor"] * (len(returned) or 1))
        )
        schema = f"({', '.join(declared)}) -> {f'({returns})' if ',' in returns else returns}"
        self._registered = composite_op(self._title, schema, forwarder(function, self._call_registered))

        self.public = forwarder(function, self._enter)
        self.public.__annotations__ = {name: role.public for name, role in zip(self._names, self._roles, strict=True)}

    def _checked(self, arguments: Arguments) -> Arguments:
        arguments = [x.item() if isinstance(x, np.generic) else x for x in arguments]
        main = arguments[self._main]
        require_tensor(f"{self._title}: {self._names[self._main]}", main, self._dtypes)
        for name, role, value in zip(self._names, self._roles, arguments, strict=True):
            role.check(f"{self._title}: {name}", value, main)
        self._check_values(arguments)
        return self._as_floats(arguments)

    def _inlined(self, arguments: Arguments) -> Any:
        if not any(isinstance(arguments[place], Expr) for _, _, places in self._requirements for place in places):
            self._check_values(arguments)
        return super()._inlined(self._as_floats(arguments))

    def _trace(self, types: tuple[object, ...]) -> Trace:
        traced, main = super()._trace(types), self._names[self._main]
        if cast(TensorType, types[self._main]).has_axes or self._roles[self._main] is _BROADCAST:
            return traced
        # 0-d data stays 0-d beside a scalar of shape [1], as the sum of its one term.
        results = (
            r if r.reduction or r.into else replace(r, reduction="sum", per=main) for r in traced.formula.results
        )
        return traced._replace(formula=replace(traced.formula, results=tuple(results)))

    def _as_floats(self, arguments: Arguments) -> Arguments:
        is_real = [role.number == torch.float32 or role.public is float for role in self._roles]
        return [float(x) if real and type(x) is int else x for x, real in zip(arguments, is_real, strict=True)]

    def _check_values(self, arguments: Arguments) -> None:
        for words, test, places in self._requirements:
            if not test(*map(arguments.__getitem__, places)):
                given = ", ".join(f"{self._names[place]} is {arguments[place]!r}" for place in places)
                raise ArgumentError(f"{self._title}: {words}, but {given}")

    def _call_in_graph(self, arguments: Arguments) -> Any:
        pairs = zip(arguments, self._roles, strict=True)
        results = self._registered(*[as_tensor(x, role.number, arguments) if role.number else x for x, role in pairs])
        if self._inplace:
            results = [arguments[self._names.index(name)] for name in self._inplace]
        elif not self._varies:
            return results
        return results[0] if len(results) == 1 else tuple(results)

    def _call_registered(self, arguments: Arguments) -> Any:
        results = self._call(arguments)
        if self._varies:
            return list(results) if isinstance(results, tuple) else [results]
        return None if self._inplace else results


def operator(
    dtypes: Sequence[torch.dtype], requires: Requirements | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare a formula as a public operator, whose main tensor has one of `dtypes`."""

    def declare(function: Callable[..., Any]) -> Callable[..., Any]:
        public: Callable[..., Any] = _Operator(function, dtypes, requires or {}).public
        return public

    return declare

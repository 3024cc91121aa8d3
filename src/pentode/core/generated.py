"""Functions that are written at run time, where a loop over their arguments would be most of a call's time."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any


def generated(source: str, **names: Any) -> Any:
    """The one function that `source` defines, which may use these names. The same source is compiled only once."""
    return _closure(source, tuple(names))(*names.values())


def listed(template: str, items: Any) -> str:
    """Source for a tuple's or a call's items, one for each."""
    return "".join(f"{template.format(item)}, " for item in items)


@lru_cache(1024)
def _closure(source: str, names: tuple[str, ...]) -> Any:
    scope: dict[str, Any] = {}
    title = source.removeprefix("def ").partition("(")[0]
    exec("\n    ".join([f"def close({', '.join(names)}):", *source.splitlines(), f"return {title}"]), scope)
    return scope["close"]


def forwarder(function: Any, target: Callable[[tuple[Any, ...]], Any]) -> Any:
    """A function with the same parameters, which hands `target` their values. Python binds them quicker than we can."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty, default=p.empty) for p in signature.parameters.values()]
    values = "".join(f"{'*' * (p.kind is p.VAR_POSITIONAL)}{p.name}, " for p in bare)
    scope: dict[str, Any] = {}
    exec(f"make = lambda _target_: lambda {str(inspect.Signature(bare))[1:-1]}: _target_(({values}))", scope)
    forward = scope["make"](target)
    forward.__code__ = forward.__code__.replace(co_name=function.__name__, co_qualname=function.__name__)
    optional = [p for p in signature.parameters.values() if p.default is not p.empty]
    forward.__defaults__ = tuple(p.default for p in optional if p.kind is not p.KEYWORD_ONLY)
    forward.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is p.KEYWORD_ONLY}
    for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(forward, attribute, getattr(function, attribute))
    return forward

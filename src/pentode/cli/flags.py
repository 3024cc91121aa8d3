"""Flags that several commands share, added to a command's signature in place of its `**given`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

Flags = Mapping[str, Any]  # their annotations, by name
Command = Callable[..., None]


def with_flags(*groups: Flags) -> Callable[[Command], Command]:
    """Each is None unless it is given, or False if it is a plain switch. The command's own of the same name wins."""

    def add(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        taken = {parameter.name for parameter in own}
        own += [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=False if x.__origin__ is bool else None, annotation=x
            )
            for group in groups
            for name, x in group.items()
            if name not in taken
        ]
        vars(command)["__signature__"] = inspect.Signature(own)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
        return command

    return add

"""Every public name, with its signature, is in public_names.txt. As a script, this writes that file again."""

import dataclasses
import inspect
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from typer.main import get_command

import pentode
from pentode.cli import app
from pentode.core.facts import Cost, Fact
from pentode.kernels import Kernel
from pentode.kernels.lowered import Lowered

PINNED = Path(__file__).with_name("public_names.txt")
HEADING = "# What users may rely on. Any other name is private, whether or not it starts with an underscore."
RETURNED = Kernel, Lowered, Fact, Cost
NOT_PROMISED = {
    "Fact.of",
    # Their arguments are private: a function makes each of these.
    *(f"{name}.__init__" for name in ("Model", "PackedTensor", "T5Encoder", "Kernel", "Lowered")),
}


def parameters(function):
    """Without annotations, whose spelling differs between Pythons."""
    bare = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values() if x.name != "self"]
    return str(inspect.Signature(bare))


def members_of(cls, foreign):
    own = {}
    for base in reversed([base for base in cls.__mro__ if base.__module__.startswith("pentode")]):
        own |= dict.fromkeys(inspect.get_annotations(base)) | vars(base)
    for name, member in own.items():
        if (name[0] == "_" and name not in ("__init__", "__call__")) or f"{cls.__name__}.{name}" in NOT_PROMISED:
            continue
        if not inspect.isroutine(member):
            yield name
            continue
        method, inherited = getattr(cls, name), getattr(foreign, name, None)
        is_refusal = method.__name__ != name and name != "__init__"
        is_override = inspect.isfunction(inherited) and parameters(inherited) == parameters(method)
        if not (is_refusal or is_override or (name == "__init__" and dataclasses.is_dataclass(cls))):
            yield name + parameters(method)


def class_lines(cls):
    foreign = next(base for base in cls.__mro__ if not base.__module__.startswith("pentode"))
    yield f"class {cls.__name__}" + ("" if foreign is object else f"({foreign.__name__})")
    yield from (f"    {member}" for member in members_of(cls, foreign))


def module_lines(module):
    yield f"\n[{module.__name__}]"
    values = {name: getattr(module, name) for name in sorted(module.__all__)}
    for name, value in values.items():
        if inspect.isclass(value):
            yield from class_lines(value)
        elif not inspect.ismodule(value):
            yield name + (parameters(value) if callable(value) else "")
    for inner in filter(inspect.ismodule, values.values()):
        yield from module_lines(inner)


def value_of(kind):
    if get_origin(kind) is list:
        return f"{value_of(*get_args(kind))}..."
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    if get_args(kind):
        return value_of(get_args(kind)[0])  # the other is None
    return "|".join(kind) if issubclass(kind, StrEnum) else kind.__name__


def command_lines(name, command):
    """Types and defaults are read off the function, since Typer's records of them differ between its releases."""
    yield f"\n[$ {name}]"
    kinds, declared = get_type_hints(command.callback), inspect.signature(inspect.unwrap(command.callback)).parameters
    for flag in command.params:
        spellings = [x for x in (*flag.opts, *flag.secondary_opts) if x.startswith("-")] or [flag.name.upper()]
        value = "" if kinds[flag.name] is bool else f" <{value_of(kinds[flag.name])}>"
        default = declared[flag.name].default
        note = " required" if flag.required else "" if default is None or default is False else f" = {default}"
        yield " ".join(spellings) + value + note
    for inner in sorted(getattr(command, "commands", ())):
        yield from command_lines(f"{name} {inner}", command.commands[inner])


def public_names():
    lines = [HEADING, *module_lines(pentode), *module_lines(import_module("pentode.integrations.diffusers"))]
    lines += ["\n[returned, and not imported by name]", *(line for cls in RETURNED for line in class_lines(cls))]
    return "\n".join([*lines, *command_lines("pentode", get_command(app))]) + "\n"


def test_nothing_public_has_changed():
    assert public_names().splitlines() == PINNED.read_text("utf-8").splitlines(), (
        "The public names have changed. A removal or a new signature breaks users, and an addition is a promise. "
        f"If that is meant, run `python tests/{Path(__file__).name}` and commit tests/{PINNED.name}."
    )


if __name__ == "__main__":
    PINNED.write_text(public_names(), "utf-8")

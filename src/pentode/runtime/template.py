"""Prompts with fields in them. It loads without PyTorch."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from pentode.core.errors import ArgumentError, ArgumentTypeError

DEFAULT_COLUMN = "text"
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


class Framed(NamedTuple):
    """A text inside a prompt. Only the text is ever cut or split."""

    text: str
    frame: tuple[str, ...]  # the text goes between each two

    @property
    def whole(self) -> str:
        return self.text.join(self.frame)


class Template:
    """`{name}` is that field, `{}` is the `main` one, and `{{` and `}}` are braces."""

    def __init__(self, template: str, main: str | None = None) -> None:
        if not isinstance(template, str):
            raise ArgumentTypeError(f"a template is a string, not {type(template).__name__}")
        self.main, self.literals, self.fields = main or DEFAULT_COLUMN, [""], list[str]()
        end = 0
        for match in _FIELD.finditer(template):
            self.literals[-1] += template[end : match.start()]
            end = match.end()
            if match[1] is not None:
                self.fields.append(match[1] or self.main)
                self.literals.append("")
            elif len(match[0]) == 2:
                self.literals[-1] += match[0][0]
            else:
                raise ArgumentError(f"the template {template!r} has a lone {match[0]}: for a brace, write two")
        self.literals[-1] += template[end:]

    def frame(self, around: str, values: Mapping[str, str]) -> tuple[str, ...]:
        """Of one field, with these values for the others. They are never read as templates."""
        frame = [self.literals[0]]
        for field, literal in zip(self.fields, self.literals[1:], strict=True):
            if field == around:
                frame.append(literal)
            else:
                frame[-1] += values[field] + literal
        return tuple(frame)


def frame_of(template: str, main: str = DEFAULT_COLUMN, **others: str) -> tuple[str, ...]:
    """Of a template that must have the `main` field, and may have the `others`."""
    parsed, spelt = Template(template, main), "{}" if main == DEFAULT_COLUMN else f"{{{main}}}"
    if strays := [field for field in parsed.fields if field not in (main, *others)]:
        known = " and ".join([spelt, *(f"{{{name}}}" for name in others)])
        raise ArgumentError(f"the template has the field {strays[0]!r}, and takes only {known}: for a brace, write two")
    if main not in parsed.fields:
        raise ArgumentError(f"the template {template!r} gives every input the same text: put {spelt} in it")
    return parsed.frame(main, others)


def escaped(text: str) -> str:
    """As a template with no fields."""
    return text.replace("{", "{{").replace("}", "}}")

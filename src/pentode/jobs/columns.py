"""Column names as people type them, and the templates that make a row's text from its columns."""

import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import suppress

from pentode.core.errors import ArgumentError

DEFAULT_COLUMN = "text"
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


def folded(name: object) -> str:
    return " ".join(str(name).split()).casefold()


def matching(wanted: str, names: Iterable[str]) -> list[str]:
    """The exact name if it is there, or else those that differ only in case and spaces."""
    alike = [name for name in names if folded(name) == folded(wanted)]
    return [name for name in alike if name == wanted] or alike


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in names[:20]) or "none"


def require_column(wanted: str, names: Sequence[str], where: str) -> None:
    if not matching(wanted, names):
        raise ArgumentError(f"{where} has no column {wanted!r}: name one that it has ({listed(names)})")


class Template:
    """`{name}` is a row's value in that column, `{}` is its value in `column`, and `{{` and `}}` are braces."""

    def __init__(self, template: str, column: str | None = None) -> None:
        self.literals = [""]
        self.fields: list[str] = []
        end = 0
        for match in _FIELD.finditer(template):
            self.literals[-1] += template[end : match.start()]
            end = match.end()
            if match[1] is not None:
                self.fields.append(match[1] or column or DEFAULT_COLUMN)
                self.literals.append("")
            elif len(match[0]) == 2:
                self.literals[-1] += match[0][0]
            else:
                raise ArgumentError(f"the template {template!r} has a lone {match[0]}: for a brace, write two")
        self.literals[-1] += template[end:]

    def fill(self, cells: Mapping[str, object]) -> str:
        """Values are stripped, since a trailing space may be a token, and are never read as templates."""
        values = [_text(cells, field) for field in self.fields]
        if values and not any(values):
            raise ArgumentError(f"there is no text in {' or '.join(map(repr, self.fields))}")
        return self.literals[0] + "".join(map(str.__add__, values, self.literals[1:]))


def input_template(column: str | None, template: str | None) -> Template:
    source = Template("{}" if template is None else template, column)
    if not source.fields:
        raise ArgumentError(f"the template {template!r} gives every row the same text: put {{}} or {{COLUMN}} in it")
    return source


def require_used(column: str | None, templates: Sequence[Template]) -> None:
    """A template may name its own columns, and then `column` would be passed over."""
    if column is not None and not any(matching(column, template.fields) for template in templates):
        raise ArgumentError(f"the template does not use the column {column!r}: put {{}} in it, or name no column")


def target_templates(
    column: str | None,
    target: Sequence[str] = (),
    target_column: Sequence[str] = (),
    target_template: Sequence[str] = (),
) -> list[Template]:
    if sum(map(bool, (target, target_column, target_template))) != 1:
        raise ArgumentError("score needs one kind of target: give a target, a target column or a target template")
    return [
        *(Template(text.replace("{", "{{").replace("}", "}}")) for text in target),
        *(Template("{}", name) for name in target_column),
        *(Template(template, column) for template in target_template),
    ]


def _text(cells: Mapping[str, object], field: str) -> str:
    names = [field] if field in cells else matching(field, cells)
    if len(names) != 1:
        raise ArgumentError(f"there {'are several columns like' if names else 'is no column'} {field!r}")
    value = cells[names[0]]
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bytes):  # some Parquet writers do not mark their strings as text
        with suppress(UnicodeError):
            return value.decode().strip()
    if isinstance(value, Sized):
        raise ArgumentError(f"{field!r} holds a {type(value).__name__} value, not text")
    # NaN, NaT and NA are pandas' empty cells, and the last is neither equal nor unequal to itself.
    return "" if value is None or type(value).__name__ == "NAType" or value != value else str(value).strip()

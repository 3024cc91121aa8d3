"""Column names as people type them, and the templates that make a row's text from its columns."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import suppress

from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.runtime import template as plain
from pentode.runtime.template import Framed, escaped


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


class Template(plain.Template):
    """Its fields are columns."""

    may_be_blank = False
    required: Sequence[str] = ()  # fields that may not be blank, whatever the others hold

    def fill(self, cells: Mapping[str, object]) -> Framed:
        """Values are stripped, since a trailing space may be a token. The text is the main one, or else the longest."""
        values = {field: _text(cells, field) for field in self.fields}
        if values and not (any(values.values()) or self.may_be_blank):
            raise ArgumentError(f"there is no text in {' or '.join(map(repr, values))}")
        if blank := [field for field in self.required if values.get(field) == ""]:
            raise ArgumentError(f"there is no text in {blank[0]!r}")
        fields = [*values] if len(values) < 2 else matching(self.main, values) or values
        main = max(fields, key=lambda field: len(values[field]), default="")
        return Framed(values.get(main, ""), self.frame(main, values))


def input_template(column: str | None, template: str | None) -> Template:
    source = Template("{}" if template is None else template, column)
    if not source.fields:
        raise ArgumentError(f"the template {template!r} gives every row the same text: put {{}} or {{COLUMN}} in it")
    return source


def rank_template(column: str | None, template: str, query: str | None, query_column: str | None) -> Template:
    """`{document}` is the main column, and `{query}` is the query or its column."""
    if not isinstance(query, str | None):
        raise ArgumentTypeError(f"the query must be a string, not {type(query).__name__}")
    if query is not None and query_column is not None:
        raise ArgumentError("give a query or a query column, not both")
    parsed, main = Template(template, "document"), column or plain.DEFAULT_COLUMN
    if "document" not in parsed.fields:
        raise ArgumentError(f"the template {template!r} gives every row the same document: put {{document}} in it")
    meanings = {"document": "{}", "query": f"{{{query_column or 'query'}}}" if query is None else escaped(query)}
    fields = (meanings.get(field, f"{{{field}}}") for field in parsed.fields)
    pieces = zip(fields, map(escaped, parsed.literals[1:]), strict=True)
    prompt = Template(escaped(parsed.literals[0]) + "".join(map("".join, pieces)), main)
    prompt.required = main, query_column or "query"
    return prompt


def prefix_template(prefix_column: str | None) -> list[Template]:
    """An empty cell is no prefix."""
    if prefix_column is None:
        return []
    (template := Template("{}", prefix_column)).may_be_blank = True
    return [template]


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
        *(Template(escaped(text)) for text in target),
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

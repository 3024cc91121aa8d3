"""How the commands lay out what they report."""

import io
import sys
from collections.abc import Container, Iterable, Sequence
from math import floor, log10

Rows = list[tuple[str, str]]


def print_sections(sections: Iterable[tuple[str, Rows]]) -> None:
    for heading, rows in sections:
        print(heading)
        listed = [*rows]
        width = max([16, *(len(name) for name, _ in listed)])
        for name, value in listed:
            print(f"  {name:<{width}}  {value}")


def print_columns(rows: Sequence[dict[str, str]], left: Container[str]) -> None:
    """Each row holds its cells by their headings. A column with nothing in it is left out."""
    headings = {heading: heading for row in rows for heading in row if any(other.get(heading) for other in rows)}
    widths = {heading: max(len(row.get(heading, "")) for row in (headings, *rows)) for heading in headings}
    for row in (headings, *rows):
        cells = (f"{row.get(name, ''):{'<' if name in left else '>'}{width}}" for name, width in widths.items())
        print("  ".join(cells).rstrip())


def significant(number: float) -> str:
    """At least three digits, with no exponent. Zero is a dash."""
    return f"{number:.{max(2 - floor(log10(number)), 0)}f}" if number else "-"


def scaled(count: int, unit: str) -> str:
    """With a decimal prefix, as in 1.25 GB."""
    rounded = float(f"{count:.3g}")
    power = min((len(str(int(rounded))) - 1) // 3, 4)
    return f"{rounded / 1000**power:g} {' kMGT'[power].strip()}{unit}"


def print_lines(lines: Iterable[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not cost the answer
    for line in lines:
        print(line)

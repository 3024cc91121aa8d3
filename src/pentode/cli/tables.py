"""How the commands lay out what they report."""

from collections.abc import Iterable

Rows = list[tuple[str, str]]


def print_sections(sections: Iterable[tuple[str, Rows]]) -> None:
    for heading, rows in sections:
        print(heading)
        for name, value in rows:
            print(f"  {name:<18}{value}")


def scaled(count: int, unit: str) -> str:
    """With a decimal prefix, as in 1.25 GB."""
    rounded = float(f"{count:.3g}")
    power = min((len(str(int(rounded))) - 1) // 3, 4)
    return f"{rounded / 1000**power:g} {' kMGT'[power].strip()}{unit}"

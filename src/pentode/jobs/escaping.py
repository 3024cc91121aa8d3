"""The apostrophe that keeps a spreadsheet from running a cell of a CSV or TSV as a formula."""

import re

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-]\d[\d.,]*([eE][+-]?\d+)?\s*|\s*[+-]\.\d+\s*")
_CALL = re.compile(r"\s*(=|[+\-@](?=.*[^\W\d_])(?=.*[()|!]))", re.DOTALL)


def escaped_text(text: str) -> str:
    """For text that is new to a CSV, of which a spreadsheet must compute nothing."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def escaped_copy(cell: str) -> str:
    """For a cell that was in a CSV already. It stays as it was, unless it could call a function or a program."""
    return f"'{cell}" if _CALL.match(cell) else cell


def unescaped(cell: str) -> str:
    """Undoes both, since `escaped_text` escapes all that `escaped_copy` does."""
    return cell[1:] if escaped_text(cell[1:]) == cell else cell

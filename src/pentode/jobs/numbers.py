"""JSON's numbers, which may have more digits than a float or an int64 holds."""

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation


@dataclass(frozen=True)
class LongNumber:
    """One that a float would change, as it was written."""

    text: str

    def __str__(self) -> str:
        return self.text


class LongInt:
    """In a column's types, an integer that fits an int64, and that a float could round."""


def exact_float(text: str) -> float | LongNumber:
    number = float(text)
    try:
        return number if (short := repr(number)) == text or Decimal(short) == Decimal(text) else LongNumber(text)
    except InvalidOperation:  # an exponent beyond even Decimal's
        return LongNumber(text)


def int_type(number: int) -> type:
    return int if abs(number) <= 2**53 else LongInt if -(2**63) <= number < 2**63 else LongNumber

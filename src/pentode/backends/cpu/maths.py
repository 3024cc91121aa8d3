"""Float32 functions on vectors, with no call to a library, and the rules that turn a formula into IR."""

import math
from collections.abc import Sequence

from pentode.backends.cpu.ir import F32, I32, Operand, Value, as_value, overloaded, select
from pentode.formula.expression import OPERATOR_RULES, Rules

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_ROUNDER_BITS = 0x4B400000
_LN2_HIGH = 355 / 512  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    return overloaded("llvm.fmuladd", a, b, c)


def sqrt(x: Value) -> Value:
    return overloaded("llvm.sqrt", x)


def reciprocal_or_zero(x: Value) -> Value:
    return select(x.equals(0.0), 0.0, 1.0 / x)


def round_to_integer(x: Value) -> Value:
    """Ties go to even. For magnitudes under 2^22."""
    return (x + _ROUNDER).view(I32) - _ROUNDER_BITS


def exp(x: Value, floor: float = -87.0) -> Value:
    """Within 2 ulp. Zero below `floor`, so never subnormal; infinite from 88.37, just short of float32's own limit."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    exponent = shifted - _ROUNDER
    rest = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, x))
    power_of_two = ((shifted.view(I32) + 127) << 23).view(F32)
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(8)]) * power_of_two
    return select(x < floor, 0.0, select(x > 88.37, math.inf, result))


def log(x: Value) -> Value:
    """For normal positive numbers, and NaN."""
    offset = x.view(I32) - 0x3F3504F3  # the bits of sqrt(1/2), so the mantissa lies on both sides of 1
    exponent = (offset & -(1 << 23)).to(F32) * 2.0**-23
    mantissa = ((offset & 0x7FFFFF) + 0x3F3504F3).view(F32)
    ratio = (mantissa - 1) / (mantissa + 1)
    result = fma(exponent, math.log(2), ratio * _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)]))
    return select(x.equals(x), result, x)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = as_value(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


RULES: Rules[Value] = {**OPERATOR_RULES, "constant": as_value, "exp": exp, "where": select}

"""Float32 functions on vectors, with no call to a library, and the rules that turn a formula into IR."""

import math
from collections.abc import Iterable, Sequence

from pentode.backends.cpu.ir import (
    F16,
    F32,
    F64,
    I16,
    I32,
    I64,
    Operand,
    Value,
    as_value,
    builder,
    call,
    constant,
    llvm_type,
    minimum,
    overloaded,
    select,
    target,
)
from pentode.backends.cpu.pointer import narrow, nearest_bfloat16, widen
from pentode.formula.approximations import LN2_HIGH, LN2_LOW, ROUNDER, ROUNDER_BITS, SQRT_HALF_BITS
from pentode.formula.expression import OPERATOR_RULES, WIDE, Expr, Rules, kind_of

_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10  # in units of 2^-176
_SINE = (-0.1666666, 0.008333069, -0.00019809778, 2.606103e-06)  # (sin x - x) / x^3 in x^2, up to a right angle
_LEAST_NORMAL_LOG = -87.3
_POWER_OF_TWO = (1.0, 0.6931472, 0.24022648, 0.055503324, 0.009618437, 0.0013398875, 0.00015353362)  # for |x| <= 1/2
_POWER_OF_FRACTION = (1.0, 0.6931513, 0.24016444, 0.055799913, 0.009017029, 0.0018671305)  # of two, from 0 to 1


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    return overloaded("llvm.fmuladd", a, b, c)


def sqrt(x: Value) -> Value:
    return overloaded("llvm.sqrt", x)


def reciprocal_or_zero(x: Value) -> Value:
    return select(x.equals(0.0), 0.0, 1.0 / x)


def round_to_integer(x: Value) -> Value:
    """Ties go to even. For magnitudes under 2^22."""
    return (x + ROUNDER).view(I32) - ROUNDER_BITS


def exp(x: Value, floor: float = -87.0) -> Value:
    """Within 2 ulp. Zero below `floor`, so never subnormal; infinite from 88.37, just short of float32's own limit."""
    shifted = fma(x, 1 / math.log(2), ROUNDER)
    exponent = shifted - ROUNDER
    rest = fma(exponent, -LN2_LOW, fma(exponent, -LN2_HIGH, x))
    power_of_two = ((shifted.view(I32) + 127) << 23).view(F32)
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(8)]) * power_of_two
    return select(x < floor, 0.0, select(x > 88.37, math.inf, result))


def exp_of_negative(x: Value, floor: float) -> Value:
    """Two thirds of `exp`'s work, for x <= 0. It is as exact as x is: within 2 ulp, and one more for each unit of x."""
    shifted = fma(x, 1 / math.log(2), ROUNDER + 127)  # its low bits are a biased exponent
    rest = fma(x, 1 / math.log(2), (ROUNDER + 127) - shifted)
    return select(x < floor, 0.0, _polynomial(rest, _POWER_OF_TWO) * (shifted.view(I32) << 23).view(F32))


def rough_exp(x: Value) -> Value:
    """The formulas' primitive: within 2 ulp, and one more for each unit of x. Zero in place of a subnormal number."""
    lanes = target().lanes
    if not target().has_vnni or not x.lanes or x.lanes % lanes:
        return exp_of_negative(minimum(89.0, x), _LEAST_NORMAL_LOG)  # at 89 the power of two is infinite
    return Value.joined([_scaled_exp(x.shuffle(range(i, i + lanes))) for i in range(0, x.lanes, lanes)])


def _scaled_exp(x: Value) -> Value:
    """AVX-512 takes a fraction, and scales by a power of two, in one instruction each. Both respect infinities."""
    power, zeros = x * (1 / math.log(2)), constant(0, F32, x.lanes).ref
    downwards, as_usual = constant(9, I32).ref, constant(4, I32).ref  # rounding modes
    every, is_normal = constant(-1, I16).ref, builder().bitcast((~(x < _LEAST_NORMAL_LOG)).ref, llvm_type(I16))
    fraction = call("llvm.x86.avx512.mask.reduce.ps.512", zeros.type, power.ref, downwards, zeros, every, as_usual)
    mantissa = _polynomial(Value(fraction, F32), _POWER_OF_FRACTION).ref
    scaled = call("llvm.x86.avx512.mask.scalef.ps.512", zeros.type, mantissa, power.ref, zeros, is_normal, as_usual)
    return Value(scaled, F32)


def log(x: Value) -> Value:
    """For normal positive numbers, and NaN."""
    offset = x.view(I32) - SQRT_HALF_BITS  # so that the mantissa lies on both sides of 1
    exponent = (offset & -(1 << 23)).to(F32) * 2.0**-23
    mantissa = ((offset & 0x7FFFFF) + SQRT_HALF_BITS).view(F32)
    ratio = (mantissa - 1) / (mantissa + 1)
    result = fma(exponent, math.log(2), ratio * _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)]))
    return select(x.equals(x), result, x)


def sin(x: Value, lead: float = 0.0) -> Value:
    """Of x and `lead` turns, for any x. Whole turns go exactly: a float32 times 29 bits fits a float64."""
    wide, turns = x.to(F64), constant(lead, F64, x.lanes)
    for end in (29, 58, 87, 116):
        part = wide * math.ldexp(_TURNS_PER_RADIAN >> (176 - end) & (2**29 - 1), -end)
        turns += part - overloaded("llvm.nearbyint", part)
    halves = 2 * fma(wide, math.ldexp(_TURNS_PER_RADIAN & (2**60 - 1), -176), turns)
    whole = overloaded("llvm.nearbyint", halves)
    angle, parity = ((halves - whole) * math.pi).to(F32), round_to_integer(whole.to(F32)) << 31
    result = (fma(angle * angle * angle, _polynomial(angle * angle, _SINE), angle).view(I32) ^ parity).view(F32)
    return result if lead else select(x.equals(0.0), x, result)


def operations(nodes: Iterable[Expr]) -> int:
    """About how many instructions a vector of these basic primitives takes."""
    return sum(12 if x.primitive == "rough_exp" else 1 for x in nodes)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = as_value(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


RULES: Rules[Value] = {
    **OPERATOR_RULES,
    "constant": lambda number: constant(number, WIDE[kind_of(number)]),
    "sqrt": sqrt,
    "rough_sqrt": sqrt,
    "rough_exp": rough_exp,
    "floor": lambda x: overloaded("llvm.floor", x),
    "sin": sin,
    "cos": lambda x: sin(x, lead=0.25),
    "equal": Value.equals,
    "shift_right": Value.shift_signed,
    "where": select,
    "fma": fma,
    "to_float": lambda x: x.to(F32),
    "to_int": lambda x: x.to(I32),
    "to_int64": lambda x: x.to(I64),
    "to_bits": lambda x: x.view(I32),
    "from_bits": lambda x: x.view(F32),
    "round_to_float16": lambda x: widen(narrow(x, F16), F16),
    "round_to_bfloat16": lambda x: select(x.equals(x), (nearest_bfloat16(x) & -(1 << 16)).view(F32), x),
}
EPILOGUE_RULES: Rules[Value] = {**RULES, "exp": exp, "sigmoid": lambda x: 1.0 / (1.0 + exp(0.0 - x))}

"""Every function that is not basic, said once in basic primitives, for all backends.

None branches or calls a library, so each vectorises. The polynomials are minimax fits with float32 coefficients.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from pentode.formula.expression import BASIC, FLOAT, Expr, Rules, apply, constant, kind_of
from pentode.formula.functions import floor, isnan, where

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
ROUNDER_BITS = 0x4B400000
_SIGN_BIT = -(2**31)
SQRT_HALF_BITS = 0x3F3504F3
_LN2 = math.log(2)
LN2_HIGH = 355 / 512  # few enough bits that its product with an exponent is exact
LN2_LOW = _LN2 - LN2_HIGH

# (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2
_EXP = (0.49999997, 0.16666542, 0.04166743, 0.008366876, 0.0013871874)
# (ln(1 + f) - f) / f^2 for 1 + f between the roots of 1/2 and 2
_LOG = (-0.4999999, 0.33333945, -0.25001773, 0.19962235, -0.16570395, 0.149165, -0.14307174, 0.08737681)
# (f(x) - x) / x^3 in x^2, for |x| up to 1, 1/2 and 1
_ATAN = (-0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598)
_ASIN = (0.16666754, 0.07495252, 0.04547604, 0.024152093, 0.042211797)
_SINH = (0.16666718, 0.008330223, 0.00020376634)
# erf(x) / x - 1 in x^2, for |x| <= 1; then ln(erfc(1 + a)) for a up to 3
_ERF = (0.12837917, -0.3761263, 0.11283618, -0.026855126, 0.005190734, -0.00080307614, 7.920368e-05)
_LOG_ERFC = (-1.8496056, -2.6389627, -0.8431724, -0.041262165, 0.00945244, -0.0014806791, 8.99248e-05)

_fma, _divide, _sqrt = (partial(apply, primitive) for primitive in ("fma", "rough_divide", "rough_sqrt"))
_bits, _from_bits, _to_float = (partial(apply, primitive) for primitive in ("to_bits", "from_bits", "to_float"))


def minimum(a: Expr, b: Expr) -> Expr:
    return where((b < a) | isnan(b) if b.kind is FLOAT else b < a, b, a)


def maximum(a: Expr, b: Expr) -> Expr:
    return where((b > a) | isnan(b) if b.kind is FLOAT else b > a, b, a)


def round(x: Expr) -> Expr:
    return where(abs(x) < 2**23, _copy_sign(abs(x) + 2**23 - 2**23, x), x)


def truncate(x: Expr) -> Expr:
    in_range = apply("to_int", where(abs(x) < 2**31, x, 0))
    return where(x >= 2**31, 2**31 - 1, where(x <= -(2**31), -(2**31), in_range))


def exp(x: Expr, halved: bool = False) -> Expr:
    exponent, rest = _reduce(_limit(x, -105, 90))
    return _scale(1 + _small_expm1(rest), exponent - halved)


def expm1(x: Expr) -> Expr:
    exponent, rest = _reduce(_limit(x, -20, 89))
    half = _power_of_two(exponent - 1)  # the whole may overflow when the result does not
    return where(abs(x) < 2**-24, x, 2 * _fma(half, _small_expm1(rest), half - 0.5))


def log(x: Expr) -> Expr:
    exponent, fraction = _split(x)
    return _unless_special(x, _fma(exponent, _LN2, _small_log1p(fraction)))


def log1p(x: Expr) -> Expr:
    return where(abs(x) < 2**-24, x, _unless_special(1 + x, _log1p_of_eighth(0.125 * x)))


def pow(x: Expr, y: Expr) -> Expr:
    """2^(y (e + log2 m)) for x = m 2^e. The large part of y e is exact, so the error does not grow with e."""
    exponent, fraction = _split(abs(x))
    logarithm = _unless_special(abs(x), _small_log1p(fraction)) * (1 / _LN2)
    y_high = _from_bits(_bits(y) & -(1 << 12))
    estimate = y * (exponent + logarithm)
    shifted = _limit(estimate, -160, 160) + ROUNDER
    rest = _fma(y_high, exponent, ROUNDER - shifted) + _fma(y - y_high, exponent, y * logarithm)
    size = _scale(1 + _small_expm1(where(abs(estimate) > 160, 0, rest) * _LN2), _bits(shifted) - ROUNDER_BITS)

    is_whole = floor(y) == y
    signed = where(is_whole & (floor(y * 0.5) != y * 0.5), _copy_sign(size, x), size)
    is_one = (y == 0) | (x == 1) | ((x == -1) & (abs(y) == math.inf))
    return where(is_one, 1, where(~is_whole & (x < 0) & (x > -math.inf), math.nan, signed))


def sigmoid(x: Expr) -> Expr:
    exponent, rest = _reduce(_limit(-x, -20, 89))  # at 89 the power of two is infinite
    return _divide(1, _fma(1 + _small_expm1(rest), _power_of_two(exponent), 1))


def erf(x: Expr) -> Expr:
    exponent, rest = _reduce(_polynomial(_limit(abs(x) - 1, 0, 3), _LOG_ERFC))
    far = 1 - (1 + _small_expm1(rest)) * _power_of_two(exponent)
    return where(abs(x) < 1, _fma(x, _polynomial(x * x, _ERF), x), _copy_sign(far, x))


def sinh(x: Expr) -> Expr:
    half = exp(abs(x), halved=True)
    return where(abs(x) < 1, _odd(x, x * x, _SINH), _copy_sign(half - _divide(0.25, half), x))


def cosh(x: Expr) -> Expr:
    half = exp(abs(x), halved=True)
    return half + _divide(0.25, half)


def tanh(x: Expr) -> Expr:
    exponent, rest = _reduce(2 * where(abs(x) > 10, 10, abs(x)))
    grown = _fma(_power_of_two(exponent), _small_expm1(rest), _power_of_two(exponent) - 1)
    return _copy_sign(where(abs(x) > 9, 1, _divide(grown, grown + 2)), x)


def asinh(x: Expr) -> Expr:
    eighth = where(abs(x) > 2**24, abs(x) * 0.25, 0.125 * (abs(x) + _divide(x * x, 1 + _sqrt(_fma(x, x, 1)))))
    return where((abs(x) > 2**-24) & (abs(x) < math.inf), _copy_sign(_log1p_of_eighth(eighth), x), x)


def acosh(x: Expr) -> Expr:
    root = _sqrt(x - 1)  # NaN and infinite just where the result is
    return where(root < math.inf, _log1p_of_eighth(_fma(0.125 * root, _sqrt(x + 1), _fma(x, 0.125, -0.125))), root)


def atanh(x: Expr) -> Expr:
    size = where(
        abs(x) < 1, 0.5 * _log1p_of_eighth(0.25 * abs(x) / (1 - abs(x))), where(abs(x) == 1, math.inf, math.nan)
    )
    return where(abs(x) < 2**-24, x, _copy_sign(size, x))


def asin(x: Expr) -> Expr:
    is_far, angle = _half_asin(x)
    return _copy_sign(where(is_far, _fma(angle, -2, math.pi / 2), angle), x)


def acos(x: Expr) -> Expr:
    is_far, angle = _half_asin(x)
    return where(is_far, where(x < 0, _fma(angle, -2, math.pi), 2 * angle), math.pi / 2 - _copy_sign(angle, x))


def atan(x: Expr) -> Expr:
    is_steep = abs(x) > 1
    return _copy_sign(_first_quadrant(where(is_steep, _divide(1, abs(x)), abs(x)), is_steep), x)


def atan2(y: Expr, x: Expr) -> Expr:
    is_steep = abs(y) > abs(x)
    short, long = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    # C's rules for 0 / 0 and inf / inf.
    angle = _first_quadrant(where(short == long, where(long == 0, 0.0, 1.0), _divide(short, long)), is_steep)
    return _copy_sign(where(_bits(x) < 0, math.pi - angle, angle), y)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = constant(coefficients[-1], FLOAT)
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _odd(x: Expr, square: Expr, coefficients: Sequence[float]) -> Expr:
    return _fma(x * square, _polynomial(square, coefficients), x)


def _limit(x: Expr, low: float, high: float) -> Expr:
    above_low = where(x < low, low, x)  # this way round, NaN passes through
    return where(above_low > high, high, above_low)


def _copy_sign(magnitude: Expr, sign: Expr) -> Expr:
    return _from_bits(_bits(magnitude) | (_bits(sign) & _SIGN_BIT))


def _power_of_two(exponent: Expr) -> Expr:
    return _from_bits((exponent + 127) << 23)


def _scale(x: Expr, exponent: Expr) -> Expr:
    """x 2^exponent, in two steps so that it overflows and underflows as it should."""
    return x * _power_of_two(exponent >> 1) * _power_of_two(exponent - (exponent >> 1))


def _reduce(x: Expr) -> tuple[Expr, Expr]:
    """The integer n and the small r for which x = n ln(2) + r."""
    shifted = _fma(x, 1 / _LN2, ROUNDER)
    whole = shifted - ROUNDER
    return _bits(shifted) - ROUNDER_BITS, _fma(whole, -LN2_LOW, _fma(whole, -LN2_HIGH, x))


def _small_expm1(r: Expr) -> Expr:
    return _fma(r * r, _polynomial(r, _EXP), r)


def _small_log1p(f: Expr) -> Expr:
    return _fma(f * f, _polynomial(f, _LOG), f)


def _split(x: Expr) -> tuple[Expr, Expr]:
    """For x > 0, the whole number n and the small f for which x = 2^n (1 + f)."""
    is_subnormal = x < 2.0**-126
    offset = _bits(where(is_subnormal, x * 2.0**23, x)) - SQRT_HALF_BITS
    exponent = _to_float(offset >> 23) - where(is_subnormal, 23.0, 0.0)
    return exponent, _from_bits((offset & 0x7FFFFF) + SQRT_HALF_BITS) - 1


def _log1p_of_eighth(eighth: Expr) -> Expr:
    """ln(1 + 8 eighth), for a finite result. The fraction is made from the argument, since adding 1 loses digits.

    With an eighth, neither the argument nor the power of two that scales it can leave float32's range.
    """
    exponent_bits = (_bits(eighth + 0.125) - SQRT_HALF_BITS) & -(1 << 23)
    scale = _from_bits((127 << 23) - exponent_bits)
    fraction = _fma(eighth, scale, _fma(scale, 0.125, -1))
    return _fma(_to_float(exponent_bits + (3 << 23)), _LN2 / 2**23, _small_log1p(fraction))


def _unless_special(x: Expr, logarithm: Expr) -> Expr:
    return where(x > 0, where(x < math.inf, logarithm, x), where(x == 0, -math.inf, math.nan))


def _half_asin(x: Expr) -> tuple[Expr, Expr]:
    """asin(|x|) up to 1/2. Past that, half of what it lacks of a right angle."""
    is_far = abs(x) > 0.5
    square = where(is_far, _fma(abs(x), -0.5, 0.5), x * x)
    return is_far, _odd(where(is_far, _sqrt(square), abs(x)), square, _ASIN)


def _first_quadrant(slope: Expr, is_steep: Expr) -> Expr:
    angle = _odd(slope, slope * slope, _ATAN)
    return where(is_steep, math.pi / 2 - angle, angle)


_FUNCTIONS: list[Callable[..., Expr]] = [
    *(minimum, maximum, round, truncate, exp, expm1, log, log1p, pow, sigmoid, erf),
    *(sinh, cosh, tanh, asinh, acosh, atanh, asin, acos, atan, atan2),
]
COMPOSITE = {function.__name__: function for function in _FUNCTIONS}

# Evaluating with these rewrites a graph into basic primitives.
EXPANSIONS: Rules[Expr] = {
    **{primitive: partial(apply, primitive) for primitive in BASIC},
    **COMPOSITE,
    "constant": lambda number: constant(number, kind_of(number)),
}

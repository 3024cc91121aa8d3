"""What a formula may call. `pentode.math` is the public face of this module."""

import math

import torch

from pentode.core.errors import ArgumentTypeError
from pentode.formula.expression import (
    BOOL,
    FLOAT,
    INT,
    INT64,
    KINDS,
    MARKERS,
    Expr,
    Operand,
    apply,
    as_kind,
    at_least,
    kind_of,
    node,
    truth,
    walk,
)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    """The side not chosen has no effect, on the value or the gradient, even if it is NaN."""
    return apply("where", condition, if_true, if_false)


def minimum(a: Operand, b: Operand) -> Expr:
    """NaN if either is. A tie's gradient goes to `a`, and a NaN's to `b`."""
    return apply("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    """NaN if either is. A tie's gradient goes to `a`, and a NaN's to `b`."""
    return apply("maximum", a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def sign(x: Operand) -> Expr:
    """Zero and NaN are their own signs."""
    return where(x > 0, 1, where(x < 0, -1, detach(x)))


def isnan(x: Operand) -> Expr:
    return ~apply("equal", x, x)


def isfinite(x: Operand) -> Expr:
    return apply("abs", x) < math.inf


def floor(x: Operand) -> Expr:
    return apply("floor", x) if kind_of(x) is FLOAT else at_least(x, INT)


def ceil(x: Operand) -> Expr:
    return -floor(-x)


def round(x: Operand) -> Expr:
    """To the nearest integer, with ties to even."""
    return apply("round", x) if kind_of(x) is FLOAT else at_least(x, INT)


def sqrt(x: Operand) -> Expr:
    return apply("sqrt", x)


def rsqrt(x: Operand) -> Expr:
    return 1 / sqrt(x)


def exp(x: Operand) -> Expr:
    return apply("rough_exp" if _is_less_its_maximum(x) else "exp", x)


def _is_less_its_maximum(x: Operand) -> bool:
    """Or less its logsumexp, which is no smaller."""
    if not (isinstance(x, Expr) and x.primitive == "subtract"):
        return False
    values, shift = x.operands
    while shift.primitive in MARKERS:
        shift = shift.operands[0]
    maxima = (y for y in walk([shift]) if y.primitive == "axis_max" and y.operands[0] is values)
    return any(shift is y or shift is logsumexp(values, axis=y.leaf) for y in maxima)


def expm1(x: Operand) -> Expr:
    return apply("expm1", x)


def log(x: Operand) -> Expr:
    return apply("log", x)


def log1p(x: Operand) -> Expr:
    return apply("log1p", x)


def sigmoid(x: Operand) -> Expr:
    return apply("sigmoid", x)


def erf(x: Operand) -> Expr:
    return apply("erf", x)


def sin(x: Operand) -> Expr:
    return apply("sin", x)


def cos(x: Operand) -> Expr:
    return apply("cos", x)


def tan(x: Operand) -> Expr:
    return sin(x) / cos(x)


def asin(x: Operand) -> Expr:
    return apply("asin", x)


def acos(x: Operand) -> Expr:
    return apply("acos", x)


def atan(x: Operand) -> Expr:
    return apply("atan", x)


def atan2(y: Operand, x: Operand) -> Expr:
    return apply("atan2", y, x)


def sinh(x: Operand) -> Expr:
    return apply("sinh", x)


def cosh(x: Operand) -> Expr:
    return apply("cosh", x)


def tanh(x: Operand) -> Expr:
    return apply("tanh", x)


def asinh(x: Operand) -> Expr:
    return apply("asinh", x)


def acosh(x: Operand) -> Expr:
    return apply("acosh", x)


def atanh(x: Operand) -> Expr:
    return apply("atanh", x)


def cast(x: Operand, dtype: torch.dtype) -> Expr:
    """The nearest value that `dtype` holds. A result that ends with a cast has that dtype.

    Floats are truncated to int64 or int32, saturating, with NaN as 0; narrower integers then wrap.
    """
    if not isinstance(dtype, torch.dtype) or dtype not in KINDS:
        raise ArgumentTypeError(f"cast takes one of {', '.join(map(str, KINDS))}, not {dtype!r}")
    if KINDS[dtype] is BOOL:
        value = truth(x)
    elif KINDS[dtype] is INT64:
        value = _truncate_to_int64(as_kind(x, FLOAT)) if kind_of(x) is FLOAT else as_kind(x, INT64)
    elif KINDS[dtype] is INT:
        narrowing = {FLOAT: "truncate", INT64: "to_int"}.get(kind_of(x))
        whole = apply(narrowing, x) if narrowing else as_kind(x, INT)
        value = {torch.int8: whole << 24 >> 24, torch.uint8: whole & 255}.get(dtype, whole)
    else:
        rounding = {torch.float16: "round_to_float16", torch.bfloat16: "round_to_bfloat16"}.get(dtype)
        value = apply(rounding, x) if rounding else at_least(x, FLOAT)
    return apply("cast", value, leaf=dtype)


def _truncate_to_int64(x: Expr) -> Expr:
    in_range = apply("to_int64", where(abs(x) < 2**63, x, 0))
    return where(x >= 2**63, 2**63 - 1, where(x <= -(2**63), -(2**63), in_range))


def stored_as(x: Operand, dtype: torch.dtype) -> Expr:
    """Gives a float result its dtype. Unlike `cast`, it does not round the terms of a sum."""
    return apply("cast", as_kind(x, FLOAT), leaf=dtype)


def with_gradient(value: Operand, like: Operand) -> Expr:
    """`value`, differentiated as if it were `like`. `with_gradient(round(x), x)` is a straight-through estimator."""
    return apply("with_gradient", value, like)


def detach(x: Operand) -> Expr:
    """`x`, with no gradient."""
    return with_gradient(x, 0) if kind_of(x) is FLOAT else as_kind(x, kind_of(x))


def sum(x: Operand, per: int | Expr | None = None, *, axis: int | None = None) -> Expr:
    """Over all elements; for each index of the axis `per`; or down to the shape of the argument `per`.

    With `axis` it is along that axis, which is kept with size 1, and the formula may use it again.
    A sum of integers or booleans is int64.
    """
    return apply("sum", x, leaf=_kept(per)) if axis is None else _along("sum", x, per, axis)


def mean(x: Operand, per: int | Expr | None = None, *, axis: int | None = None) -> Expr:
    """The sum, over the number of its terms. It is a float32 for integers, which with no `axis` are summed exactly."""
    return apply("mean", x, leaf=_kept(per)) if axis is None else _along("mean", x, per, axis)


def max(x: Operand, per: int | Expr | None = None, *, axis: int | None = None) -> Expr:
    """Along an axis. NaN if any element is. Ties share the gradient evenly."""
    return _along("max", x, per, axis)


def min(x: Operand, per: int | Expr | None = None, *, axis: int | None = None) -> Expr:
    """Along an axis. NaN if any element is. Ties share the gradient evenly."""
    return _along("min", x, per, axis)


def logsumexp(x: Operand, per: int | Expr | None = None, *, axis: int | None = None) -> Expr:
    """log(sum(exp(x))) along an axis, without overflow."""
    largest = detach(_along("max", at_least(x, FLOAT), per, axis, "logsumexp"))
    shift = where(isfinite(largest), largest, 0)
    return log(sum(apply("rough_exp", x - shift), axis=axis)) + shift


def index(x: Operand, axis: int) -> Expr:
    """Each element's position along an axis, as an int64."""
    kind_of(x)
    return as_kind(node("index", (), INT, _checked_axis("index", axis)), INT64)


def _along(name: str, x: Operand, per: object, axis: object, title: str = "") -> Expr:
    if per is not None or axis is None:
        other = f"; of two values, write {name}imum(a, b)" if not title and name in ("max", "min") else ""
        raise ArgumentTypeError(f"write {title or name}(x, axis=-1), with an axis and no `per`{other}")
    return apply(f"axis_{name}", x, leaf=_checked_axis(title or name, axis))


def _checked_axis(title: str, axis: object) -> int:
    if type(axis) is not int:
        raise ArgumentTypeError(f"{title} takes one axis, written in the formula as a number and not passed to it")
    return axis


def _kept(per: object) -> int | str | None:
    if isinstance(per, Expr) and per.primitive == "input":
        return str(per.leaf)
    if per is None or type(per) is int:
        return per
    raise ArgumentTypeError("`per` must be an axis, one of the kernel's tensors, or None")

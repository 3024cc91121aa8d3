"""The graph that tracing builds: immutable nodes over float32, int32, int64 and bool.

A table of rules, one for each primitive, gives a graph its meaning: see `evaluate`.
"""

import operator
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from enum import IntEnum
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np
import torch

from pentode.core.errors import ArgumentError, ArgumentTypeError, PentodeError

T = TypeVar("T")
Rules = Mapping[str, Callable[..., T]]
Operand: TypeAlias = "Expr | float"


class Kind(IntEnum):
    """What a value is computed in, whatever it is stored as. Mixed operands take the highest."""

    BOOL = 0
    INT = 1
    INT64 = 2
    FLOAT = 3


BOOL, INT, INT64, FLOAT = Kind
KINDS = {
    torch.float32: FLOAT,
    torch.float16: FLOAT,
    torch.bfloat16: FLOAT,
    torch.int64: INT64,
    torch.int32: INT,
    torch.int8: INT,
    torch.uint8: INT,
    torch.bool: BOOL,
}
WIDE = {FLOAT: torch.float32, INT64: torch.int64, INT: torch.int32, BOOL: torch.bool}

# Every backend has a rule for each of these. A rough result may be 2 ulp off, and `fma` may round once or twice.
# `rough_exp` is for a softmax, whose x is not above 0 and was rounded by a subtraction: a backend may round it once
# more, and give 0 in place of a subnormal number, which would be slow to make on a CPU.
BASIC = (
    *("constant", "add", "subtract", "multiply", "divide", "sqrt", "abs", "floor", "sin", "cos"),
    *("less", "less_equal", "equal", "and", "or", "xor", "shift_left", "shift_right", "where"),
    *("to_float", "to_int", "to_int64", "to_bits", "from_bits", "round_to_float16", "round_to_bfloat16"),
    *("fma", "rough_divide", "rough_sqrt", "rough_exp"),
)
# These have the value of their first operand. One names a result's dtype; the other, whose derivative to take.
MARKERS = ("cast", "with_gradient")
REDUCTIONS = ("sum", "mean")  # that end a formula
# Those whose results a formula may use again. Their leaf is an axis, as is that of the two with no operand.
AXIS_REDUCTIONS = ("axis_sum", "axis_mean", "axis_total", "axis_max", "axis_min", "axis_exp_total", "axis_spread")
AXIAL = (*AXIS_REDUCTIONS, "index", "axis_length")

# The lowest kind that a primitive's operands are raised to, and its result's kind if another. The rest are float.
_SIGNATURES: dict[str, tuple[Kind, Kind | None]] = {
    **dict.fromkeys(("add", "subtract", "multiply", "abs", "minimum", "maximum", "axis_max", "axis_min"), (INT, None)),
    **dict.fromkeys(("less", "less_equal", "equal"), (INT, BOOL)),
    **dict.fromkeys(("and", "or", "xor", "where", *MARKERS), (BOOL, None)),
    **dict.fromkeys(("shift_left", "shift_right"), (INT, None)),
    **dict.fromkeys((*REDUCTIONS, "axis_sum", "axis_total"), (INT64, None)),
    **dict.fromkeys(("truncate", "to_bits"), (FLOAT, INT)),
    **dict.fromkeys(("to_float", "from_bits"), (INT, FLOAT)),
    "to_int": (INT, INT),
    "to_int64": (INT, INT64),
}
_BITWISE = ("and", "or", "xor", "shift_left", "shift_right")

# For values that overload Python's operators.
OPERATOR_RULES: Rules[Any] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "rough_divide": operator.truediv,
    "abs": operator.abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": operator.lshift,
}


def _binary(primitive: str) -> tuple[Callable[["Expr", Operand], "Expr"], Callable[["Expr", Operand], "Expr"]]:
    return lambda a, b: apply(primitive, a, b), lambda a, b: apply(primitive, b, a)


class _NoSuchMethodError(PentodeError, AttributeError):
    pass


class Expr:
    """A traced value. Nodes are interned, so equal ones are one object and a repeated term is computed once."""

    __slots__ = ("__weakref__", "kind", "leaf", "operands", "primitive")
    __array_ufunc__ = None  # so that NumPy's scalars leave the arithmetic to us
    primitive: str
    operands: tuple["Expr", ...]
    kind: Kind
    leaf: Any  # a constant's value, an input's name, a cast's dtype, what a sum keeps, or an axis

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __lt__, __gt__ = _binary("less")
    __le__, __ge__ = _binary("less_equal")
    __and__, __rand__ = _binary("and")
    __or__, __ror__ = _binary("or")
    __xor__, __rxor__ = _binary("xor")
    __lshift__, __rlshift__ = _binary("shift_left")
    __rshift__, __rrshift__ = _binary("shift_right")
    __hash__ = object.__hash__

    def __eq__(self, other: Operand) -> "Expr":  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Operand) -> "Expr":  # type: ignore[override]
        return ~(self == other)

    def __pos__(self) -> "Expr":
        return self

    def __neg__(self) -> "Expr":
        return self * -1

    def __invert__(self) -> "Expr":
        return self ^ (True if self.kind is BOOL else -1)

    def __abs__(self) -> "Expr":
        return apply("abs", self)

    def __pow__(self, exponent: Operand) -> "Expr":
        is_integer = max(kind_of(self), kind_of(exponent)) is not FLOAT
        if isinstance(exponent, Expr):
            return apply("pow", self, exponent)
        if is_integer and exponent >= 0:
            return _multiply_out(self, exponent)
        if abs(exponent) == 0.5 or exponent in range(-2, 9):
            power = apply("sqrt", self) if abs(exponent) == 0.5 else _multiply_out(as_kind(self, FLOAT), abs(exponent))
            return power if exponent >= 0 else 1 / power
        return apply("pow", self, exponent)

    def __rpow__(self, base: float) -> "Expr":
        return apply("pow", base, self)

    def __floordiv__(self, _: object) -> NoReturn:
        raise ArgumentTypeError("a formula has no // or %: write floor(a / b), with floor from pentode.math")

    __rfloordiv__ = __mod__ = __rmod__ = __floordiv__

    def __bool__(self) -> NoReturn:
        raise ArgumentTypeError(
            "a formula cannot branch on a traced value: use where(condition, a, b) from pentode.math for `if`, "
            "minimum and maximum for Python's min and max, and &, | and ~ for and, or and not"
        )

    def __float__(self) -> NoReturn:
        raise ArgumentTypeError("a traced value is not a Python number: use the functions of pentode.math")

    __round__ = __float__

    def __getitem__(self, _: object) -> NoReturn:
        raise ArgumentTypeError(
            "a formula sees one element of each tensor, so it cannot index: "
            "slice the argument, or compare with index(x, axis)"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchMethodError(f"a traced value has no `{name}`: use Python's operators and pentode.math")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentTypeError(_NOT_TORCH)


_NOT_TORCH = (
    "a formula cannot use PyTorch's functions or capture a tensor: use pentode.math, and pass it as an argument"
)


def _multiply_out(base: Expr, exponent: float) -> Expr:
    if exponent <= 1:
        return base if exponent else constant(1, max(base.kind, INT))
    half = _multiply_out(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


_interned: weakref.WeakValueDictionary[object, Expr] = weakref.WeakValueDictionary()
_interning = threading.Lock()


def node(primitive: str, operands: tuple[Expr, ...], kind: Kind, leaf: Any = None) -> Expr:
    """The one node with these parts. Nothing is checked."""
    new = Expr()
    new.primitive, new.operands, new.kind, new.leaf = primitive, operands, kind, leaf
    with _interning:
        # repr tells -0.0 from 0.0, and takes NaN for itself.
        return _interned.setdefault((primitive, *map(id, operands), kind, repr(leaf)), new)


def variable(name: str, kind: Kind = FLOAT) -> Expr:
    return node("input", (), kind, name)


def constant(number: float, kind: Kind) -> Expr:
    if kind is FLOAT:
        with np.errstate(over="ignore"):
            return node("constant", (), FLOAT, float(str(np.float32(number))))  # the shortest decimal for the float32
    if kind is INT64:
        return _int64_constant(int(number))
    return node("constant", (), kind, checked_int32(int(number)) if kind is INT else bool(number))


def _int64_constant(number: int) -> Expr:
    """Built of int32 constants, so that a backend can tell a constant's kind from its Python type."""
    if not -(2**63) <= number < 2**63:
        raise ArgumentError(f"formulas compute integers in at most 64 bits, which cannot hold {number}")
    if -(2**31) <= number < 2**31:
        return apply("to_int64", number)
    return _int64_constant(number >> 16) << 16 | number & 0xFFFF


def checked_int32(number: int) -> int:
    if not -(2**31) <= number < 2**31:
        raise ArgumentError(f"formulas compute this integer in 32 bits, which cannot hold {number}")
    return number


def kind_of(x: object) -> Kind:
    if isinstance(x, Expr):
        if x.primitive in REDUCTIONS:
            raise ArgumentError(
                f"a {x.primitive} with no axis= must be returned as it is: give it an axis, or scale or cast its terms"
            )
        return x.kind
    for kind, types in ((BOOL, bool | np.bool_), (INT, int | np.integer), (FLOAT, float | np.floating)):
        if isinstance(x, types):
            return kind
    if isinstance(x, torch.Tensor):
        raise ArgumentTypeError("a tensor must be an argument of a @pentode.kernel: pentode.math works only inside one")
    raise ArgumentTypeError(f"a formula computes with its arguments and with numbers, not with {type(x).__name__}")


def as_kind(x: Operand, kind: Kind) -> Expr:
    """Raise a value to a kind that is no lower than its own."""
    if not isinstance(x, Expr) or x.primitive == "constant":
        return constant(x.leaf if isinstance(x, Expr) else x, kind)
    if x.kind is kind:
        return x
    if x.kind is BOOL:
        return apply("where", x, constant(1, kind), constant(0, kind))
    return apply("to_float" if kind is FLOAT else "to_int64", x)


def at_least(x: Operand, kind: Kind) -> Expr:
    return as_kind(x, max(kind_of(x), kind))


def truth(x: Operand) -> Expr:
    return as_kind(x, BOOL) if kind_of(x) is BOOL else as_kind(x, kind_of(x)) != 0


def apply(primitive: str, *operands: Operand, leaf: Any = None) -> Expr:
    """A checked node. Operands are raised to one kind, but for the condition of a `where`."""
    conditions = (truth(operands[0]),) if primitive == "where" else ()
    lowest, result = _SIGNATURES.get(primitive, (FLOAT, None))
    kind = max(lowest, *map(kind_of, operands[len(conditions) :]))
    if kind is FLOAT and primitive in _BITWISE:
        raise ArgumentTypeError("&, |, ^, ~, << and >> take integers and booleans: write (x > 0) & (y > 0)")
    values = tuple(as_kind(x, kind) for x in operands[len(conditions) :])
    if conditions and conditions[0].primitive == "constant":
        return values[0 if conditions[0].leaf else 1]
    if primitive == "multiply":
        for factor, other in (values, values[::-1]):
            if factor.primitive == "constant" and factor.leaf == 1:
                return other
    if primitive in ("shift_left", "shift_right") and not _is_below(values[1], bits := 8 * WIDE[kind].itemsize):
        values = values[0], values[1] & bits - 1  # processors disagree about longer shifts
    return node(primitive, conditions + values, kind if result is None else result, leaf)


def _is_below(x: Expr, limit: int) -> bool:
    if x.primitive in ("and", "to_int64"):
        return _is_below(x.operands[-1], limit)
    return x.primitive == "constant" and 0 <= x.leaf < limit


def walk(roots: Iterable[Expr], skipped: Container[Expr] = (), *, values_only: bool = True) -> list[Expr]:
    """Each distinct node, operands first. With `values_only`, not those that only a derivative would read."""
    done: dict[Expr, None] = {}
    pending = list(roots)[::-1]
    while pending:  # not by recursion: an unrolled loop may be thousands of nodes deep
        current = pending[-1]
        operands = current.operands[:1] if values_only and current.primitive in MARKERS else current.operands
        if current in skipped:
            pending.pop()
        elif missing := [x for x in reversed(operands) if x not in done and x not in skipped]:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)


def evaluate(roots: Iterable[Expr], rules: Rules[T], known: dict[Expr, T]) -> list[T]:
    """The roots' values. `known` holds at least the inputs', and gains every value that is computed."""
    roots = list(roots)
    for current in walk(roots, known):
        if current.primitive in MARKERS:
            known[current] = known[current.operands[0]]
        elif current.primitive == "constant":
            known[current] = rules["constant"](current.leaf)
        elif current.primitive in AXIAL:
            known[current] = rules[current.primitive](*(known[x] for x in current.operands), current.leaf)
        else:
            known[current] = rules[current.primitive](*(known[x] for x in current.operands))
    return [known[root] for root in roots]

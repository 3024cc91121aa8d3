"""A small language over LLVM's vector IR.

A kernel is a Python function that runs once, at compile time. Arithmetic on a `Value` emits an instruction; `loop` and
`when` emit control flow; and plain Python loops and conditions unroll and specialize. Vectors may have any length.
Scalars spread across vectors, integers are signed, and floats are never reassociated.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from llvmlite import ir

from pentode.backends.cpu.isa import Isa

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
BOOL, I8, I16, I32, I64 = torch.bool, torch.int8, torch.int16, torch.int32, torch.int64

_emitting: ContextVar[tuple[Any, Isa]] = ContextVar("emitting")


@contextmanager
def emit_into(function: Any, isa: Isa) -> Iterator[None]:
    entry, body = function.append_basic_block("entry"), function.append_basic_block("body")
    ir.IRBuilder(entry).branch(body)  # the entry block is kept for stack variables
    token = _emitting.set((ir.IRBuilder(body), isa))
    try:
        yield
        builder().ret_void()
    finally:
        _emitting.reset(token)


def builder() -> Any:
    return _emitting.get()[0]


def target() -> Isa:
    return _emitting.get()[1]


def llvm_type(dtype: torch.dtype, lanes: int | None = None) -> Any:
    floats = {F64: ir.DoubleType(), F32: ir.FloatType(), F16: ir.HalfType()}
    element = floats.get(dtype) or ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes is None else ir.VectorType(element, lanes)


def _arithmetic(integer: str, real: str = "", swapped: bool = False) -> Callable[["Value", "Operand"], "Value"]:
    def emit(first: "Value", second: "Operand") -> "Value":
        a, b = unify(second, first) if swapped else unify(first, second)
        return Value(getattr(builder(), real if a.dtype.is_floating_point else integer)(a.ref, b.ref), a.dtype)

    return emit


def _comparison(symbol: str) -> Callable[["Value", "Operand"], "Value"]:
    def emit(first: "Value", second: "Operand") -> "Value":
        a, b = unify(first, second)
        compare = builder().fcmp_ordered if a.dtype.is_floating_point else builder().icmp_signed
        return Value(compare(symbol, a.ref, b.ref), BOOL)

    return emit


class Value:
    """A scalar or a vector in a register."""

    def __init__(self, ref: Any, dtype: torch.dtype) -> None:
        self.ref, self.dtype = ref, dtype

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of sizes, which are never negative
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")  # zeros come in from the left
    shift_signed = _arithmetic("ashr")  # to the right, keeping the sign
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __invert__(self) -> "Value":
        return Value(builder().not_(self.ref), self.dtype)

    def __neg__(self) -> "Value":
        return Value(builder().fneg(self.ref), self.dtype) if self.dtype.is_floating_point else 0 - self

    def __abs__(self) -> "Value":
        return overloaded("llvm.fabs", self) if self.dtype.is_floating_point else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a Value is only known at run time: branch on it with `when` or `select`")

    def __getitem__(self, lane: "Value | int") -> "Value":
        return Value(builder().extract_element(self.ref, as_value(lane).ref), self.dtype)

    @property
    def lanes(self) -> int | None:
        return getattr(self.ref.type, "count", None)

    def to(self, dtype: torch.dtype) -> "Value":
        """Convert the number. Floats are truncated to integers, and booleans become 0 and 1."""
        if dtype == self.dtype:
            return self
        if dtype.is_floating_point and self.dtype.is_floating_point:
            instruction = "fpext" if dtype.itemsize > self.dtype.itemsize else "fptrunc"
        elif dtype.is_floating_point or self.dtype.is_floating_point:
            instruction = "sitofp" if dtype.is_floating_point else "fptosi"
        else:
            instruction = "zext" if self.dtype == BOOL else "sext" if dtype.itemsize > self.dtype.itemsize else "trunc"
        return Value(getattr(builder(), instruction)(self.ref, llvm_type(dtype, self.lanes)), dtype)

    def view(self, dtype: torch.dtype) -> "Value":
        """Reinterpret the bits."""
        lanes = self.lanes and self.lanes * self.dtype.itemsize // dtype.itemsize
        return Value(builder().bitcast(self.ref, llvm_type(dtype, lanes)), dtype)

    def spread(self, lanes: int | None) -> "Value":
        if lanes is None or self.lanes is not None:
            return self
        empty = ir.Constant(llvm_type(self.dtype, 1), ir.Undefined)
        return Value(builder().insert_element(empty, self.ref, as_value(0).ref), self.dtype).shuffle([0] * lanes)

    def shuffle(self, picks: Iterable[int], appended: "Value | None" = None) -> "Value":
        """The picked lanes of this vector and, counting on from its end, of `appended`."""
        other = self if appended is None else appended
        return Value(builder().shuffle_vector(self.ref, other.ref, vector(picks).ref), self.dtype)

    @staticmethod
    def joined(parts: list["Value"]) -> "Value":
        """Vectors of one length, end to end. Their number must be a power of two."""
        if len(parts) == 1:
            return parts[0]
        first, second = Value.joined(parts[: len(parts) // 2]), Value.joined(parts[len(parts) // 2 :])
        return first.shuffle(range(2 * (first.lanes or 1)), second)

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combine the lanes pairwise into a scalar. Their number must be a power of two."""
        if self.lanes is None or self.lanes == 1:
            return self if self.lanes is None else self[0]
        half = self.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).fold(combine)

    def sum(self) -> "Value":
        return self.fold(Value.__add__)

    def sums(self, run: int, leaving: int = 1) -> "Value":
        """Fold each run of lanes in half, and again, until so many are left of it."""
        if run == leaving:
            return self
        half = run // 2
        firsts = [lane for lane in range(self.lanes or 1) if not lane & half]
        return (self.shuffle(firsts) + self.shuffle(lane + half for lane in firsts)).sums(half, leaving)


Operand = Value | int | float
Index = Value | int


def constant(number: float, dtype: torch.dtype, lanes: int | None = None) -> Value:
    element = float(number) if dtype.is_floating_point else int(number)
    return Value(ir.Constant(llvm_type(dtype, lanes), element if lanes is None else [element] * lanes), dtype)


def vector(numbers: Iterable[int]) -> Value:
    elements = list(numbers)
    return Value(ir.Constant(llvm_type(I32, len(elements)), elements), I32)


def as_value(x: Operand) -> Value:
    return x if isinstance(x, Value) else constant(x, F32 if isinstance(x, float) else I64)


def unify(*operands: Operand) -> list[Value]:
    """Bring operands to one dtype and length. Python numbers follow the values, and vectors outrank scalars."""
    values = [x for x in operands if isinstance(x, Value)] or [as_value(operands[0])]
    leader = max(values, key=lambda x: (x.dtype.is_floating_point, x.lanes is not None, x.dtype.itemsize))
    lanes = max(x.lanes or 0 for x in values) or None
    return [
        x.to(leader.dtype).spread(lanes) if isinstance(x, Value) else constant(x, leader.dtype, lanes) for x in operands
    ]


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = (x.spread(condition.lanes) for x in unify(if_true, if_false))
    return Value(builder().select(condition.ref, a.ref, b.ref), a.dtype)


def maximum(first: Operand, second: Operand) -> Value:
    """As in x86, the second if either is NaN."""
    a, b = unify(first, second)
    return select(a > b, a, b)


def minimum(first: Operand, second: Operand) -> Value:
    a, b = unify(first, second)
    return select(a < b, a, b)


def transposed(rows: list[Value]) -> list[Value]:
    """Of a square whose side is a power of two."""
    side, half = len(rows), len(rows) // 2
    zips = [[start + lane // 2 + lane % 2 * side for lane in range(side)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [rows[i].shuffle(picks, rows[half + i]) for i in range(half) for picks in zips]
    return rows


def call(name: str, returns: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic, with llvmlite's own types and values."""
    module = builder().module
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def type_suffix(x: Value) -> str:
    element = f"{'f' if x.dtype.is_floating_point else 'i'}{8 * x.dtype.itemsize}"
    return element if x.lanes is None else f"v{x.lanes}{element}"


def overloaded(name: str, *operands: Operand) -> Value:
    """An intrinsic whose operands and result all have one type."""
    values = unify(*operands)
    first = values[0]
    return Value(call(f"{name}.{type_suffix(first)}", first.ref.type, *(x.ref for x in values)), first.dtype)


def pinned(x: Value) -> Value:
    """A register's worth, computed just here. LLVM would otherwise reorder a tile's sums and spill half of them."""
    if target().is_portable:
        return x
    register = "=w,0" if target().is_arm else "=v,0"
    return Value(builder().asm(ir.FunctionType(x.ref.type, [x.ref.type]), "", register, [x.ref], True), x.dtype)


def stack_slot(element: Any, count: int = 1) -> Any:
    with builder().goto_entry_block():
        slot = builder().alloca(element, count)
    slot.align = 64
    return slot


class Variable:
    """A value that changes across iterations or branches. LLVM keeps it in a register."""

    def __init__(self, initial: Operand, in_memory: bool = False) -> None:
        """In memory, it is left there across anything `pinned`. That is cheaper than being spilt now and then."""
        self._like = as_value(initial)
        self._slot = stack_slot(self._like.ref.type)
        if in_memory:
            builder().asm(ir.FunctionType(ir.VoidType(), [self._slot.type]), "", "r", [self._slot], True)
        self.value = self._like

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot), self._like.dtype)

    @value.setter
    def value(self, new: Operand) -> None:
        builder().store(as_value(new).to(self._like.dtype).spread(self._like.lanes).ref, self._slot)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.ref):
        yield


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (builder().append_basic_block(name) for name in ("test", "loop", "after"))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().ref, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """A run-time `range`. Python passes through the body once, to emit it."""
    index = Variable(as_value(start).to(I64))
    with repeat_while(lambda: index.value < stop):
        current = index.value
        yield current
        index.value = current + step


def share(index: Value, size: Index, total: Index) -> Iterator[Value]:
    """Loop over the `index`th run of `size` items, out of `total`."""
    return loop(index * size, minimum((index + 1) * size, total))

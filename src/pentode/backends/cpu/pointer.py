"""Memory, for kernels. Half-precision floats widen to float32 as they are loaded, and round as they are stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import torch
from llvmlite import ir

from pentode.backends.cpu.ir import (
    BF16,
    BOOL,
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    Index,
    Operand,
    Value,
    as_value,
    builder,
    call,
    constant,
    llvm_type,
    loop,
    select,
    stack_slot,
    target,
    type_suffix,
    vector,
    when,
)

CACHE_LINE = 64


@dataclass(frozen=True)
class Pointer:
    address: ir.Value
    dtype: torch.dtype
    stride: Index = 1  # between rows, in elements

    @classmethod
    def at(cls, address: Value, dtype: torch.dtype, stride: Index = 1) -> "Pointer":
        return cls(builder().inttoptr(address.ref, llvm_type(I8).as_pointer()), dtype, stride)

    @property
    def number(self) -> Value:
        return Value(builder().ptrtoint(self.address, llvm_type(I64)), I64)

    def __add__(self, elements: Index) -> "Pointer":
        offset = as_value(elements).to(I64) * self.dtype.itemsize
        return Pointer(builder().gep(self.address, [offset.ref]), self.dtype, self.stride)

    def row(self, index: Index) -> "Pointer":
        return self + as_value(index).to(I64) * self.stride

    def view(self, dtype: torch.dtype, stride: Index = 1) -> "Pointer":
        return Pointer(self.address, dtype, stride)

    def unless(self, condition: Value, other: "Pointer") -> "Pointer":
        return Pointer(builder().select(condition.ref, other.address, self.address), self.dtype, self.stride)

    def __getitem__(self, index: Index) -> Value:
        return (self + index).load(None)

    def __setitem__(self, index: Index, value: Operand) -> None:
        (self + index).store(value)

    def load(self, lanes: int | None, mask: Value | None = None, gap: Index | None = None) -> Value:
        """Lanes outside the mask are not read, and are zero. With a gap, lanes are so many elements apart."""
        zeros = constant(0, self._raw_dtype, lanes)
        address = builder().bitcast(self.address, zeros.ref.type.as_pointer())
        if gap is not None:
            name = f"llvm.masked.gather.{type_suffix(zeros)}.v{lanes}p0"
            raw = call(name, zeros.ref.type, *self._apart(zeros, mask, gap), zeros.ref)
        elif mask is None:
            raw = builder().load(address, align=1)
        else:
            name = f"llvm.masked.load.{type_suffix(zeros)}.p0"
            raw = call(name, zeros.ref.type, address, constant(1, I32).ref, mask.ref, zeros.ref)
        bits = Value(raw, zeros.dtype)
        return widen(bits, self.dtype) if self.dtype in (F16, BF16) else bits

    def store(self, operand: Operand, mask: Value | None = None, gap: Index | None = None) -> None:
        value = as_value(operand)
        raw = narrow(value.to(F32), self.dtype) if self.dtype in (F16, BF16) else value.to(self._raw_dtype)
        address = builder().bitcast(self.address, raw.ref.type.as_pointer())
        if gap is not None:
            name = f"llvm.masked.scatter.{type_suffix(raw)}.v{raw.lanes}p0"
            call(name, ir.VoidType(), raw.ref, *self._apart(raw, mask, gap))
        elif mask is None:
            builder().store(raw.ref, address, align=1)
        else:
            name = f"llvm.masked.store.{type_suffix(raw)}.p0"
            call(name, ir.VoidType(), raw.ref, address, constant(1, I32).ref, mask.ref)

    def prefetch(self, nbytes: int, level: int = 1) -> None:
        """Into that level of cache."""
        read, keep, data = (constant(flag, I32).ref for flag in (0, 4 - level, 1))
        for offset in range(0, nbytes, CACHE_LINE):
            call("llvm.prefetch.p0", ir.VoidType(), (self.view(I8) + offset).address, read, keep, data)

    def _apart(self, like: Value, mask: Value | None, gap: Index) -> list[ir.Value]:
        """The addresses, alignment and mask of a gather or a scatter."""
        lanes = like.lanes or 1
        addresses = vector(range(lanes)).to(I64) * (gap * self.dtype.itemsize) + self.number
        pointers = builder().inttoptr(addresses.ref, ir.VectorType(llvm_type(like.dtype).as_pointer(), lanes))
        return [pointers, constant(1, I32).ref, (constant(True, BOOL, lanes) if mask is None else mask).ref]

    @property
    def _raw_dtype(self) -> torch.dtype:
        return {F16: I16, BF16: I16, torch.uint8: I8}.get(self.dtype, self.dtype)


def local(dtype: torch.dtype, *shape: int) -> Pointer:
    """An uninitialized array on the stack."""
    return Pointer(stack_slot(llvm_type(I8), prod(shape) * dtype.itemsize), dtype, prod(shape[1:]))


def sweep(count: Index, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Cover `count` elements with vectors: each offset, and a mask for the last vector if it is partial."""
    whole = as_value(count) // lanes * lanes
    for offset in loop(0, whole, lanes):
        yield offset, None
    with when(whole < count):
        yield whole, vector(range(lanes)) < count - whole


def widen(bits: Value, dtype: torch.dtype) -> Value:
    if dtype == BF16:
        return (bits.to(I32) << 16).view(F32)
    if not target().is_portable:
        return bits.view(F16).to(F32)
    # Without F16C, LLVM would call a library function that the process may not have.
    magnitude = (bits.to(I32) & 0x7FFF) << 13
    finite = (magnitude.view(F32) * 2.0**112).view(I32)
    return (select(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, finite) | (bits.to(I32) >> 15) << 31).view(F32)


def nearest_bfloat16(x: Value) -> Value:
    """Its bits are the high halves. Not for NaN."""
    return x.view(I32) + 0x7FFF + (x.view(I32) >> 16 & 1)


def narrow(x: Value, dtype: torch.dtype) -> Value:
    """The bits of the nearest half-precision float, with ties to even."""
    bits = x.view(I32)
    if dtype == BF16:
        rounded = select(x.equals(x), nearest_bfloat16(x), 0x7FC00000)
        return rounded.view(I16).shuffle(range(1, 2 * x.lanes, 2)) if x.lanes else (rounded >> 16).to(I16)
    if not target().is_portable:
        return x.to(F16).view(I16)
    size = abs(x)
    normal = (size.view(I32) - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    subnormal = (size + 0.5).view(I32) - (126 << 23)  # beside 0.5, a float32 ulp is a float16 subnormal's
    finite = select(size < 2.0**-14, subnormal, normal)
    return (select(size < 65536.0, finite, select(x.equals(x), 0x7C00, 0x7E00).to(I32)) | bits >> 16 & 0x8000).to(I16)

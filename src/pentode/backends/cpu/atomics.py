"""Counters that threads share, and waiting for one."""

import ctypes
import os
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from pentode.backends.cpu.ir import I32, I64, Value, Variable, builder, call, constant, repeat_while, target, when
from pentode.backends.cpu.pointer import Pointer

_SPINS_BEFORE_YIELDING = 2000
_SPINS_BEFORE_NAPPING = 2**16
_NAP_MICROSECONDS = 100
_YIELD_HINT = 1


def peek(counter: Pointer) -> Value:
    return Value(builder().load_atomic(_word(counter), "acquire", 8), I64)


def increment(counter: Pointer, amount: Value | None = None) -> Value:
    """Returns the count before."""
    amount = constant(1, I64) if amount is None else amount
    return Value(builder().atomic_rmw("add", _word(counter), amount.ref, "acq_rel"), I64)


def raise_to(place: Pointer, value: Value) -> None:
    """place[0] = max(place[0], value), for integers."""
    builder().atomic_rmw("max", builder().bitcast(place.address, value.ref.type.as_pointer()), value.ref, "monotonic")


def exchange(counter: Pointer, count: Value) -> Value:
    return Value(builder().atomic_rmw("xchg", _word(counter), count.ref, "acq_rel"), I64)


def wait_for(counter: Pointer, count: Value, rests: Pointer) -> None:
    """Until it has reached the count. `rests` is `ways_to_rest()`."""
    spins, void = Variable(0), ir.VoidType()
    with repeat_while(lambda: peek(counter) < count):
        spins.value += 1
        if target().is_arm:
            call("llvm.aarch64.hint", void, constant(_YIELD_HINT, I32).ref)
        elif not target().is_portable:
            call("llvm.x86.sse2.pause", void)
        # The thread that we wait for may need this very core.
        with when((spins.value > _SPINS_BEFORE_YIELDING) & (rests[0] > 0)):
            call_address(rests[0])
            with when(spins.value > _SPINS_BEFORE_NAPPING):
                call_address(rests[1], constant(_NAP_MICROSECONDS, I32).ref)


def call_address(function: Value, *arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder().call(builder().inttoptr(function.ref, kind.as_pointer()), arguments)


@cache
def ways_to_rest() -> Tensor:
    """The addresses of the functions that yield and that sleep, or zeros."""
    functions = [ctypes.CDLL(None).sched_yield, ctypes.CDLL(None).usleep] if os.name == "posix" else []
    return torch.tensor([ctypes.cast(f, ctypes.c_void_p).value for f in functions] or [0, 0], device="cpu")


def _word(counter: Pointer) -> Any:
    return builder().bitcast(counter.address, ir.IntType(64).as_pointer())

"""From a kernel and its arguments to machine code.

As in Triton, a call specializes the kernel. Tensors become `Pointer`s and numbers annotated `Value` are passed at run
time; dtypes and every other argument are compiled in. Sizes that depend on the input must therefore be `Value`s.
"""

import ctypes
import inspect
import struct
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite
import torch
from llvmlite import binding as llvm
from llvmlite import ir
from torch import Tensor

from pentode.backends.cache import cached, compiler_lock
from pentode.backends.cpu.fetching import fetching
from pentode.backends.cpu.ir import F32, I8, I64, Value, emit_into, llvm_type
from pentode.backends.cpu.isa import Isa, runnable
from pentode.backends.cpu.pointer import Pointer

# Every kernel is a C function of its argument words and a `Chunk`. Callers may leave off what a kernel does not read.
_ADDRESS = llvm_type(I8).as_pointer()
_ENTRY_TYPE = ir.FunctionType(ir.VoidType(), [_ADDRESS, llvm_type(I64), _ADDRESS, llvm_type(I64)])


@dataclass(frozen=True)
class Chunk:
    """A kernel's first parameter: which part of the task to do."""

    index: Value
    scratch: Pointer  # the thread's
    turn: Value  # how many of its neighbours the thread has just done


@dataclass(frozen=True)
class _RunTime:
    dtype: torch.dtype
    is_pointer: bool


_INTEGER, _FLOAT = _RunTime(I64, is_pointer=False), _RunTime(F32, is_pointer=False)


@dataclass(frozen=True)
class Variant:
    """A kernel with its compile-time arguments."""

    function: Callable[..., None]
    signature: tuple[tuple[str, Hashable], ...]

    def emit(self, isa: Isa) -> str:
        module = ir.Module()
        function = ir.Function(module, _ENTRY_TYPE, self.function.__name__)
        function.attributes.add("nounwind")
        with emit_into(function, isa):
            words, used = Pointer(function.args[0], I64), 0
            arguments: dict[str, object] = dict(self.signature)
            for name, kind in self.signature:
                if isinstance(kind, _RunTime):
                    word, used = words + used, used + 1 + kind.is_pointer
                    pointer = kind.is_pointer
                    arguments[name] = Pointer.at(word[0], kind.dtype, word[1]) if pointer else word.view(kind.dtype)[0]
            _, index, scratch, turn = function.args
            self.function(Chunk(Value(index, I64), Pointer(scratch, I8), Value(turn, I64)), **arguments)
        return str(module)


@dataclass(frozen=True)
class Task:
    """One call of a kernel, in chunks that any thread may take in any order."""

    variant: Variant
    words: list[int]
    tensors: dict[int, Tensor]  # by the word that holds each one's address, which would not keep it alive
    chunks: int
    scratch_bytes: int
    multiply_adds: int
    feeds_next: bool = False  # each chunk of the next task needs only the same chunk of this, and follows it at once

    def packed_words(self) -> ctypes.Array[ctypes.c_int64]:
        """A copy, as the kernel's first argument."""
        return (ctypes.c_int64 * len(self.words))(*self.words)


class Kernel:
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters
        self._numbers = {name for name, parameter in parameters.items() if parameter.annotation is Value}

    def task(self, chunks: int, *, scratch_bytes: int = 0, multiply_adds: int = 0, **arguments: Any) -> Task:
        signature: list[tuple[str, Hashable]] = []
        words: list[int] = []
        tensors = {}
        for name, argument in arguments.items():
            kind = argument
            if isinstance(argument, Tensor):
                kind = _RunTime(argument.dtype, is_pointer=True)
                tensors[len(words)] = argument
                words += argument.data_ptr(), argument.stride(0)
            elif name in self._numbers:
                kind = _FLOAT if isinstance(argument, float) else _INTEGER
                words.append(struct.unpack("q", struct.pack("f4x", argument))[0] if kind is _FLOAT else argument)
            signature.append((name, kind))
        return Task(Variant(self._function, tuple(signature)), words, tensors, chunks, scratch_bytes, multiply_adds)


kernel = Kernel

_loaded: dict[tuple[Variant, Isa], tuple[int, object]] = {}


def address_of(variant: Variant, isa: Isa) -> int:
    if (variant, isa) not in _loaded:
        with compiler_lock:
            if (variant, isa) not in _loaded:
                _loaded[variant, isa] = _load(variant, isa)
    return _loaded[variant, isa][0]


def assembly(variant: Variant, isa: Isa) -> str:
    """For reading, and for checking an instruction set that this processor lacks."""
    with compiler_lock:
        return str(_machine(isa).emit_assembly(_optimized(variant, isa)))


def _load(variant: Variant, isa: Isa) -> tuple[int, object]:
    name = variant.function.__name__
    key = repr((variant.signature, isa, fetching(isa), llvmlite.__version__, llvm.get_process_triple()))
    code = cached(f"cpu-{name}", key, lambda: _machine(isa).emit_object(_optimized(variant, isa)))
    # An engine of its own keeps the variants' names apart. It takes over the machine that it is given.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine.__wrapped__(isa))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(name), engine


def _optimized(variant: Variant, isa: Isa) -> Any:
    machine, module = _machine(isa), llvm.parse_assembly(variant.emit(isa), llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels are vectorised and unrolled as written; more of either only costs compile time.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


@cache
def _machine(isa: Isa) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = llvm.get_process_triple()
    if isa not in runnable():  # it is only to be read
        triple = f"{'aarch64' if isa.is_arm else 'x86_64'}-unknown-linux-gnu"
    tuning = ["fast-dpwssd"] if isa.has_vnni else []  # or LLVM splits that instruction in two
    features = ",".join(f"+{feature}" for feature in (*isa.features, *tuning))
    return llvm.Target.from_triple(triple).create_target_machine(features=features, opt=3, jit=True)

"""A processor's peak arithmetic: multiply-adds that never wait for memory."""

from pathlib import Path

import torch

from pentode.backends.cpu import amx
from pentode.backends.cpu.ir import BF16, F32, I8, I16, I32, Value, Variable, call, loop, target
from pentode.backends.cpu.isa import Isa, chosen
from pentode.backends.cpu.jit import Chunk, Task, kernel
from pentode.backends.cpu.maths import fma
from pentode.backends.cpu.pointer import Pointer
from pentode.backends.cpu.threads import Schedule
from pentode.bench.timing import seconds_of
from pentode.core.sizes import ceil_div

_STEPS = 2**15
_CHUNKS_PER_THREAD = 16
_RUNS = 200  # of about a millisecond, so that some fall between a busy machine's other work


def peak_rate(on_bytes: bool) -> float:
    """Operations each second on all threads, with float32 factors or 8-bit ones."""
    isa = chosen()
    chunks, chains = _CHUNKS_PER_THREAD * torch.get_num_threads(), _chains(isa)
    seeds, out = torch.full((chunks + chains, isa.lanes), -2.0).view(I32 if on_bytes else F32).split([chains, chunks])
    task = multiply_adds.task(chunks, seeds=seeds, out=out, steps=_STEPS, source=_source())
    per_lane = (2 if isa.is_portable else 4) if on_bytes else 1
    return 2 * per_lane * isa.lanes * chains * _STEPS * _chunks_each_second(task)


def amx_peak_rate() -> float:
    """The same on the matrix units, with bfloat16 factors."""
    chunks, steps = _CHUNKS_PER_THREAD * torch.get_num_threads(), ceil_div(_STEPS, 8)
    operand, out = torch.ones(amx.SIDE**2, dtype=BF16), torch.empty(chunks * amx.SIDE, amx.SIDE)
    task = multiply_squares.task(chunks, operand=operand, out=out, steps=steps, source=_source())
    return 2 * amx.SIDE**3 * steps * _chunks_each_second(task)


def _chunks_each_second(task: Task) -> float:
    run = Schedule([task], chosen(), torch.get_num_threads()).run
    return task.chunks / min(seconds_of(run) for _ in range(_RUNS))


def _source() -> bytes:
    """The kernel cache knows only the backends' source, so this file's is made part of the key."""
    return Path(__file__).read_bytes()


@kernel
def multiply_squares(chunk: Chunk, operand: Pointer, out: Pointer, steps: Value, source: bytes) -> None:
    with amx.configured():
        amx.clear()
        for _ in loop(0, steps):
            amx.accumulate(operand, operand)
        amx.store(out.row(chunk.index * amx.SIDE))


@kernel
def multiply_adds(chunk: Chunk, seeds: Pointer, out: Pointer, steps: Value, source: bytes) -> None:
    chains = [Variable(seeds.row(index).load(target().lanes)) for index in range(_chains(target()))]
    factor = chains[0].value
    for _ in loop(0, steps):
        for chain in chains:
            chain.value = _multiply_add(chain.value, factor)
    out.row(chunk.index).store(sum((chain.value for chain in chains), factor))


def _chains(isa: Isa) -> int:
    """Enough to hide a multiplier's latency, with registers to spare."""
    return isa.registers * 3 // 4


def _multiply_add(total: Value, factor: Value) -> Value:
    """By the quickest instructions. The total is a factor too, so that LLVM can move nothing out of the loop."""
    if total.dtype == F32:
        return fma(total, factor, total)  # with seeds of -2, it only changes its sign
    features, halves = target().features, total.view(I16)
    as_bytes = total.view(I8).ref, factor.view(I8).ref
    if "avx512vnni" in features:
        return Value(call("llvm.x86.avx512.vpdpbusd.512", total.ref.type, total.ref, total.ref, factor.ref), I32)
    if "dotprod" in features:
        return Value(call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.ref.type, total.ref, *as_bytes), I32)
    if target().is_portable:
        return (halves * halves + factor.view(I16)).view(I32)
    pairs = "llvm.x86.avx512.pmaddubs.w.512" if "avx512bw" in features else "llvm.x86.avx2.pmadd.ub.sw"
    return (halves + Value(call(pairs, halves.ref.type, *as_bytes), I16)).view(I32)

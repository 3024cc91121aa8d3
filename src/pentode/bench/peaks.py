"""A processor's peak arithmetic: chains of multiply-adds that never leave the registers."""

from pathlib import Path

import torch

from pentode.backends.cpu.ir import F32, I8, I16, I32, Value, Variable, call, loop, target
from pentode.backends.cpu.isa import Isa, chosen
from pentode.backends.cpu.jit import Chunk, kernel
from pentode.backends.cpu.maths import fma
from pentode.backends.cpu.pointer import Pointer
from pentode.backends.cpu.threads import Schedule
from pentode.bench.timing import seconds_of

_STEPS = 2**15
_CHUNKS_PER_THREAD = 16
_RUNS = 200  # of about a millisecond, so that some fall between a busy machine's other work


def peak_rate(on_bytes: bool) -> float:
    """Operations each second on all threads, with float32 factors or 8-bit ones."""
    isa, threads = chosen(), torch.get_num_threads()
    chunks, chains = _CHUNKS_PER_THREAD * threads, _chains(isa)
    seeds, out = torch.full((chunks + chains, isa.lanes), -2.0).view(I32 if on_bytes else F32).split([chains, chunks])
    # The kernel cache knows only the backends' source, so this file's is made part of the key.
    task = multiply_adds.task(chunks, seeds=seeds, out=out, steps=_STEPS, source=Path(__file__).read_bytes())
    per_lane = (2 if isa.is_portable else 4) if on_bytes else 1
    run = Schedule([task], isa, threads).run
    return 2 * per_lane * isa.lanes * chains * _STEPS * chunks / min(seconds_of(run) for _ in range(_RUNS))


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

"""A processor's peak arithmetic: chains of multiply-adds that never leave the registers."""

from pathlib import Path

import torch

from pentode.backends.cpu.ir import F32, I8, I16, I32, Value, Variable, call, loop, target
from pentode.backends.cpu.isa import Isa
from pentode.backends.cpu.jit import Chunk, kernel
from pentode.backends.cpu.maths import fma
from pentode.backends.cpu.pointer import Pointer
from pentode.backends.cpu.threads import Schedule
from pentode.bench.timing import Runner

_CHAINS = 12  # enough to hide a multiplier's latency, and few enough for 16 registers
_STEPS = 2**15
_CHUNKS_PER_THREAD = 32


def peak_probe(isa: Isa, on_bytes: bool) -> tuple[Runner, int]:
    """A runner on all threads, and the operations that it does."""
    threads = torch.get_num_threads()
    chunks = _CHUNKS_PER_THREAD * threads
    values = torch.full((chunks + _CHAINS, isa.lanes), 0.5).view(I32 if on_bytes else F32)
    # The kernel cache knows only the backends' source, so this file's is made part of the key.
    source = Path(__file__).read_bytes()
    task = multiply_adds.task(chunks, seeds=values[chunks:], out=values[:chunks], steps=_STEPS, source=source)
    per_lane = (2 if isa.is_portable else 4) if on_bytes else 1
    return Schedule([task], isa, threads).run, 2 * per_lane * isa.lanes * _CHAINS * _STEPS * chunks


@kernel
def multiply_adds(chunk: Chunk, seeds: Pointer, out: Pointer, steps: Value, source: bytes) -> None:
    chains = [Variable(seeds.row(index).load(target().lanes)) for index in range(_CHAINS)]
    factor = chains[0].value
    for _ in loop(0, steps):
        for chain in chains:
            chain.value = _multiply_add(chain.value, factor)
    out.row(chunk.index).store(sum((chain.value for chain in chains), factor))


def _multiply_add(total: Value, factor: Value) -> Value:
    """With the instructions that the products' tiles use. The total is a factor too, so nothing leaves the loop."""
    if total.dtype == F32:
        return fma(total, factor, factor)
    if target().has_vnni:
        return Value(call("llvm.x86.avx512.vpdpbusd.512", total.ref.type, total.ref, total.ref, factor.ref), I32)
    halves = total.view(I16)
    if target().is_portable:
        return (halves * halves + factor.view(I16)).view(I32)
    pairs = call("llvm.x86.avx2.pmadd.ub.sw", halves.ref.type, total.view(I8).ref, factor.view(I8).ref)
    return (halves + Value(pairs, I16)).view(I32)

"""Tile a formula's loops for the GPU, and launch them. A list's entries go in a table, which each call uploads."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pentode.backends.layout import jobs_of
from pentode.backends.loops import SCRATCH, Entry, Job, Loop, Pass, Runner, Tile, View, plan_passes
from pentode.backends.tape import active
from pentode.backends.triton.launch import Launch, Scratch
from pentode.backends.triton.loop_source import WARPS, LoopKernel
from pentode.backends.triton.row_tiles import cluster_size, row_tiling
from pentode.backends.triton.tile_source import are_aligned, has_aligned_rows, vector_length
from pentode.core.sizes import next_power_of_two
from pentode.ir.plan import Apply

_Launch = Callable[[Sequence[int], Sequence[float]], None]  # of a call's addresses and numbers


class Device(Protocol):
    device: torch.device
    largest_cluster: int

    def launcher(self, kernel: LoopKernel) -> Callable[[int, Sequence[float]], None]:
        """A function that queues so many programs, given the values of the kernel's parameters."""

    def upload(self, words: np.ndarray) -> Tensor:
        """Queue a copy to the device."""


def compile_jobs(jobs: Sequence[Job], device: Device) -> Runner:
    passes, scratch_bytes = plan_passes(jobs, _tiling)
    if len(jobs) > 1:
        launches = [_table_launcher(one, device) for one in passes]
    else:
        launches = []
        for one in passes:
            for entry in one.entries:
                kernel = _kernel_of(one, entry, device.largest_cluster)
                launches.append(_launcher(kernel, entry, scratch_bytes, device))
                scratch_bytes += entry.tiles * kernel.row_writer.exchange_bytes if kernel.cluster > 1 else 0

    def run(tensors: Sequence[Tensor], addresses: Sequence[int], numbers: Sequence[float]) -> None:
        if scratch_bytes:
            scratch = torch.empty(scratch_bytes, dtype=torch.int8, device=device.device)
            tensors, addresses = [*tensors, scratch], [*addresses, 0, scratch.data_ptr()]
        else:
            addresses = [*addresses, 0, 0]
        if active.recording is not None:
            active.recording.hold(tensors)
        for launch in launches:
            launch(addresses, numbers)

    return run


def apply_launches(step: Apply, scratch: Scratch) -> list[Launch]:
    passes, scratch_bytes = plan_passes(jobs_of(step), _tiling)
    tensors = *step.tensors, scratch("partials", torch.int8, scratch_bytes)
    addresses, launches = [*(x.data_ptr() for x in step.tensors), 0, tensors[-1].data_ptr()], []
    for one in passes:
        for entry in one.entries:
            kernel, own = _kernel_of(one, entry, 1), [addresses[view.slot] + view.offset for view in entry.views]
            if kernel.is_aligned and not are_aligned(own, one.loop):
                kernel = replace(kernel, is_aligned=False)
            arguments = dict(zip(kernel.parameters, entry.words + own, strict=True))
            launches.append(Launch(kernel.function, (entry.tiles,), arguments, kernel.warps, 1, True, tensors))
    return launches


def kernels_of(jobs: Sequence[Job], largest_cluster: int = 1) -> list[LoopKernel]:
    """For tensors at aligned addresses."""
    passes, _ = plan_passes(jobs, _tiling)
    if len(jobs) > 1:
        return list(dict.fromkeys(LoopKernel(one.loop, one.tile, is_tabled=True) for one in passes))
    return list(dict.fromkeys(_kernel_of(one, entry, largest_cluster) for one in passes for entry in one.entries))


def source_of(jobs: Sequence[Job]) -> str:
    return "\n\n".join(kernel.source for kernel in kernels_of(jobs))


def _kernel_of(one: Pass, entry: Entry, largest_cluster: int) -> LoopKernel:
    if (loop := one.loop).formula.axis is None:
        return LoopKernel(loop, one.tile, False)
    is_aligned, columns = has_aligned_rows(loop, entry), entry.words[loop.rank - 1]
    cluster = cluster_size(loop, entry.tiles, columns, is_aligned, largest_cluster) if loop.has_rows else 1
    return LoopKernel(loop, one.tile, False, is_aligned, cluster)


def _launcher(kernel: LoopKernel, entry: Entry, exchange_offset: int, device: Device) -> _Launch:
    queue, programs, places = device.launcher(kernel), entry.tiles * kernel.cluster, [i for _, i in kernel.loop.numbers]
    views = entry.views + [View(SCRATCH, (), exchange_offset)] * (kernel.cluster > 1)

    def launch(addresses: Sequence[int], numbers: Sequence[float]) -> None:
        own, chosen = [addresses[view.slot] + view.offset for view in views], queue
        if kernel.is_aligned and not are_aligned(own, kernel.loop):
            chosen = device.launcher(replace(kernel, is_aligned=False))
        chosen(programs, entry.words + own + [numbers[place] for place in places])

    return launch


def _table_launcher(one: Pass, device: Device) -> _Launch:
    queue, places = device.launcher(LoopKernel(one.loop, one.tile, True)), [place for _, place in one.loop.numbers]
    ends = one.ends
    rows = [
        [end - e.tiles, *e.words, *(view.offset for view in e.views)] for end, e in zip(ends, one.entries, strict=True)
    ]
    blank, slots = np.array(rows, np.int64), np.array([[view.slot for view in entry.views] for entry in one.entries])

    def launch_all(addresses: Sequence[int], numbers: Sequence[float]) -> None:
        words = blank.copy()
        words[:, -slots.shape[1] :] += np.frombuffer(struct.pack(f"{len(addresses)}q", *addresses), np.int64)[slots]
        table = device.upload(words)
        queue(ends[-1], [table.data_ptr(), len(words), *(numbers[place] for place in places)])

    return launch_all


def _tiling(loop: Loop, sizes: tuple[int, ...]) -> Tile:
    """As measured on an H100. Plain work is quickest with one access of each tensor for each thread."""
    if loop.has_rows:
        return row_tiling(loop, sizes)
    sums = [access for access in loop.outputs if any(access.summed)]
    elements, widest = 32 * WARPS * vector_length(loop), 32 * vector_length(loop)
    if len(sums) == len(loop.outputs) and not any(x.operands for x in loop.formula.values):
        elements, widest = (8192, 16) if sums[0].by_column else (4096, 2048)  # partials: one pass finishes most
    elif any(access.by_column for access in sums):
        elements, widest = 4096, widest // 2  # tall, for fewer partials
    elif any(x.by_column and not (x.by_row or x.is_position) for x in loop.inputs) and loop.rank > 1:
        elements = 4096  # what is computed for a column serves many rows
    elif sums or any(access.by_row and not access.by_column for access in loop.inputs):
        elements, widest = (2048, 256 if sizes[-1] % 1024 else 1024) if loop.rank > 1 else (4096, 4096)
    if loop.rank == 1:
        return Tile(1, elements)
    if any(access.is_transposed for access in loop.tensors):
        return Tile(64, 64)
    columns = min(max(next_power_of_two(sizes[-1]), 2), widest)
    # Few rows make a tile wider, in steps of 4 so that there are few shapes to compile.
    while elements // columns >= max(4 * sizes[-2], 8) and columns < sizes[-1]:
        columns *= 4
    return Tile(elements // columns, columns)

"""The CPU backend: vector kernels emitted as LLVM IR, with a whole plan run in one parallel region."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from math import prod
from typing import assert_never

import torch
from torch import Tensor

from pentode.backends.base import DraftingBackend, Program, columns_of
from pentode.backends.cpu import amx_linear, memory
from pentode.backends.cpu import isa as instruction_sets
from pentode.backends.cpu.advance import advance_beams_task, advance_task
from pentode.backends.cpu.attention import attend_batch_task, attend_task
from pentode.backends.cpu.block_matmul import block_matmul_tasks
from pentode.backends.cpu.blocks import decode_task, encode_task
from pentode.backends.cpu.decode_attention import decode_attention_task
from pentode.backends.cpu.dense_bias import dense_bias_task
from pentode.backends.cpu.drafts import accept_task, draft_task
from pentode.backends.cpu.few_queries import attend_few_task, has_few_queries
from pentode.backends.cpu.formulas import apply_tasks, compile_jobs
from pentode.backends.cpu.group_maxima import group_maxima_task
from pentode.backends.cpu.integer_tiles import WordTile, integer_tile
from pentode.backends.cpu.jit import Task, address_of
from pentode.backends.cpu.linear import linear_tasks, record_copies, records_shape
from pentode.backends.cpu.lookup import embed_task, expand_task
from pentode.backends.cpu.norm import norm_arguments, normalize_task
from pentode.backends.cpu.panels import PackedPanels, StoredPanels, panels_of
from pentode.backends.cpu.pools import pool
from pentode.backends.cpu.quota import thread_count
from pentode.backends.cpu.rearrange import rearrange_task
from pentode.backends.cpu.sample import sample_task
from pentode.backends.cpu.screening import rescoring_tasks
from pentode.backends.cpu.store_kv import store_kv_task
from pentode.backends.cpu.team import keeping_threads
from pentode.backends.cpu.threads import Schedule
from pentode.backends.cpu.tiles import FloatTile, Tile
from pentode.backends.loops import Job, Runner
from pentode.backends.prepared import Prepared, PreparedCalls
from pentode.backends.twin.attention import differentiate
from pentode.backends.work import (
    Attention,
    AttentionBackward,
    BlockMatmul,
    Decoding,
    DenseBias,
    Encoding,
    Expansion,
    MatrixWork,
    PackedMatmul,
    Work,
)
from pentode.core.sizes import ceil_div
from pentode.formats import Q4_0, BlockFormat, Format
from pentode.ir import plan as steps
from pentode.ir.drafts import Accept, Draft, DraftStep

_SMALL_BYTES = 4096


class CpuBackend(DraftingBackend):
    device = torch.device("cpu")
    screens = tunes_any_fine_input = True
    most_forks = 6  # with 8 rows a matmul no longer streams its weights, and with 12 AMX changes its sums

    def __init__(self, isa: instruction_sets.Isa | None = None) -> None:
        self.isa = isa or instruction_sets.chosen()
        self._arena, self._calls = memory.Arena(), PreparedCalls()
        self._matmuls_loaded: set[Hashable] = set()
        thread_count()  # now, so that PyTorch's share of loading a model keeps to the quota too

    def compile(self, plan: Sequence[steps.Step | DraftStep]) -> Program:
        def schedule_for(threads: int) -> Schedule:
            return Schedule(self.lower(plan, threads), self.isa, threads)

        schedule = schedule_for(thread_count())

        def run() -> None:
            nonlocal schedule
            if schedule.threads != thread_count():
                schedule = schedule_for(thread_count())
            schedule.run()

        return run

    def stepping(self) -> AbstractContextManager[None]:
        return keeping_threads(self.isa)

    def compile_formula(self, jobs: Sequence[Job], numbers: int, tensors: int) -> Runner:
        return compile_jobs(jobs, numbers, tensors, self.isa)

    def perform(self, work: Work) -> None:
        match work:
            # Lowered at each call, since a decoder's keys grow and no layout would recur.
            case Attention():
                self._run(attend_few_task(work) if has_few_queries(work, self.isa) else attend_batch_task(work))
            case DenseBias():
                self._run(dense_bias_task(work, thread_count()))
            case AttentionBackward():
                differentiate(*work)
            case _:
                self._calls(self._prepare, work, thread_count())

    def group_maxima(self, x: Tensor, groups: int) -> Tensor:
        if x.stride(2) != 1:
            return super().group_maxima(x, groups)
        out = torch.zeros(len(x), groups, dtype=torch.float32, device="cpu")
        self._run(group_maxima_task(x, out, thread_count()))
        return out

    def lower(self, plan: Sequence[steps.Step | DraftStep], threads: int) -> list[Task]:
        # Steps run one after another, so all matmuls share one buffer for their activations.
        shapes = [self._records_shape(step, threads) for step in plan if isinstance(step, steps.Linear)]
        records = self.empty(max(map(prod, shapes), default=0), dtype=torch.int8)
        return [task for step in plan for task in self._tasks(step, records, threads)]

    def route(self, step: type) -> str:
        return f"LLVM {self.isa.name}"

    def describe(self) -> dict[str, str]:
        available = ", ".join(isa.name for isa in instruction_sets.runnable())
        return {
            "instruction set": f"{self.isa.name} (available: {available})",
            "threads": f"{thread_count()}, on {pool().name}",
        }

    def lay_out(self, canonical: Tensor, stored_as: Format) -> steps.Matrix:
        return self.lay_out_slabs([canonical], len(canonical), stored_as)

    def lay_out_slabs(self, slabs: Iterable[Tensor], rows: int, stored_as: Format) -> steps.Matrix:
        """Each goes straight to its panels, so the matrix is never in memory twice."""
        panels, first = self._panels(stored_as), 0
        for slab in slabs:
            if first == 0:
                columns = columns_of(slab, stored_as)
                data = self._arena.zeros(ceil_div(rows, panels.rows), panels.panel_bytes(columns))
            own = data[first // panels.rows : ceil_div(first + len(slab), panels.rows)]
            part = steps.Matrix(len(slab), columns, stored_as, own)
            self._run(rearrange_task(part, panels, slab.contiguous(), into_panels=True))
            first += len(slab)
        return steps.Matrix(rows, columns, stored_as, data)

    def canonical(self, matrix: steps.Matrix) -> Tensor:
        if isinstance(matrix.format, BlockFormat):
            out = self.result((matrix.rows, matrix.format.bytes_for(matrix.columns)), torch.uint8)
        else:
            out = self.result((matrix.rows, matrix.columns), matrix.format)
        self._run(rearrange_task(matrix, self._panels(matrix.format), out, into_panels=False))
        return out

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def cache_dtype(self, dtype: torch.dtype, quantized: bool) -> torch.dtype:
        # Beside packed weights, float32 keys and values would be a large share of what a step reads.
        return torch.float16 if quantized and dtype == torch.float32 and not self.isa.is_portable else dtype

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return memory.empty(shape, dtype)

    def result(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return memory.result(shape, dtype)

    def allocator(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
        nbytes, allocate = prod(shape) * dtype.itemsize, super().allocator(shape, strides, dtype)
        if memory.is_large(nbytes):
            return partial(memory.large_result, shape, strides, dtype)
        # PyTorch parses one tensor quicker than a layout, and for a small result that is most of the call.
        return partial(torch.empty_like, allocate()) if 0 < nbytes <= _SMALL_BYTES else allocate

    def _tasks(self, step: steps.Step | DraftStep, records: Tensor, threads: int) -> list[Task]:
        match step:
            case steps.Embed():
                return [embed_task(step, self._panels(step.table.format))]
            case steps.Normalize():
                return [normalize_task(step)]
            case steps.Apply():
                return apply_tasks(step, self.isa)
            case steps.Linear(screen=steps.Screen() as screen):
                return self._screened_tasks(step, screen, threads)
            case steps.Linear():
                return self._linear_tasks(step, records, threads)
            case steps.Attend():
                return [attend_task(step, self.isa)]
            case steps.StoreKV():
                return [store_kv_task(step)]
            case steps.DecodeAttention():
                return [decode_attention_task(step, threads)]
            case steps.Sample():
                return [sample_task(step)]
            case steps.Advance():
                return [advance_task(step)]
            case steps.AdvanceBeams():
                return [advance_beams_task(step)]
            case Draft():
                return [draft_task(step)]
            case Accept():
                return [accept_task(step)]
        assert_never(step)

    def _prepare(self, work: MatrixWork, threads: int) -> Prepared:
        tasks = self._work_tasks(work, threads)
        return Prepared([x for task in tasks for x in task.tensors.values()], Schedule(tasks, self.isa, threads).run_at)

    def _work_tasks(self, work: MatrixWork, threads: int) -> list[Task]:
        match work:
            case Encoding():
                return [encode_task(work)]
            case Decoding():
                return [decode_task(work, threads)]
            case BlockMatmul():
                return block_matmul_tasks(work, integer_tile(PackedPanels(self.isa.lanes, Q4_0), self.isa), threads)
            case PackedMatmul():
                records = work.x.new_empty(prod(self._records_shape(work.step, threads)), dtype=torch.int8)
                return self._tasks(work.step, records, threads)
            case Expansion():
                return [expand_task(work, self._panels(work.format))]
        assert_never(work)

    def _linear_tasks(self, step: steps.Linear, records: Tensor, threads: int) -> list[Task]:
        shape = self._records_shape(step, threads)
        records = records[: prod(shape)].view(shape)
        in_registers = partial(linear_tasks, step, self._tile(step), records, threads)
        if not (self.isa.has_amx and amx_linear.accepts(step)):
            return in_registers()
        on_amx = partial(amx_linear.amx_tasks, step, self._panels(step.weight.format), records, threads)
        # Both ways are compiled at once, so that another number of rows compiles nothing.
        optional = *norm_arguments(step.norm).values(), step.bias, step.normed
        dtypes = (getattr(x, "dtype", None) for x in (step.x, step.out, *optional))
        if (kind := (step.weight.format, step.epilogue, step.fine_input, *dtypes)) not in self._matmuls_loaded:
            for task in *in_registers(), *on_amx():
                address_of(task.variant, self.isa)
            self._matmuls_loaded.add(kind)
        return on_amx() if self._takes_amx(step) else in_registers()

    def _screened_tasks(self, step: steps.Linear, screen: steps.Screen, threads: int) -> list[Task]:
        exact, scores = replace(step, screen=None), step.out if screen.is_for_all else self.empty(*step.out.shape)
        coarse = replace(exact, weight=screen.coarse, out=scores, norm=screen.norm, fine_input=False, normed=None)
        matmuls = self.lower([coarse] if screen.is_for_all else [coarse, exact], threads)
        return matmuls + rescoring_tasks(step, screen, scores, self._tile(exact), threads)

    def _takes_amx(self, step: steps.Linear) -> bool:
        return self.isa.has_amx and amx_linear.accepts(step) and len(step.x) >= amx_linear.FEWEST_ROWS

    def _records_shape(self, step: steps.Linear, threads: int) -> tuple[int, int]:
        rows = len(step.x)
        if self._takes_amx(step):
            return amx_linear.bands_shape(*step.x.shape)
        return records_shape(rows * record_copies(rows, threads), step.weight.columns, self._tile(step))

    def _panels(self, stored_as: Format) -> StoredPanels:
        return panels_of(stored_as, self.isa.lanes)

    def _tile(self, step: steps.Linear) -> Tile:
        panels = self._panels(step.weight.format)
        if isinstance(panels, PackedPanels) and step.weight.has_integer_codes:
            if not step.fine_input:
                return integer_tile(panels, self.isa)
            if not self.isa.is_arm:  # whose 16-bit matmuls are slower than its floats
                return WordTile(panels, self.isa)
        return FloatTile(panels, self.isa)

    def _run(self, task: Task) -> None:
        Schedule([task], self.isa, thread_count()).run()

"""A backend made of launches. Subclasses say how a list of them is run."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, assert_never

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import DequantizingBackend, Program
from pentode.backends.loops import Job, Runner
from pentode.backends.triton import batched_attention, loops, planes
from pentode.backends.triton.advance import advance_beams_launch, advance_launch
from pentode.backends.triton.attention import attend_launch
from pentode.backends.triton.block_matmul import block_matmul_launches
from pentode.backends.triton.decode_attention import decode_attention_launches
from pentode.backends.triton.decoding import decode_launches
from pentode.backends.triton.dense_bias import dense_bias_launches
from pentode.backends.triton.encoding import encode_launches
from pentode.backends.triton.grouped import dequantize_launches
from pentode.backends.triton.launch import Launch, Scratch
from pentode.backends.triton.linear import LARGEST_EXPANSION, ROUTES, Route, choose_route
from pentode.backends.triton.lookup import embed_launch, expand_launch
from pentode.backends.triton.loop_source import LoopKernel
from pentode.backends.triton.norm import normalize_launch
from pentode.backends.triton.sample import sample_launch
from pentode.backends.triton.store_kv import store_kv_launch
from pentode.backends.work import (
    Attention,
    AttentionBackward,
    BiasGradient,
    BlockMatmul,
    Decoding,
    DenseBias,
    Encoding,
    Expansion,
    MatrixWork,
    PackedMatmul,
    Work,
)
from pentode.core.sizes import next_power_of_two, round_up
from pentode.formats import BlockFormat, Format
from pentode.ir import plan as steps


class TritonBackend(DequantizingBackend):
    default_dtype = torch.bfloat16
    max_slots = 1024
    fewest_slots = 32
    narrowing = 0.25
    encoder_rows = 16384
    steps_per_copy = 4
    copies_in_flight = 1
    most_expanded = LARGEST_EXPANSION
    largest_cluster = 1  # of programs that run at once, and can wait for each other

    @abstractmethod
    def bind(self, launches: list[Launch]) -> Program: ...

    @abstractmethod
    def launcher(self, kernel: LoopKernel) -> Callable[[int, Sequence[float]], None]: ...

    @abstractmethod
    def upload(self, words: np.ndarray) -> Tensor: ...

    @abstractmethod
    def queue(self, lower: Callable[..., list[Launch]], *operands: Any) -> None:
        """Queue `lower(*operands)`, which depends on the layout of the tensors alone. It may make scratch."""

    def rows_for_blas(self, format: BlockFormat) -> int:
        """From so many on, a matmul is quickest as an expansion and the vendor's BLAS."""
        return 512

    def perform(self, work: Work) -> None:
        match work:
            case PackedMatmul() if len(work.x) >= self.rows_for_blas(work.format) and work.x.itemsize == 2:
                for out_features, weights in self.slabs(work.step.weight, work.x.dtype):
                    torch.mm(work.x, weights.T, out=work.out[:, out_features])
            case Attention():
                self.queue(batched_attention.forward_launches, work)
            case AttentionBackward():
                self.queue(batched_attention.backward_launches, *work)
            case DenseBias():
                self.queue(dense_bias_launches, work)
            case _:
                self.queue(self.launches, work)

    def dequantize(self, codes: Tensor, scales: Tensor, out: Tensor) -> None:
        self.queue(dequantize_launches, codes, scales, out)

    def bias_line(self, table: Tensor, buckets: Tensor) -> Tensor:
        """As the dense bias of one key, so that a tape can hold it."""
        line = self.result((table.shape[1], len(buckets)), table.dtype)
        self.perform(DenseBias(table, buckets, line.unsqueeze(2), -(len(buckets) // 2)))
        return line

    def empty_bias_gradient(self, work: Attention) -> BiasGradient:
        slots = batched_attention.Slots(work)
        return BiasGradient(work.logsumexp.new_empty(slots.shape), slots.distances)

    def launches(self, work: MatrixWork) -> list[Launch]:
        match work:
            case Encoding():
                return encode_launches(work)
            case Decoding():
                return decode_launches(work)
            case BlockMatmul():
                return block_matmul_launches(work)
            case PackedMatmul():
                return self.lower(work.step, Scratch(work.x.device))
            case Expansion():
                return [expand_launch(work.matrix, work.out, work.first)]
        assert_never(work)

    def compile_formula(self, jobs: Sequence[Job], numbers: int, tensors: int) -> Runner:
        return loops.compile_jobs(jobs, self)

    def compile(self, plan: steps.Plan) -> Program:
        return self.bind(self.lower_plan(plan, Scratch(self.device)))

    def lower_plan(self, plan: steps.Plan, scratch: Scratch) -> list[Launch]:
        return [launch for step in plan for launch in self.lower(step, scratch)]

    def lower(self, step: steps.Step, scratch: Scratch) -> list[Launch]:
        match step:
            case steps.Embed():
                return [embed_launch(step)]
            case steps.Normalize():
                return [normalize_launch(step.x, step.norm, step.out)]
            case steps.Apply():
                return loops.apply_launches(step, scratch)
            case steps.Linear():
                return choose_route(step, self.routes(step)).launches(step, scratch)
            case steps.Attend():
                return [attend_launch(step)]
            case steps.StoreKV():
                return [store_kv_launch(step)]
            case steps.DecodeAttention():
                return self.decode_attention_launches(step)[:1]
            case steps.Sample():
                return [sample_launch(step)]
            case steps.Advance():
                return [advance_launch(step)]
            case steps.AdvanceBeams():
                return [advance_beams_launch(step)]
        assert_never(step)

    def routes(self, step: steps.Linear) -> tuple[Route, ...]:
        """Every route that the step could take, with some number of rows."""
        return ROUTES

    def decode_attention_launches(self, step: steps.DecodeAttention) -> list[Launch]:
        """The launch for this many slots, and then those for other numbers."""
        return decode_attention_launches(step)

    def route(self, step: type) -> str:
        return "Triton"

    def lay_out(self, canonical: Tensor, stored_as: Format) -> steps.Matrix:
        return planes.lay_out(canonical, stored_as)

    def canonical(self, matrix: steps.Matrix) -> Tensor:
        return planes.canonical(matrix)

    def bucket(self, size: int) -> int:
        """Powers of two up to 32, then four sizes to each doubling."""
        power = next_power_of_two(size)
        return power if power <= 32 else round_up(size, power // 8)

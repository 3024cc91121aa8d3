"""Every step in plain PyTorch: the specification, the tests' oracle, and the path for devices with no kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pentode.backends.base import DraftingBackend, Program, columns_of
from pentode.backends.loops import Job, Runner
from pentode.backends.twin import drafts, layers, sampling
from pentode.backends.twin.formulas import apply, run_jobs
from pentode.backends.twin.work import perform
from pentode.backends.work import Work
from pentode.formats import Format
from pentode.ir import plan as steps
from pentode.ir.drafts import Accept, Draft, DraftStep

_TWINS: dict[type, Callable[[Any], None]] = {
    steps.Embed: layers.embed,
    steps.Normalize: layers.normalize,
    steps.Apply: apply,
    steps.Linear: layers.linear,
    steps.Attend: layers.attend,
    steps.StoreKV: layers.store_kv,
    steps.DecodeAttention: layers.decode_attention,
    steps.Sample: sampling.sample,
    steps.Advance: sampling.advance,
    steps.AdvanceBeams: sampling.advance_beams,
    Draft: drafts.draft,
    Accept: drafts.accept,
}


class TwinBackend(DraftingBackend):
    most_forks = 0  # BLAS sums a row in an order that depends on the number of rows

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def compile(self, plan: Sequence[steps.Step | DraftStep]) -> Program:
        def run() -> None:
            for step in plan:
                _TWINS[type(step)](step)

        return run

    def compile_formula(self, jobs: Sequence[Job], numbers: int, tensors: int) -> Runner:
        return partial(run_jobs, jobs)

    def perform(self, work: Work) -> None:
        perform(work)

    def route(self, step: type) -> str:
        return "plain PyTorch"

    def lay_out(self, canonical: Tensor, stored_as: Format) -> steps.Matrix:
        return steps.Matrix(len(canonical), columns_of(canonical, stored_as), stored_as, canonical)

    def canonical(self, matrix: steps.Matrix) -> Tensor:
        return matrix.data

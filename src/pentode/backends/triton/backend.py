"""A backend made of launches. Subclasses say how a list of them is run."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import assert_never

import numpy as np
import torch
from torch import Tensor

from pentode.backends import plan as steps
from pentode.backends.base import Backend, Program
from pentode.backends.loops import Job, Runner
from pentode.backends.triton import loops, planes
from pentode.backends.triton.advance import advance_beams_launch, advance_launch
from pentode.backends.triton.attention import attend_launch
from pentode.backends.triton.launch import Launch, Scratch
from pentode.backends.triton.linear import ROUTES, Route, choose_route
from pentode.backends.triton.nominate import nominate_launch
from pentode.backends.triton.rowwise import embed_launch, normalize_launch
from pentode.backends.triton.slot_attention import attend_slots_launch
from pentode.core.sizes import next_power_of_two, round_up
from pentode.formats import Format


class TritonBackend(Backend):
    default_dtype = torch.bfloat16
    max_slots = 256
    steps_per_look = 4
    looks_in_flight = 1

    @abstractmethod
    def bind(self, launches: list[Launch]) -> Program: ...

    @abstractmethod
    def launcher(self, kernel: loops.LoopKernel) -> Callable[[int, Sequence[float]], None]: ...

    @abstractmethod
    def upload(self, words: np.ndarray) -> Tensor: ...

    def compile_formula(self, jobs: Sequence[Job], numbers: int, tensors: int) -> Runner:
        return loops.compile_jobs(jobs, self)

    def compile(self, plan: steps.Plan) -> Program:
        scratch = Scratch(self.device)
        return self.bind([launch for step in plan for launch in self.lower(step, scratch)])

    def lower(self, step: steps.Step, scratch: Scratch) -> list[Launch]:
        match step:
            case steps.Embed():
                return [embed_launch(step)]
            case steps.Normalize():
                return [normalize_launch(step)]
            case steps.Linear():
                return choose_route(step, self.routes(step)).launches(step, scratch)
            case steps.Attend():
                return [attend_launch(step)]
            case steps.AttendSlots():
                return [attend_slots_launch(step)]
            case steps.Nominate():
                return [nominate_launch(step)]
            case steps.Advance():
                return [advance_launch(step)]
            case steps.AdvanceBeams():
                return [advance_beams_launch(step)]
        assert_never(step)

    def routes(self, step: steps.Linear) -> tuple[Route, ...]:
        """Every route that the step could take, with some number of rows."""
        return ROUTES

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

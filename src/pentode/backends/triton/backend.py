"""A backend made of launches. Subclasses say how a list of them is run."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, assert_never

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from pentode.backends import plan as steps
from pentode.backends.base import Backend, Program
from pentode.backends.loops import Job, Runner
from pentode.backends.triton import batched_attention, loops, planes
from pentode.backends.triton.advance import advance_beams_launch, advance_launch
from pentode.backends.triton.attention import attend_launch
from pentode.backends.triton.dense_bias import dense_bias_launches
from pentode.backends.triton.launch import Launch, Scratch
from pentode.backends.triton.linear import ROUTES, Route, choose_route
from pentode.backends.triton.loop_source import LoopKernel
from pentode.backends.triton.nominate import nominate_launch
from pentode.backends.triton.rowwise import embed_launch, normalize_launch
from pentode.backends.triton.slot_attention import attend_slots_launch
from pentode.backends.work import Attention, BiasGradient, DenseBias, Gradients
from pentode.core.sizes import next_power_of_two, round_up
from pentode.formats import Format

_MOST_LOWERED = 1024


class TritonBackend(Backend):
    default_dtype = torch.bfloat16
    max_slots = 256
    steps_per_look = 4
    looks_in_flight = 1

    @abstractmethod
    def bind(self, launches: list[Launch]) -> Program: ...

    @abstractmethod
    def launcher(self, kernel: LoopKernel) -> Callable[[int, Sequence[float]], None]: ...

    @abstractmethod
    def upload(self, words: np.ndarray) -> Tensor: ...

    @abstractmethod
    def relauncher(self, launch: Launch, changing: Sequence[str]) -> Callable[[Sequence[Tensor]], None]:
        """Queues the launch with other tensors, laid out and aligned alike, as the named arguments."""

    def attend(self, work: Attention) -> None:
        self._perform(batched_attention.forward_launches, work)

    def attention_gradients(self, work: Attention, gradients: Gradients) -> BiasGradient | None:
        slots = batched_attention.Slots(work)
        partials = work.log_totals.new_zeros(slots.shape) if gradients.wants_bias else None
        self._perform(batched_attention.backward_launches, work, gradients, torch.empty_like(work.log_totals), partials)
        return None if partials is None else BiasGradient(partials.sum((0, 2)), slots.distances)

    def fill_bias(self, work: DenseBias) -> None:
        self._perform(dense_bias_launches, work)

    def _perform(self, lower: Callable[..., list[Launch]], *arguments: Any) -> None:
        """Queue `lower(*arguments)`, which is worked out once for each layout of the arguments' tensors."""
        flat = [x for argument in arguments for x in (argument if isinstance(argument, tuple) else [argument])]
        key = lower, *[(x.dtype, x.shape, x.stride(), x.data_ptr() % 16) if isinstance(x, Tensor) else x for x in flat]
        if (queues := self._lowered.get(key)) is None:
            # Tensors are told apart by identity, so each gets an object of its own.
            distinct = tree_map_only(Tensor, Tensor.detach, arguments)
            places = {id(x): place for place, x in enumerate(tree_leaves(distinct)) if isinstance(x, Tensor)}
            queues = []
            for launch in lower(*distinct):
                changing = {name: places[id(x)] for name, x in launch.arguments.items() if isinstance(x, Tensor)}
                queues.append((self.relauncher(launch, list(changing)), list(changing.values())))
            if len(self._lowered) >= _MOST_LOWERED:
                self._lowered.clear()
            self._lowered[key] = queues
        for queue, chosen in queues:
            queue([flat[place] for place in chosen])

    @cached_property
    def _lowered(self) -> dict[Hashable, list[tuple[Callable[[Sequence[Tensor]], None], list[int]]]]:
        return {}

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

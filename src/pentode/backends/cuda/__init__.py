"""The NVIDIA backend: Triton's kernels, NVRTC's where they measure faster, and plans replayed as CUDA graphs."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Program
from pentode.backends.cuda import packed_product
from pentode.backends.cuda.compilers import TritonKernel, specialize, specialize_loop
from pentode.backends.cuda.driver import Gpu, Launcher, Replay
from pentode.backends.plan import Linear, Plan
from pentode.backends.triton.backend import TritonBackend
from pentode.backends.triton.launch import Launch, Scratch
from pentode.backends.triton.linear import ROUTES, Route
from pentode.backends.triton.loop_source import LoopKernel


class CudaBackend(TritonBackend):
    def __init__(self, device: torch.device) -> None:
        self.device, self._gpu = device, Gpu(device)
        self._budget = torch.cuda.get_device_properties(device).total_memory // 4
        self._prepared: set[Hashable] = set()

    def compile(self, plan: Plan) -> Program:
        for step in plan:
            if isinstance(step, Linear):
                self._prepare_every_route(step)
        return super().compile(plan)

    def bind(self, launches: list[Launch]) -> Program:
        return Replay(self._gpu, launches)

    def launcher(self, kernel: LoopKernel) -> Callable[[int, Sequence[float]], None]:
        return Launcher(self._gpu, specialize_loop(kernel))

    def relauncher(self, launch: Launch, changing: Sequence[str]) -> Callable[[Sequence[Tensor]], None]:
        kernel, arguments = specialize(launch)
        assert isinstance(kernel, TritonKernel)
        launcher, (programs,) = Launcher(self._gpu, kernel), launch.grid
        blank = [x if isinstance(x, int | float) else 0 for x in arguments]
        places = [launcher.names.index(name) for name in changing]

        def queue(tensors: Sequence[Tensor]) -> None:
            values = blank.copy()
            for place, tensor in zip(places, tensors, strict=True):
                values[place] = tensor.data_ptr()
            launcher(programs, values)

        return queue

    def upload(self, words: np.ndarray) -> Tensor:
        return self._gpu.upload(words)

    def routes(self, step: Linear) -> tuple[Route, ...]:
        if not packed_product.accepts(step):
            return ROUTES
        return *packed_product.INT8_ROUTES, *ROUTES[1:]  # they leave nothing for Triton's route for few rows

    def route(self, step: type) -> str:
        return "NVRTC for packed weights and few rows, else Triton" if step is Linear else "Triton"

    def describe(self) -> dict[str, str]:
        card = torch.cuda.get_device_properties(self.device)
        return {
            "card": f"{card.name}, {card.total_memory / 2**30:.0f} GiB",
            "instruction set": f"sm_{self._gpu.architecture}",
        }

    def memory_budget(self) -> int:
        return self._budget

    def look(self, tensor: Tensor) -> Callable[[], Tensor]:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        copy.copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream(self.device).record_event()

        def wait() -> Tensor:
            copied.synchronize()
            return copy

        return wait

    def _prepare_every_route(self, step: Linear) -> None:
        """Compile for other numbers of rows too, so that no later length or batch size has to wait."""
        weight = step.weight
        kind = (weight.rows, weight.columns, weight.format, step.x.dtype, step.out.dtype, step.norm is None)
        kind_and_rules = (*kind, step.epilogue, step.precision, step.float_input)
        if kind_and_rules not in self._prepared:
            for route in self.routes(step):
                for launch in route.launches(step, Scratch(torch.device("meta"))):
                    self._gpu.load(specialize(launch)[0])
            self._prepared.add(kind_and_rules)

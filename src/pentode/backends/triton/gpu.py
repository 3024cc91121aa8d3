"""What the backends for real cards share, whoever made the card."""

from abc import abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pentode.backends.base import Program
from pentode.backends.prepared import Prepared, PreparedCalls
from pentode.backends.triton.backend import TritonBackend
from pentode.backends.triton.launch import Launch, Scratch
from pentode.core import torch_private
from pentode.ir.plan import DecodeAttention, Linear, Plan


class GpuBackend(TritonBackend):
    def __init__(self, device: torch.device) -> None:
        self.device, self._calls = device, PreparedCalls()
        self._routed: set[Hashable] = set()

    @abstractmethod
    def load(self, launches: list[Launch]) -> None:
        """Have their kernels ready."""

    @abstractmethod
    def relauncher(self, launches: list[Launch]) -> Callable[[list[int]], None]:
        """Queues the launches, given new addresses for all their tensors in turn."""

    def compile(self, plan: Plan) -> Program:
        self._load_ahead(plan)
        return super().compile(plan)

    def queue(self, lower: Callable[..., list[Launch]], *operands: Any) -> None:
        self._calls(self._prepare, lower, *operands)

    def describe(self) -> dict[str, str]:
        card = torch.cuda.get_device_properties(self.device)
        return {"card": f"{card.name}, {card.total_memory / 2**30:.0f} GiB"}

    def memory_budget(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).total_memory) // 4

    def on_engine_stream(self) -> AbstractContextManager[object]:
        if self._is_on_default_stream():
            return nullcontext()
        return torch.cuda.stream(torch.cuda.default_stream(self.device))

    def hand_over(self, tensor: Tensor) -> Tensor:
        if not self._is_on_default_stream():
            tensor.record_stream(torch.cuda.current_stream(self.device))  # or freeing it would not wait for that stream
        return tensor

    def copy_to_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).pin_memory().to(self.device, non_blocking=True)

    def copy_to_host(self, tensor: Tensor) -> Callable[[], Tensor]:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        copy.copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream(self.device).record_event()

        def wait() -> Tensor:
            copied.synchronize()
            return copy

        return wait

    def _is_on_default_stream(self) -> bool:
        return not torch_private.current_raw_stream(self.device.index)

    def _load_ahead(self, plan: Plan) -> None:
        """Compile for other numbers of rows too, so that no later length or batch size has to wait."""
        steps = {_kind(step): step for step in plan if isinstance(step, Linear | DecodeAttention)}
        launches, scratch = list[Launch](), Scratch(torch.device("meta"))
        for step in (step for kind, step in steps.items() if kind not in self._routed):
            if isinstance(step, Linear):
                launches += (launch for route in self.routes(step) for launch in route.launches(step, scratch))
            else:
                launches += self.decode_attention_launches(step)
        self.load(launches)
        self._routed.update(steps)

    def _prepare(self, lower: Callable[..., list[Launch]], *operands: Any) -> Prepared:
        launches = lower(*operands)
        return Prepared([x for launch in launches for x in launch.tensors], self.relauncher(launches))


def _kind(step: Linear | DecodeAttention) -> Hashable:
    """Steps of one kind have the same kernels."""
    if isinstance(step, DecodeAttention):
        bias = None if step.bias is None else step.bias.shape
        return step.heads, step.out.shape[1], step.kv_cache.dtype, step.new_kv is None, bias, step.scale
    matrix = step.weight.rows, step.weight.columns, step.weight.format, step.weight.is_finite_float8
    absent = (x is None for x in (step.norm, step.norm and step.norm.bias, step.bias, step.normed))
    return *matrix, *absent, step.x.dtype, step.out.dtype, step.epilogue, step.precision, step.fine_input

"""What a backend does for the layers above, which never ask what device they are on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from pentode.backends.loops import Job, Runner
from pentode.backends.plan import Matrix, Plan
from pentode.backends.work import Attention, BiasGradient, DenseBias, Gradients
from pentode.formats import BlockFormat, Format

Program = Callable[[], None]  # runs a plan, or queues it on the device; it keeps the plan's buffers alive


class Backend(ABC):
    device: torch.device
    default_dtype = torch.float32
    max_slots = 64  # past this, a larger batch decodes no faster per row
    # Decoder steps that the host queues between looks at the slots, and looks that it lets lag behind.
    steps_per_look = 1
    looks_in_flight = 0

    @abstractmethod
    def compile(self, plan: Plan) -> Program: ...

    @abstractmethod
    def compile_formula(self, jobs: Sequence[Job], numbers: int, tensors: int) -> Runner:
        """For calls with so many numbers and tensors, laid out as the jobs say."""

    @abstractmethod
    def attend(self, work: Attention) -> None: ...

    @abstractmethod
    def attention_gradients(self, work: Attention, gradients: Gradients) -> BiasGradient | None: ...

    @abstractmethod
    def fill_bias(self, work: DenseBias) -> None: ...

    @abstractmethod
    def route(self, step: type) -> str:
        """Which kernels serve a kind of step, in words."""

    @abstractmethod
    def lay_out(self, canonical: Tensor, stored_as: Format) -> Matrix:
        """Take dense values, or a block format's canonical bytes, into this backend's layout."""

    @abstractmethod
    def canonical(self, matrix: Matrix) -> Tensor:
        """The inverse of `lay_out`."""

    def describe(self) -> dict[str, str]:
        """Facts about the device, for `pentode doctor`."""
        return {}

    def encode(self, values: Tensor, stored_as: Format) -> Tensor:
        """Float weights on any device -> the canonical form on this one."""
        values = values.to(self.device)
        if not isinstance(stored_as, BlockFormat):
            return values.to(stored_as)
        rows_at_once = max(1, 2**24 // values.shape[1])  # bounds the float32 temporaries
        return torch.cat([stored_as.encode(rows) for rows in values.split(rows_at_once)])

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What passes between steps when the user asks for `dtype`."""
        return dtype

    def cache_dtype(self, dtype: torch.dtype, quantized: bool) -> torch.dtype:
        return dtype

    def bucket(self, size: int) -> int:
        """The size to plan for, where a spare row costs less than a new plan."""
        return size

    def memory_budget(self) -> int:
        """The bytes that the buffers of one batch should stay within."""
        return 2**31

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A buffer. Rows that a plan computes but never uses may keep whatever it starts with."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def allocator(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
        """Makes the results that a user is given."""
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=self.device)

    def look(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start to copy a tensor, as the work queued so far leaves it. Calling the result waits for the copy."""
        copy = tensor.to("cpu", copy=True)
        return lambda: copy


def columns_of(canonical: Tensor, stored_as: Format) -> int:
    """The logical width of a matrix in canonical form."""
    return stored_as.values_in(canonical.shape[1]) if isinstance(stored_as, BlockFormat) else canonical.shape[1]

"""What a backend does for the layers above, which never ask what device they are on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pentode.backends.loops import Job, Runner
from pentode.backends.tape import Pass, Replay, Tensors
from pentode.backends.work import Attention, BiasGradient, Encoding, Expansion, Work
from pentode.core.facts import FLOATS
from pentode.formats import BLOCK, BlockFormat, Format, WritableFormat
from pentode.ir.drafts import DraftStep
from pentode.ir.plan import Matrix, Plan, Step

Program = Callable[[], None]  # runs a plan, or queues it on the device; it keeps the plan's buffers alive


class Backend(ABC):
    device: torch.device
    default_dtype = torch.float32
    max_slots = 64  # past this, a larger batch decodes no faster per row
    fewest_slots = 4  # below this, a smaller one takes no less time
    narrowing = 0.75  # from one width of step to the next, as a batch empties
    encoder_rows = 2048  # past this, a larger pass encodes no faster per row
    # Decoder steps that the host queues between copies of the slots to the host, and copies that may lag behind.
    steps_per_copy = 1
    copies_in_flight = 0
    screens = False  # whether it takes a `Screen`
    tunes_any_fine_input = False  # or else a decoder keeps its quickest kernels only if each such input is normed
    most_expanded = 2**22  # packed weights that are held as floats at one time

    # Three ways to ask for kernels, which differ in what is fixed from one call to the next.

    @abstractmethod
    def compile(self, plan: Plan) -> Program:
        """For the same buffers every time, so that all its steps can be one parallel region or one graph."""

    @abstractmethod
    def compile_formula(self, jobs: Sequence[Job], numbers: int, tensors: int) -> Runner:
        """For one layout, of so many numbers and tensors. A small formula takes less time than `perform`'s lookup."""

    @abstractmethod
    def perform(self, work: Work) -> None:
        """For any tensors."""

    @abstractmethod
    def route(self, step: type) -> str:
        """Which kernels serve a kind of step, in words."""

    @abstractmethod
    def lay_out(self, canonical: Tensor, stored_as: Format) -> Matrix:
        """Take dense values, or a block format's canonical bytes, into this backend's layout."""

    @abstractmethod
    def canonical(self, matrix: Matrix) -> Tensor:
        """The inverse of `lay_out`."""

    def lay_out_slabs(self, slabs: Iterable[Tensor], rows: int, stored_as: Format) -> Matrix:
        """The same, for a matrix that is made a few rows at a time. Each slab but the last has `slab_height`."""
        first = 0
        for slab in slabs:
            if first == 0:
                canonical = self.empty(rows, slab.shape[1], dtype=slab.dtype)
            canonical[first : first + len(slab)] = slab
            first += len(slab)
        return self.lay_out(canonical, stored_as)

    def stepping(self) -> AbstractContextManager[None]:
        """Around many short programs, with little else between them and none of the user's code."""
        return nullcontext()

    def on_engine_stream(self) -> AbstractContextManager[object]:
        """Work queued inside it runs in order, whichever thread queues it."""
        return nullcontext()

    def hand_over(self, tensor: Tensor) -> Tensor:
        """A finished result that was made on that stream, for the caller to use on its own."""
        return tensor

    def run_pass(self, function: Pass, settings: Hashable, tensors: Tensors) -> Tensors:
        """Around a function that asks for much work, which a backend may record once and then replay."""
        return function(settings, *[x if x is None else x.contiguous() for x in tensors])

    def record(self, function: Pass, settings: Hashable, tensors: Tensors) -> Replay:
        """Only `recorders` can. The replay is for aligned tensors that are laid out as these are."""
        raise NotImplementedError

    def bias_line(self, table: Tensor, buckets: Tensor) -> Tensor:
        """[heads, places], from a table [buckets, heads] and the bucket of each place."""
        return table.T.index_select(1, buckets)

    def multiply(self, a: Tensor, b: Tensor, out: Tensor, scale: float = 1.0, accumulates: bool = False) -> None:
        """out = scale * a @ b, or += that, by the vendor's BLAS, so with no kernel to lower. `out` may be float32."""
        if out.dtype == a.dtype:
            out.addmm_(a, b, beta=accumulates, alpha=scale)
        else:
            product = self.result(out.shape, a.dtype).addmm_(a, b, beta=0, alpha=scale)
            (out.add_ if accumulates else out.copy_)(product)

    def group_maxima(self, x: Tensor, groups: int) -> Tensor:
        """float32 [matrices, groups]: the largest magnitude in equal runs of each matrix, in column-major order."""
        largest: Tensor = torch.linalg.vector_norm(x.mT.reshape(len(x), groups, -1), torch.inf, -1)
        return largest.float().contiguous()

    def describe(self) -> dict[str, str]:
        """Facts about the device, for `pentode doctor`."""
        return {}

    def encode(self, values: Tensor, stored_as: WritableFormat | torch.dtype) -> Tensor:
        """Float weights on any device -> the canonical form on this one."""
        if isinstance(stored_as, torch.dtype):
            return values.to(self.device).to(stored_as)
        values = values.to(self.device, values.dtype if values.dtype in FLOATS else torch.float32).contiguous()
        out = self.empty(len(values), stored_as.bytes_for(values.shape[1]), dtype=torch.uint8)
        self.perform(Encoding(values.view(-1, BLOCK), out.view(-1, stored_as.block_bytes), stored_as))
        return out

    def slab_height(self, columns: int) -> int:
        return max(self.most_expanded // columns // 128, 1) * 128  # whole panels, in every layout

    def slabs(self, matrix: Matrix, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Runs of a packed matrix's rows, and their values. Each overwrites the one before."""
        height = min(matrix.rows, self.slab_height(matrix.columns))
        buffer = torch.empty(height, matrix.columns, dtype=dtype, device=self.device)
        for first in range(0, matrix.rows, height):
            values = buffer[: matrix.rows - first]
            self.perform(Expansion(matrix.data, values, matrix.block_format, matrix.rows, first))
            yield slice(first, first + height), values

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
        """A buffer that no user gets, since it may not be resizable. Rows that a plan never uses may hold anything."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def result(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An ordinary contiguous tensor, for a user."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def empty_bias_gradient(self, work: Attention) -> BiasGradient:
        """Room for the partial sums that this backend's `AttentionBackward` makes."""
        _, heads, queries, _ = work.queries.shape
        distances = range(work.query_offset + queries - 1, work.query_offset - work.keys.shape[2], -1)
        return BiasGradient(work.logsumexp.new_empty(1, heads, 1, len(distances)), (distances,))

    def allocator(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
        """Makes many results of one layout."""
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=self.device)

    def copy_to_device(self, values: np.ndarray) -> Tensor:
        """To the device, without waiting for the work queued there."""
        return torch.from_numpy(values).to(self.device)

    def copy_to_host(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start to copy a tensor, as the work queued so far leaves it. Calling the result waits for the copy."""
        copy = tensor.to("cpu", copy=True)
        return lambda: copy


class DraftingBackend(Backend):
    """One that also takes the steps of speculative decoding. The host waits for each draft, to learn its length."""

    most_forks: int  # in a step, or 0 for no drafts. Up to so many rows, each gets the sums that it would get alone.

    @abstractmethod
    def compile(self, plan: Sequence[Step | DraftStep]) -> Program: ...


class DequantizingBackend(Backend):
    """One with its own kernel for grouped int8, which finds each code's scale. A formula needs a table of those."""

    @abstractmethod
    def dequantize(self, codes: Tensor, scales: Tensor, out: Tensor) -> None:
        """From int8 [hidden, columns] with dense rows and contiguous [groups, matrices], as in `ops.dequantize`."""


def columns_of(canonical: Tensor, stored_as: Format) -> int:
    """The logical width of a matrix in canonical form."""
    return stored_as.values_in(canonical.shape[1]) if isinstance(stored_as, BlockFormat) else canonical.shape[1]

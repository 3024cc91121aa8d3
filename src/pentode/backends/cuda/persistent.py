"""The route of a decoder's layers through persistent.cu. Their partner is a launch for each step."""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pentode.backends.cuda.compilers import HOPPER_SHARED_BYTES, CudaKernel
from pentode.backends.cuda.epilogues import function_body
from pentode.backends.cuda.runs import Node, Run
from pentode.backends.fields import uses_only
from pentode.backends.triton.launch import Launch, rows_of
from pentode.core.facts import dtype_name
from pentode.core.sizes import ceil_div, next_power_of_two, round_up
from pentode.formats import Q4_0, Q8_0, Format
from pentode.formula import Formula, epilogues
from pentode.ir.plan import DecodeAttention, Linear
from pentode.ir.slots import Field

SLOT_COUNTS = 1, 2  # with four it gains under 5%
_LARGEST_MATRIX = 2**25  # past this, reading the weights takes all the time anyway
_GEMVS_AHEAD = 2  # by which weights are fetched into L2
_MOST_PREFETCHED = 2**22  # bytes of a matrix

# As in the source.
_WARPS = 16
_STEP = struct.Struct("8q4i")
_CODECS: dict[Format, str] = {
    Q4_0: "Blocks<4>",
    Q8_0: "Blocks<8>",
    torch.float16: "Dense<float16>",
    torch.bfloat16: "Dense<bfloat16>",
}


class _Gemv(NamedTuple):
    codec: str | None
    n: int
    k: int
    epsilon: float | None  # if it normalizes
    epilogue: Formula
    rows: int  # for a warp

    @classmethod
    def of(cls, step: Linear, sm_count: int) -> "_Gemv":
        weight = step.weight
        codec = None if step.fine_input else _CODECS.get(weight.format)
        rows = round_up(ceil_div(weight.rows, _WARPS * sm_count), 1 + epilogues.is_gated(step.epilogue))
        return cls(codec, weight.rows, weight.columns, step.norm.epsilon if step.norm else None, step.epilogue, rows)

    def suits(self, slots: int, sm_count: int) -> bool:
        fits = self.n * self.k <= _LARGEST_MATRIX and slots * next_power_of_two(self.rows) <= 32
        return self.codec is not None and self.k % 128 == self.n % 64 == 0 and fits

    def stage_bytes(self, slots: int) -> int:
        return slots * self.k * 33 // 8  # at most a float for each input, and their sums of squares

    def call(self, name: str) -> str:
        return f"multiply<{name}>(ctx, residual)"

    def members(self) -> str:
        constants = _constants(
            N=self.n,
            K=self.k,
            ROWS=self.rows,
            PADDED_ROWS=next_power_of_two(self.rows),
            NORMALIZES=self.epsilon is not None,
            GATED=epilogues.is_gated(self.epilogue),
            READS_RESIDUAL=epilogues.reads_residual(self.epilogue),
        )
        return (
            f"using Codec = {self.codec}; {constants} static constexpr float EPSILON = {self.epsilon or 0};"
            f" static __device__ float epilogue(float first, float second) {{ {function_body(self.epilogue)} }}"
        )


class _Attention(NamedTuple):
    cache: torch.dtype
    heads: int
    head_size: int
    appends: bool
    reach: int  # of the bias, or -1

    @classmethod
    def of(cls, step: DecodeAttention) -> "_Attention":
        reach = -1 if step.bias is None else step.bias.shape[1] // 2
        return cls(step.kv_cache.dtype, step.heads, step.out.shape[1] // step.heads, step.new_kv is not None, reach)

    def suits(self, slots: int, sm_count: int) -> bool:
        return self.cache.itemsize == 2 and self.head_size in (32, 64, 128) and slots * self.heads <= sm_count

    def stage_bytes(self, slots: int) -> int:
        return 4 * (_WARPS + 2) * (self.head_size + 2)

    def call(self, name: str) -> str:
        return f"attend<{name}>(ctx, slots)"

    def members(self) -> str:
        constants = _constants(HEADS=self.heads, HEAD_SIZE=self.head_size, APPENDS=self.appends, REACH=self.reach)
        return f"using Cache = {dtype_name(self.cache)}; {constants}"


_Kind = _Gemv | _Attention


def launch(run: Run, sm_count: int, load: Callable[[CudaKernel], object]) -> Launch | None:
    """None if it declines. It loads the kernels for all numbers of slots, so that no later batch has to wait."""
    steps, tensors = [node.step for node in run.nodes], _tensors(run)
    if not all(map(_is_known, steps)) or not all(x.is_contiguous() and x.data_ptr() % 16 == 0 for x in tensors):
        return None
    kinds = tuple(_Gemv.of(step, sm_count) if isinstance(step, Linear) else _Attention.of(step) for step in steps)
    kernels = _kernels(kinds, sm_count)
    for kernel in kernels.values():
        load(kernel)
    if run.slots.count not in kernels:
        return None
    return Launch(kernels[run.slots.count], (sm_count,), _arguments(run, kinds, sm_count), _WARPS, reached=tensors)


def _is_known(step: Linear | DecodeAttention) -> bool:
    if isinstance(step, DecodeAttention):
        return uses_only(step, "queries kv_cache out heads slots new_kv bias beams")
    return uses_only(step, "x weight out norm epilogue precision fine_input") and uses_only(step.norm, "weight epsilon")


def _arguments(run: Run, kinds: tuple[_Kind, ...], sm_count: int) -> dict[str, Any]:
    residual, slots = run.residual, run.slots
    exchange = torch.zeros(run.columns, slots.count, dtype=torch.int32, device=residual.device)
    matmuls = [node for node in run.nodes if isinstance(node.step, Linear)]
    ahead = {node.out: _ranges(later, exchange) for node, later in zip(matmuls, matmuls[_GEMVS_AHEAD:], strict=False)}
    numbers, table = _numbered(kinds), bytearray()
    for node, kind in zip(run.nodes, kinds, strict=True):
        addresses = (0 if x is None else x.data_ptr() for x in _operands(node))
        table += _STEP.pack(*addresses, *ahead.get(node.out, [0] * 6), numbers[kind], node.input, node.second, node.out)
    return {
        "table": torch.frombuffer(table, dtype=torch.uint8).to(residual.device),
        "count": len(run.nodes),
        "words": exchange,
        "launches": exchange.new_zeros(sm_count),
        **rows_of(rows=residual),
        "state": slots.state,
        "cache_indirection": slots.cache_indirection,
        "capacity": slots.capacity,
    }


@lru_cache(maxsize=64)
def _kernels(kinds: tuple[_Kind, ...], sm_count: int) -> dict[int, CudaKernel]:
    """By the number of slots, for those that it serves."""
    numbers, found = _numbered(kinds), {}
    for slots in SLOT_COUNTS:
        stage_bytes = round_up(max(kind.stage_bytes(slots) for kind in numbers), 128)
        shared_bytes = 2 * stage_bytes + len(kinds) * _STEP.size
        if shared_bytes > HOPPER_SHARED_BYTES or not all(kind.suits(slots, sm_count) for kind in numbers):
            break
        defines = (
            ("TOKENS", slots),
            ("STAGE_BYTES", stage_bytes),
            ("KINDS", " ".join(f"struct Kind{i} {{ {kind.members()} }};" for kind, i in numbers.items())),
            (
                "CASES",
                " ".join(f"case {i}: taken += {kind.call(f'Kind{i}')}; break;" for kind, i in numbers.items()),
            ),
            ("LAST_KIND", f"Kind{numbers[kinds[-1]]}"),
            ("FIELDS", len(Field)),
            *((field.name, field.value) for field in Field if field <= Field.SOURCE_LENGTH),
        )
        found[slots] = CudaKernel("persistent.cu", "persistent", defines, shared_bytes, is_cooperative=True)
    return found


def _numbered(kinds: tuple[_Kind, ...]) -> dict[_Kind, int]:
    return {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}


def _operands(node: Node) -> tuple[Tensor, Tensor | None]:
    """Its matrix and its vector."""
    if isinstance(step := node.step, Linear):
        return step.weight.data, step.norm.weight if step.norm else None
    return step.kv_cache, step.bias


def _tensors(run: Run) -> tuple[Tensor, ...]:
    return tuple(x for node in run.nodes for x in _operands(node) if x is not None)


def _ranges(node: Node, exchange: Tensor) -> list[int]:
    """The start and the size of each thing that a matmul will want in L2."""
    wanted = *_operands(node), exchange[node.input : node.out + node.step.out.shape[1]]
    return [n for x in wanted for n in ((0, 0) if x is None else (x.data_ptr(), min(x.nbytes, _MOST_PREFETCHED)))]


def _constants(**values: int) -> str:
    return f"static constexpr int {', '.join(f'{name} = {int(value)}' for name, value in values.items())};"

"""The route of a decoder's layers through persistent.cu. Their partner is a launch for each step."""

import struct
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from pentode.backends.cuda.compilers import CudaKernel
from pentode.backends.cuda.decode_attention import STATE_DEFINES
from pentode.backends.cuda.driver import Gpu
from pentode.backends.cuda.epilogues import function_body
from pentode.backends.cuda.runs import Node, Run
from pentode.backends.cuda.split_matmul import SLICE, TILE, Codecs, codecs_of, has_layer_norm, is_small, partial_bytes
from pentode.backends.fields import uses_only
from pentode.backends.triton.decode_attention import slot_arguments
from pentode.backends.triton.launch import Launch, rows_of
from pentode.core.facts import dtype_name
from pentode.core.sizes import ceil_div, next_power_of_two, round_up
from pentode.formula import Formula, epilogues
from pentode.ir.plan import DecodeAttention, Linear

_MOST_SLOTS, _GEMV_SLOTS = 8, (1, 2)  # a kernel for each
_LARGEST_MATRIX = 2**25  # past this, reading the weights takes all the time anyway
_MATMULS_AHEAD = 2, 4  # by which weights are fetched into L2: for a GEMV, and for the tensor cores
_MOST_PREFETCHED = 2**22  # bytes of a matrix
_MANY_SMS = 120  # whose registers hold a small matrix beside the one before
_ROOMY_L2 = 2**25  # in less, what is fetched ahead could be evicted before its use

# As in the source.
_WARPS = 16
_MOST_RECEIVED = 10240  # inputs that a GEMV's threads hold at once, as a LayerNorm needs
_STEP = struct.Struct("8q4i")


class _Matmul(NamedTuple):
    codecs: Codecs
    n: int
    k: int
    epsilon: float | None  # if it normalizes
    has_layer_norm: bool
    sends_normed: bool
    receives_residual: bool
    has_bias: bool
    epilogue: Formula
    are_wide: tuple[bool, bool]  # its input and its output

    @classmethod
    def of(cls, step: Linear, node: Node, is_post_norm: bool) -> "_Matmul | None":
        n, k, codecs = step.weight.rows, step.weight.columns, codecs_of(step)
        if not (codecs and n * k <= _LARGEST_MATRIX and k % 128 == n % SLICE == node.out.start % SLICE == 0):
            return None
        return cls(
            codecs,
            n,
            k,
            step.norm.epsilon if step.norm else None,
            has_layer_norm(step),
            sends_normed=step.normed is not None,
            receives_residual=is_post_norm and epilogues.reads_residual(step.epilogue),
            has_bias=step.bias is not None,
            epilogue=step.epilogue,
            are_wide=(node.input.is_wide, node.out.is_wide),
        )

    def placed(self, grid: "_Grid") -> "_Placed | None":
        is_gated, reads_residual = epilogues.is_gated(self.epilogue), epilogues.reads_residual(self.epilogue)
        if grid.slots in _GEMV_SLOTS:
            rows = round_up(ceil_div(self.n, _WARPS * grid.blocks), 1 + is_gated)
            is_held = not self.has_layer_norm or grid.slots * self.k <= _MOST_RECEIVED
            fits, codec, end = is_held and grid.slots * next_power_of_two(rows) <= 32, self.codecs.gemv, grid.blocks
            sizes = {"ROWS": rows, "PADDED_ROWS": next_power_of_two(rows)}
            stage_bytes = grid.slots * self.k * 33 // 8  # at most a float for each input, and their statistics
        else:
            # If the matmuls that write the residual have thread blocks to themselves, consecutive matmuls share none.
            # Each then has a whole step in which to make its weights ready.
            first = 0 if reads_residual or 5 * grid.residual_blocks > 2 * grid.blocks else grid.residual_blocks
            tiles = ceil_div(self.n, TILE * (grid.blocks - first))
            fits, codec = tiles <= _WARPS, self.codecs.for_tiles(self.k, tiles, _WARPS)
            sizes, end = (
                {"FIRST": first, "WARPS": _WARPS, "TILES": tiles, "OCTETS": 1},
                first + ceil_div(self.n, TILE * tiles),
            )
            stage_bytes = partial_bytes(self.k, _WARPS, tiles, 1, self.has_layer_norm)
        flags = {
            "HAS_RMS_NORM": self.epsilon is not None and not self.has_layer_norm,
            "HAS_LAYER_NORM": self.has_layer_norm,
            "SENDS_NORMED": self.sends_normed,
            "HAS_BIAS": self.has_bias,
            "GATED": is_gated,
            "READS_RESIDUAL": reads_residual,
            "RECEIVES_RESIDUAL": self.receives_residual,
        }
        source, sink = ("float" if is_wide else "Element" for is_wide in self.are_wide)
        members = (
            f"using Codec = {codec}; using Input = {source}; using Output = {sink};"
            f" {_constants(N=self.n, K=self.k, **sizes, **flags)}"
            f" static constexpr float EPSILON = {self.epsilon or 0};"
            f" static __device__ float epilogue(float first, float second) {{ {function_body(self.epilogue)} }}"
        )
        return _Placed(members, "multiply<{}>(ctx, residual)", stage_bytes, end) if fits and codec else None


class _Attention(NamedTuple):
    cache: torch.dtype
    heads: int
    head_size: int
    appends: bool
    reach: int  # of the bias, or -1
    scale: float

    @classmethod
    def of(cls, step: DecodeAttention) -> "_Attention | None":
        reach, head_size = -1 if step.bias is None else step.bias.shape[1] // 2, step.out.shape[1] // step.heads
        is_known = uses_only(step, "queries kv_cache out heads slots new_kv bias beams scale")
        fits = is_known and step.kv_cache.itemsize == 2 and head_size in (32, 64, 128)
        appends = step.new_kv is not None
        return cls(step.kv_cache.dtype, step.heads, head_size, appends, reach, step.scale) if fits else None

    def placed(self, grid: "_Grid") -> "_Placed":
        constants = _constants(HEADS=self.heads, HEAD_SIZE=self.head_size, APPENDS=self.appends, REACH=self.reach)
        members = f"using Cache = {dtype_name(self.cache)}; {constants} static constexpr float SCALE = {self.scale};"
        return _Placed(members, "attend<{}>(ctx, slots)", 4 * (_WARPS + 2) * (self.head_size + 2), 0)


_Kind = _Matmul | _Attention


class _Grid(NamedTuple):
    blocks: int
    slots: int  # the most that it takes
    residual_blocks: int  # one for each tile of the residual stream


class _Placed(NamedTuple):
    """A kind of step, on a grid."""

    members: str  # of its struct
    call: str
    stage_bytes: int
    end: int  # of the thread blocks that take its matmul


def launch(run: Run, gpu: Gpu, shared_bytes: int) -> Launch | None:
    """None if it declines. It loads the kernels for all numbers of slots, so that no later batch has to wait."""
    steps, kinds = [node.step for node in run.nodes], _kinds_of(run)
    tensors = (x for step in steps for x in (_matrix(step), *_vectors(step)))
    if len(kinds) < len(steps) or not all(x.is_contiguous() and x.data_ptr() % 16 == 0 for x in tensors):
        return None
    heads = max(kind.heads for kind in kinds if isinstance(kind, _Attention))
    linears, chosen = [step for step in steps if isinstance(step, Linear)], None
    is_bfloat16 = all(step.precision == torch.bfloat16 for step in linears)
    # The tensor cores win even for one slot, if the weights can wait for them decoded, in registers.
    skips_gemv = is_bfloat16 and all(map(is_small, linears)) and gpu.sm_count >= _MANY_SMS
    for slots in (*(() if skips_gemv else _GEMV_SLOTS), _MOST_SLOTS):
        element = torch.bfloat16 if is_bfloat16 and slots == _MOST_SLOTS else torch.float32  # float16 lacks the range
        kernel = _kernel(kinds, _Grid(gpu.sm_count, slots, run.leaving.shape[1] // TILE), heads, element)
        if kernel and kernel.shared_bytes <= shared_bytes:
            gpu.load(kernel)
            if not chosen and run.slots.count <= min(slots, gpu.sm_count // heads):
                chosen = _launch(kernel, run, kinds, slots, element, gpu)
    return chosen


def _kinds_of(run: Run) -> tuple[_Kind, ...]:
    """Of the steps that it can take."""
    is_post_norm = any(isinstance(step, Linear) and step.normed is not None for step, *_ in run.nodes)
    kinds = (
        _Matmul.of(node.step, node, is_post_norm) if isinstance(node.step, Linear) else _Attention.of(node.step)
        for node in run.nodes
    )
    return tuple(filter(None, kinds))


def _launch(
    kernel: CudaKernel, run: Run, kinds: tuple[_Kind, ...], tokens: int, element: torch.dtype, gpu: Gpu
) -> Launch:
    device, columns, column_bytes = run.leaving.device, run.nodes[-1].out.end, tokens * element.itemsize
    exchange = torch.full((2, columns * column_bytes // 4), -1, dtype=torch.int32, device=device)
    operands = [(_matrix(node.step), _joined(_vectors(node.step))) for node in run.nodes]
    matmuls = [index for index, node in enumerate(run.nodes) if isinstance(node.step, Linear)]
    later = matmuls[_MATMULS_AHEAD[tokens == _MOST_SLOTS] :] if gpu.l2_bytes >= _ROOMY_L2 else []
    ahead = {i: _ranges(run.nodes[j], operands[j], column_bytes) for i, j in zip(matmuls, later, strict=False)}
    numbers, table = _numbered(kinds), bytearray()
    for index, (node, kind) in enumerate(zip(run.nodes, kinds, strict=True)):
        addresses = (0 if x is None else x.data_ptr() for x in operands[index])
        starts = node.input.start, node.second.start, node.out.start
        table += _STEP.pack(*addresses, *ahead.get(index, [0] * 6), numbers[kind], *starts)
    arguments = {
        "table": torch.frombuffer(table, dtype=torch.uint8).to(device),
        "count": len(run.nodes),
        "elements": exchange,
        "buffer_elements": columns * tokens,
        "launches": exchange.new_zeros(gpu.sm_count),
        "tokens": run.slots.count,
        **rows_of(entering=run.entering, leaving=run.leaving),
        **slot_arguments(run.slots),
    }
    reached = tuple(x for pair in operands for x in pair if x is not None)
    return Launch(kernel, (gpu.sm_count,), arguments, _WARPS, reached=reached)


@lru_cache(maxsize=64)
def _kernel(kinds: tuple[_Kind, ...], grid: _Grid, heads: int, element: torch.dtype) -> CudaKernel | None:
    numbers = _numbered(kinds)
    if len(placed := [*filter(None, (kind.placed(grid) for kind in numbers))]) < len(numbers):
        return None
    stage_bytes = round_up(max(x.stage_bytes for x in placed), 128)
    defines = (
        ("TOKENS", grid.slots),
        ("Element", dtype_name(element)),
        ("BLOCKS", grid.blocks),
        ("SPARE_BLOCKS", grid.slots * heads if grid.slots in _GEMV_SLOTS else grid.blocks - max(x.end for x in placed)),
        ("STAGE_BYTES", stage_bytes),
        ("KINDS", " ".join(f"struct Kind{i} {{ {x.members} }};" for i, x in enumerate(placed))),
        ("CASES", " ".join(f"case {i}: taken += {x.call.format(f'Kind{i}')}; break;" for i, x in enumerate(placed))),
        ("LAST_KIND", f"Kind{numbers[kinds[-1]]}"),
        *STATE_DEFINES,
    )
    shared_bytes = 2 * stage_bytes + len(kinds) * _STEP.size
    return CudaKernel("persistent.cu", "persistent", defines, shared_bytes, is_cooperative=True)


def _numbered(kinds: tuple[_Kind, ...]) -> dict[_Kind, int]:
    return {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}


def _matrix(step: Linear | DecodeAttention) -> Tensor:
    return step.weight.data if isinstance(step, Linear) else step.kv_cache


def _vectors(step: Linear | DecodeAttention) -> list[Tensor]:
    norm = step.norm if isinstance(step, Linear) else None
    return [x for x in (*((norm.weight, norm.bias) if norm else ()), step.bias) if x is not None]


def _joined(vectors: list[Tensor]) -> Tensor | None:
    return torch.cat(vectors) if len(vectors) > 1 else next(iter(vectors), None)


def _ranges(node: Node, operands: tuple[Tensor, Tensor | None], column_bytes: int) -> list[int]:
    """The start and the size of each thing that a matmul will want in L2."""
    matrix, vector = ((0, 0) if x is None else (x.data_ptr(), min(x.nbytes, _MOST_PREFETCHED)) for x in operands)
    return [*matrix, *vector, node.input.start * column_bytes, (node.out.end - node.input.start) * column_bytes]


def _constants(**values: int) -> str:
    return f"static constexpr int {', '.join(f'{name} = {int(value)}' for name, value in values.items())};"

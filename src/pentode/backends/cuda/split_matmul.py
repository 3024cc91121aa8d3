"""The routes of a linear step through split_matmul.cu. Triton's GEMM is their partner."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from pentode.backends.cuda.compilers import CudaKernel
from pentode.backends.cuda.epilogues import epilogue_defines
from pentode.backends.cuda.halves import last_arguments
from pentode.backends.fields import uses_only
from pentode.backends.triton.launch import Launch, Scratch, rows_of
from pentode.backends.triton.norm import norm_arguments
from pentode.core.facts import dtype_name
from pentode.core.sizes import ceil_div, round_up
from pentode.formats import INT8, Q4_0, Q8_0, Format
from pentode.ir.plan import Linear, has_aligned_rows

SLICE, TILE = 64, 16  # columns and weight rows, as in fragments.cuh
# Up to here latency decides, and this kernel takes in the norm and loads its weights beside the kernel before.
_SMALL_MATRIX = 2**22
_MOST_READY = 5  # tiles of a slice that a lane's registers hold in bfloat16
_MOST_WARPS = 16
_MOST_PRODUCTS = 16  # of a tile and an octet, whose sums a lane's registers hold
_MOST_WORK = 2**14  # those products times K


class Codecs(NamedTuple):
    """For one matrix, by their names in the sources."""

    gemv: str | None  # in row_codecs.cuh
    streamed: str | None  # in fragments.cuh: one that works on weights as they come
    ready: str | None  # and one that decodes them ahead

    def for_tiles(self, columns: int, tiles: int, most_warps: int) -> str | None:
        return self.ready if self.ready and tiles <= _most_ready_tiles(columns, most_warps) else self.streamed


_CODECS: dict[Format, Codecs] = {
    Q4_0: Codecs("Blocks<4>", "Int8<4, float16>", "Bfloat16<Packed<4, float16>>"),
    Q8_0: Codecs("Blocks<8>", "Int8<8, float16>", "Bfloat16<Packed<8, float16>>"),
    INT8: Codecs(None, "Int8<8, float>", "Bfloat16<Packed<8, float>>"),
    torch.float16: Codecs("Dense<float16>", "Tf32<float16>", None),
    torch.bfloat16: Codecs("Dense<bfloat16>", "Tf32<bfloat16>", "Bfloat16<Dense<bfloat16>>"),
}


def codecs_of(step: Linear) -> Codecs | None:
    """Those that round the step's operands no more than it allows."""
    weight, known = step.weight, "x weight out norm epilogue precision fine_input bias"
    is_known = uses_only(step, f"{known} normed" if has_layer_norm(step) else known)
    if not (weight.format in _CODECS and is_known and uses_only(step.norm, "weight epsilon bias")):
        return None
    codecs, is_bfloat16 = _CODECS[weight.format], step.precision == torch.bfloat16 and step.x.dtype != torch.float16
    if step.may_round_input or (weight.format == step.precision and weight.columns % 16 == 0):
        return codecs if is_bfloat16 else codecs._replace(ready=None)
    # A LayerNorm's outliers would spoil the 8-bit blocks in which the other two codecs take the input.
    reads_outliers = weight.has_integer_codes and has_layer_norm(step)
    is_held = is_bfloat16 and _most_ready_tiles(weight.columns, _MOST_WARPS)
    return Codecs(None, None, codecs.ready) if reads_outliers and is_held else None


def has_layer_norm(step: Linear) -> bool:
    return step.norm is not None and step.norm.bias is not None


def sharers_of(columns: int, most_warps: int) -> int:
    """The warps that split K."""
    slices = ceil_div(columns, SLICE)
    return ceil_div(slices, ceil_div(slices, most_warps))


def _most_ready_tiles(columns: int, most_warps: int) -> int:
    return _MOST_READY // ceil_div(ceil_div(columns, SLICE), most_warps)


def partial_bytes(columns: int, warps: int, tiles: int, octets: int, layer_norm: bool) -> int:
    """The size of a `SplitK`."""
    sharers, moments = sharers_of(columns, warps), 2 * ceil_div(columns, SLICE) if layer_norm else 0
    return 4 * 8 * octets * (sharers * (TILE * tiles + 4) + max(round_up(sharers, 4), moments))


@dataclass(frozen=True)
class SplitMatmul:
    most_rows: int
    tiles: int
    octets: int

    @property
    def products(self) -> int:
        return self.tiles * self.octets

    def cost(self, step: Linear) -> float:
        """A thread block decodes each tile, loads and perhaps normalizes each octet, and multiplies every pair."""
        norm = 0.35 * self.octets**2 + 3 * (self.tiles >= _MOST_READY)  # beside its weights, so many tiles spill
        return 2 * self.tiles + self.octets / 2 + self.products / 4 + (norm if step.norm else 0)

    def suits(self, step: Linear) -> bool:
        return len(step.x) <= self.most_rows

    def launches(self, step: Linear, scratch: Scratch) -> list[Launch]:
        weight, warps = step.weight, sharers_of(step.weight.columns, _MOST_WARPS)
        codecs, layer_norm = codecs_of(step), has_layer_norm(step)
        defines = (
            *epilogue_defines(step),
            ("Input", dtype_name(step.x.dtype)),
            ("Weights", codecs and codecs.for_tiles(weight.columns, self.tiles, warps)),
            ("COLUMNS", weight.columns),
            ("BLOCK_WARPS", warps),
            ("BLOCK_TILES", self.tiles),
            ("BLOCK_OCTETS", self.octets),
            ("RMS_NORM", int(step.norm is not None and not layer_norm)),
            ("LAYER_NORM", int(layer_norm)),
            ("KEEPS_NORMED", int(step.normed is not None)),
        )
        shared_bytes = partial_bytes(weight.columns, warps, self.tiles, self.octets, layer_norm)
        kernel = CudaKernel("split_matmul.cu", "split_matmul", defines, shared_bytes)
        arguments = rows_of(x=step.x, normed=step.normed) | norm_arguments(step.norm)
        grid = ceil_div(weight.rows, TILE * self.tiles), ceil_div(len(step.x), 8 * self.octets)
        return [Launch(kernel, grid, arguments | last_arguments(step), warps)]


def split_routes(step: Linear, sm_count: int) -> list[SplitMatmul]:
    """For each number of rows, the grid of one wave whose thread blocks have least to do.

    Each reads all of its tokens' input, so the routes end where a tiled GEMM is quicker.
    """
    weight, codecs, routes = step.weight, codecs_of(step), []
    most_tiles = _MOST_PRODUCTS if codecs and codecs.streamed else _most_ready_tiles(weight.columns, _MOST_WARPS)
    for rows in (8, 16, 32, 64, 128, 256):
        choices = [
            SplitMatmul(rows, ceil_div(weight.rows, TILE * max(sm_count * 8 * octets // rows, 1)), octets)
            for octets in (1, 2, 4)
            if 8 * octets <= rows
        ]
        best = min(choices, key=lambda route: (route.products > _MOST_PRODUCTS, route.cost(step)))
        if rows > 32 and (best.products >= _MOST_PRODUCTS or best.products * weight.columns > _MOST_WORK):
            break
        routes.append(replace(best, tiles=min(best.tiles, _MOST_PRODUCTS // best.octets, most_tiles)))
    return routes


def is_small(step: Linear) -> bool:
    return step.weight.rows * step.weight.columns <= _SMALL_MATRIX


def accepts(step: Linear) -> bool:
    return codecs_of(step) is not None and step.is_aligned and (step.normed is None or has_aligned_rows(step.normed))

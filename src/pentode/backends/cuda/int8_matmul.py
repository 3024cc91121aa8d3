"""The routes of a linear step through int8_matmul.cu. Triton's float matmul is their partner."""

from dataclasses import dataclass

import torch

from pentode.backends.cuda.compilers import CudaKernel
from pentode.backends.cuda.epilogues import epilogue_defines
from pentode.backends.fields import uses_only
from pentode.backends.triton.launch import Launch, Scratch
from pentode.backends.triton.planes import Planes
from pentode.core.facts import dtype_name
from pentode.core.sizes import ceil_div, round_up
from pentode.formats import BLOCK, PACKED_FORMATS, format_name
from pentode.ir.plan import Linear

_SOURCE = "int8_matmul.cu"
# As in the source.
_ROUND_BLOCKS = 4
_TILE_N = 16
_TILE = 8


@dataclass(frozen=True)
class Int8Matmul:
    most_rows: int
    tokens: int  # in a thread block
    rounds_first: bool  # in a kernel of its own; otherwise every thread block rounds the activations for itself
    most_outputs: int = 0  # admits more rows if there are few weight rows, which make too few of Triton's tiles

    def suits(self, step: Linear) -> bool:
        return len(step.x) <= self.most_rows or len(step.x) * max(step.weight.rows, 1024) <= self.most_outputs

    def launches(self, step: Linear, scratch: Scratch) -> list[Launch]:
        rows, blocks = len(step.x), step.weight.columns // BLOCK
        warps = max(4, min(ceil_div(blocks, _ROUND_BLOCKS), 16))
        defines, before = (*self._defines(step), ("BLOCKS", blocks), ("WARPS", warps)), []
        inputs = {"x": step.x, "x_stride": step.x.stride(0), "norm_weight": step.norm.weight if step.norm else None}
        if self.rounds_first:
            padded = round_up(rows, _TILE)
            rounded = {
                "codes": scratch("codes", torch.int8, padded, blocks * BLOCK),
                "scales": scratch("scales", torch.float32, padded, blocks),
                "squares": scratch("squares", torch.float32, padded),
            }
            kernel = CudaKernel(_SOURCE, "round_rows", defines)
            before.append(Launch(kernel, (rows,), inputs | rounded, warps=min(ceil_div(blocks, 8), 16)))

        codes, _, scales, _ = Planes(step.weight.block_format).of(step.weight.data, step.weight.rows)
        arguments = {
            "weight_codes": codes,
            "weight_scales": scales,
            "n": step.weight.rows,
            "out": step.out,
            "out_stride": step.out.stride(0),
            "tokens": rows,
            "epsilon": step.norm.epsilon if step.norm else 0.0,
            **(rounded if self.rounds_first else inputs),
        }
        grid = ceil_div(step.weight.rows, _TILE_N), ceil_div(rows, self.tokens)
        return [*before, Launch(CudaKernel(_SOURCE, "int8_matmul", defines), grid, arguments, warps)]

    def _defines(self, step: Linear) -> tuple[tuple[str, object], ...]:
        return (
            *epilogue_defines(step),
            ("Input", dtype_name(step.x.dtype)),
            ("Codec", format_name(step.weight.format)),
            ("TOKENS", self.tokens),
            ("ROUNDED", int(self.rounds_first)),
            ("NORMALIZES", int(step.norm is not None)),
        )


INT8_ROUTES = (
    Int8Matmul(most_rows=2, tokens=2, rounds_first=False),
    Int8Matmul(most_rows=8, tokens=8, rounds_first=False),
    Int8Matmul(most_rows=64, tokens=16, rounds_first=True, most_outputs=256 * 1024),
)


def accepts(step: Linear) -> bool:
    if not uses_only(step, "x weight out norm epilogue precision fine_input") or not uses_only(
        step.norm, "weight epsilon"
    ):
        return False
    return step.may_round_input and step.is_aligned and step.weight.format in PACKED_FORMATS.values()

"""The routes of a linear step through packed_product.cu. Triton's float product is their partner."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from pentode.backends.cuda.compilers import CudaKernel
from pentode.backends.plan import Linear
from pentode.backends.triton.launch import Launch, Scratch
from pentode.backends.triton.planes import weight_arguments
from pentode.core.facts import dtype_name
from pentode.core.sizes import ceil_div, round_up
from pentode.formats import BLOCK, format_name
from pentode.formula import Formula, epilogues
from pentode.formula.expression import PYTHON, Spelling

SPELLING: Spelling = {**PYTHON, "constant": "{!r}f", "abs": "fabsf({})", "exp": "__expf({})", "where": "{} ? {} : {}"}

# As in the source.
_DEPTH = 4
_FEATURES = 16
_TILE = 8


@dataclass(frozen=True)
class Int8Product:
    most_rows: int
    tiles: int  # of 8 rows, in a thread block
    rounds_first: bool  # in a kernel of its own; otherwise every thread block rounds the activations for itself

    def suits(self, step: Linear) -> bool:
        return len(step.x) <= self.most_rows

    def launches(self, step: Linear, scratch: Scratch) -> list[Launch]:
        rows, blocks = len(step.x), step.weight.columns // BLOCK
        defines = self._defines(step)
        inputs = {"x": step.x, "x_stride": step.x.stride(0), "norm_weight": step.norm.weight if step.norm else None}
        rounded: dict[str, Any] = dict.fromkeys(("codes", "scales", "squares"))
        before = []
        if self.rounds_first:
            padded = round_up(rows, _TILE)
            rounded["codes"] = scratch("codes", torch.int8, padded, blocks * BLOCK)
            rounded["scales"] = scratch("scales", torch.float32, padded, blocks)
            rounded["squares"] = scratch("squares", torch.float32, padded)
            kernel = CudaKernel("packed_product.cu", "round_rows", defines)
            before.append(
                Launch(kernel, (rows,), {**inputs, "blocks": blocks, **rounded}, min(ceil_div(blocks, 8), 16))
            )

        weights = weight_arguments(step.weight)
        arguments = {
            "weight_codes": weights["weights"],
            "weight_scales": weights["scales"],
            "features": step.weight.rows,
            "blocks": blocks,
            **inputs,
            "epsilon": step.norm.epsilon if step.norm else 0.0,
            **rounded,
            "out": step.out,
            "out_stride": step.out.stride(0),
            "tokens": rows,
        }
        grid = ceil_div(step.weight.rows, _FEATURES), ceil_div(rows, _TILE * self.tiles)
        partial_bytes = 4 * (_TILE * self.tiles * 20 + _TILE)
        kernel = CudaKernel("packed_product.cu", "packed_product", defines, shared_bytes_per_warp=partial_bytes)
        return [*before, Launch(kernel, grid, arguments, warps=max(4, min(ceil_div(blocks, _DEPTH), 16)))]

    def _defines(self, step: Linear) -> tuple[tuple[str, object], ...]:
        return (
            ("Input", dtype_name(step.x.dtype)),
            ("Output", dtype_name(step.out.dtype)),
            ("Codec", format_name(step.weight.format)),
            ("TILES", self.tiles),
            ("ROUNDED", int(self.rounds_first)),
            ("NORMALIZES", int(step.norm is not None)),
            ("GATED", int(epilogues.is_gated(step.epilogue))),
            ("READS_RESIDUAL", int(epilogues.reads_residual(step.epilogue))),
            ("EPILOGUE", _function_body(step.epilogue)),
        )


INT8_ROUTES = (Int8Product(8, tiles=1, rounds_first=False), Int8Product(64, tiles=4, rounds_first=True))


def accepts(step: Linear) -> bool:
    is_aligned = step.x.data_ptr() % 16 == 0 and step.x.stride(0) * step.x.dtype.itemsize % 16 == 0
    return step.may_round_input and is_aligned


@cache
def _function_body(epilogue: Formula) -> str:
    lines, result = epilogue.spell(SPELLING)
    inputs = [f"{name} = {parameter}" for name, parameter in zip(epilogue.inputs, ("first", "second"), strict=False)]
    return "".join(f"const auto {line}; " for line in inputs + lines) + f"return {result};"

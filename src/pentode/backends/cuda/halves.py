"""What the routes whose sources include halves.cuh share."""

from typing import Any

import torch
from torch import Tensor

from pentode.backends.cuda.epilogues import epilogue_defines
from pentode.backends.plan import Linear
from pentode.core.facts import dtype_name
from pentode.formats import BLOCK

PROCESSORS = 132  # of the cards that the routes were tuned on
PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}


def accepts(step: Linear) -> bool:
    if step.norm:
        return step.weight.is_packed and step.precision in PTX_TYPES
    return step.weight.is_packed and step.x.dtype in PTX_TYPES and step.is_aligned


def header_defines(step: Linear, x: Tensor, weights: dict[str, Any]) -> tuple[tuple[str, object], ...]:
    return (
        *epilogue_defines(step),
        ("Input", dtype_name(x.dtype)),
        ("INPUT_PTX", f'"{PTX_TYPES[x.dtype]}"'),
        ("Scale", dtype_name(weights["scales"].dtype)),
        ("BITS", weights["BITS"]),
    )


def last_arguments(step: Linear, weights: dict[str, Any]) -> dict[str, Any]:
    """Those that follow the activations and the codes."""
    return {
        "scales": weights["scales"],
        "blocks": step.weight.columns // BLOCK,
        "tokens": len(step.x),
        "features": step.weight.rows,
        "out": step.out,
        "out_stride": step.out.stride(0),
    }

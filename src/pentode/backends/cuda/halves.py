"""What the routes whose sources include halves.cuh share."""

from typing import Any

import torch
from torch import Tensor

from pentode.backends.cuda.epilogues import epilogue_defines
from pentode.backends.fields import uses_only
from pentode.backends.triton.linear import prepares_input
from pentode.backends.triton.planes import Planes
from pentode.core.facts import dtype_name
from pentode.formats import BLOCK
from pentode.ir.plan import Linear

PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}
_MANTISSA_BITS = {None: 0, torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


def accepts(step: Linear) -> bool:
    if not uses_only(
        step, "x weight out norm epilogue precision fine_input bias normed"
    ):  # a norm is a launch of its own
        return False
    if not (step.weight.has_integer_codes or step.weight.is_finite_float8) or planes_of(step).low_bits < 4:
        return False
    dtypes = PTX_TYPES if step.weight.has_integer_codes else [torch.bfloat16]  # float16 lacks a float8 scale's range
    return step.precision in dtypes if prepares_input(step) else step.x.dtype in dtypes and step.is_aligned


def planes_of(step: Linear) -> Planes:
    return Planes(step.weight.block_format)


def input_defines(dtype: torch.dtype) -> tuple[tuple[str, object], ...]:
    """For mma.cuh."""
    return ("Input", dtype_name(dtype)), ("INPUT_PTX", f'"{PTX_TYPES[dtype]}"')


def header_defines(step: Linear, x: Tensor) -> tuple[tuple[str, object], ...]:
    planes, stored_as = planes_of(step), step.weight.block_format
    factors, minimum = stored_as.scale.factors, stored_as.minimum
    return (
        *epilogue_defines(step),
        *input_defines(x.dtype),
        ("Scale", dtype_name(stored_as.scale_dtype)),
        ("LOW_BITS", planes.low_bits),
        ("HIGH_BITS", planes.high_bits),
        ("MANTISSA_BITS", _MANTISSA_BITS[stored_as.code_dtype]),
        ("BLOCKS", step.weight.columns // BLOCK),
        ("SUPERBLOCK", stored_as.blocks),
        ("BLOCK_GROUPS", stored_as.groups),
        ("FACTORS", stored_as.factor_count),
        ("FACTOR_ZERO", factors.zero if factors else 0),
        ("MINIMUM_SIGN", 0 if not minimum else -1 if minimum.is_negated else 1),
    )


def last_arguments(step: Linear) -> dict[str, Any]:
    """Those that follow the activations."""
    return {
        "weights": step.weight.data,
        "bias": step.bias,
        "tokens": len(step.x),
        "n": step.weight.rows,
        "out": step.out,
        "out_stride": step.out.stride(0),
    }

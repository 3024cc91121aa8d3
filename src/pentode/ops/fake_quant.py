"""TensorFlow's fake quantization, to the bit: the order of the operations matters. Its gradients are derived."""

from functools import partial

import torch

from pentode.formula import Expr
from pentode.formula.derivatives import gradients_of
from pentode.formula.expression import Operand
from pentode.formula.functions import cast, clamp, floor, sum, where, with_gradient
from pentode.ops.declare import Alike, Float, Int, PerChannel, Scalar, operator

BITS = {"num_bits must be from 2 to 16": lambda num_bits: 2 <= num_bits <= 16}

_with_tensors = operator([torch.float32], BITS)
_with_numbers = operator([torch.float32], BITS | {"min must be below max": lambda min, max: min < max})


def fake_quantize(
    x: Expr, low: Operand, high: Operand, num_bits: Operand, narrow_range: bool, divides: bool = False
) -> Expr:
    """`divides` by the scale, or multiplies by its inverse: the two round differently."""
    first, last = int(narrow_range), (1 << cast(num_bits, torch.int32)) - 1
    scale, inverse = (high - low) / (last - first), (last - first) / (high - low)
    exact_zero = clamp(first - low / scale, first, last)
    zero = floor(exact_zero) + (exact_zero - floor(exact_zero) >= 0.5)  # adding a half first could round up
    bottom, top = (first - zero) * scale, (last - zero) * scale

    raised = where(x < bottom, bottom, x)  # cheaper than clamp, which must look for NaN in its bounds
    height = where(raised > top, top, raised) - bottom
    y = floor(((height / scale if divides else height * inverse) - (zero - first)) + 0.5) * scale
    is_unset = (low == 0) & (high == 0)
    passes = ((bottom <= x) & (x <= top)) | is_unset
    return with_gradient(where(is_unset, 0, y), x * passes + low * (x < bottom) + high * (x > top))


def _gradients(g: Expr, x: Expr, low: Expr, high: Expr, num_bits: Operand, narrow: bool) -> tuple[Expr, Expr, Expr]:
    dx, dlow, dhigh = gradients_of(partial(fake_quantize, num_bits=num_bits, narrow_range=narrow), g, x, low, high)
    return dx, sum(dlow, per=low), sum(dhigh, per=high)


@_with_numbers
def fake_quant_with_min_max_args(
    input_data: Alike, min: Float = -6, max: Float = 6, num_bits: Int = 8, narrow_range: bool = False
) -> Expr:
    """Round to 2^num_bits levels over [min, max], which is shifted so that 0 is a level."""
    return fake_quantize(input_data, min, max, num_bits, narrow_range)


@_with_numbers
def fake_quant_with_min_max_args_gradient(
    input_gradients: Alike,
    input_data: Alike,
    min: Float = -6,
    max: Float = 6,
    num_bits: Int = 8,
    narrow_range: bool = False,
) -> Expr:
    """The gradient where input_data lies within the shifted range, and 0 elsewhere."""
    return gradients_of(lambda x: fake_quantize(x, min, max, num_bits, narrow_range), input_gradients, input_data)[0]


@_with_tensors
def fake_quant_with_min_max_vars(
    input_data: Alike, input_min: Scalar, input_max: Scalar, num_bits: Int = 8, narrow_range: bool = False
) -> Expr:
    """As fake_quant_with_min_max_args, over a range that may be learnt."""
    return fake_quantize(input_data, input_min, input_max, num_bits, narrow_range, divides=True)


@_with_tensors
def fake_quant_with_min_max_vars_gradient(
    input_gradients: Alike,
    input_data: Alike,
    input_min: Scalar,
    input_max: Scalar,
    num_bits: Int = 8,
    narrow_range: bool = False,
) -> tuple[Expr, Expr, Expr]:
    """The gradients of input_data, input_min and input_max. Each end gathers those of the values beyond it."""
    return _gradients(input_gradients, input_data, input_min, input_max, num_bits, narrow_range)


@_with_tensors
def fake_quant_with_min_max_vars_per_channel(
    input_data: Alike, input_min: PerChannel, input_max: PerChannel, num_bits: Int = 8, narrow_range: bool = False
) -> Expr:
    """As fake_quant_with_min_max_vars, with a range for each index of the last axis."""
    return fake_quantize(input_data, input_min, input_max, num_bits, narrow_range)


@_with_tensors
def fake_quant_with_min_max_vars_per_channel_gradient(
    input_gradients: Alike,
    input_data: Alike,
    input_min: PerChannel,
    input_max: PerChannel,
    num_bits: Int = 8,
    narrow_range: bool = False,
) -> tuple[Expr, Expr, Expr]:
    """The gradients of input_data, input_min and input_max, with a range for each index of the last axis."""
    return _gradients(input_gradients, input_data, input_min, input_max, num_bits, narrow_range)

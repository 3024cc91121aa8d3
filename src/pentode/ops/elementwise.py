"""Elementwise operators, and their gradients as operators of their own."""

import torch

from pentode.core.facts import FLOATS
from pentode.formula import Expr, functions
from pentode.formula.derivatives import gradients_of
from pentode.formula.expression import Rules
from pentode.ops.declare import ANY, Alike, Broadcast, Condition, Overwritten, operator


@operator(FLOATS)
def atan(x: Alike) -> Expr:
    """The arctangent."""
    return functions.atan(x)


@operator(FLOATS)
def asin(x: Alike) -> Expr:
    """The arcsine, or NaN outside [-1, 1]."""
    return functions.asin(x)


@operator(FLOATS)
def acosh(x: Alike) -> Expr:
    """The inverse hyperbolic cosine, or NaN below 1."""
    return functions.acosh(x)


@operator(FLOATS)
def inv(x: Alike) -> Expr:
    """1 / x"""
    return 1 / x


@operator(FLOATS)
def atan2(y: Alike, x: Alike) -> Expr:
    """The angle of the point (x, y), with C's rules for signed zeros and infinities."""
    return functions.atan2(y, x)


@operator(FLOATS)
def atan_grad(head: Alike, input_x: Alike) -> Expr:
    """head / (1 + input_x^2)"""
    return gradients_of(functions.atan, head, input_x)[0]


@operator(FLOATS)
def asin_grad(x: Alike, dy: Alike) -> Expr:
    """dy / sqrt(1 - x^2)"""
    return gradients_of(functions.asin, dy, x)[0]


@operator(FLOATS)
def acosh_grad(y: Alike, dy: Alike) -> Expr:
    """dy / sinh(y), where y is the result of acosh"""
    return dy / functions.sinh(y)


@operator([*FLOATS, torch.int32, torch.int8])
def inv_grad(input_y: Alike, input_dy: Alike) -> Expr:
    """-input_dy * input_y^2, where input_y is the result of inv"""
    return -input_dy * input_y * input_y


@operator(ANY)
def minimum(input1: Broadcast, input2: Broadcast) -> Expr:
    """The smaller value, or NaN if either is. The two broadcast."""
    return functions.minimum(input1, input2)


@operator([*FLOATS, torch.int32], {"one gradient must be asked for": lambda grad_x, grad_y: grad_x or grad_y})
def minimum_ad(
    head: Alike, data_x: Alike, data_y: Alike, grad_x: bool = True, grad_y: bool = True
) -> Expr | tuple[Expr, ...]:
    """The gradients of minimum that are asked for. A tie's goes to data_x, and a NaN's to data_y."""
    dx, dy = gradients_of(functions.minimum, head, data_x, data_y)
    return (dx, dy) if grad_x and grad_y else dx if grad_x else dy


@operator(ANY)
def assign_sub(data1: Overwritten, data2: Alike) -> Expr:
    """data1 -= data2"""
    return data1 - data2


@operator(ANY)
def select(condition: Condition, x1: Alike, x2: Alike) -> Expr:
    """x1 where the condition is not 0, else x2. The condition broadcasts to their shape."""
    return functions.where(condition, x1, x2)


@operator([torch.bool])
def logical_or(input1: Alike, input2: Alike) -> Expr:
    """input1 | input2"""
    return input1 | input2


_REDUCTIONS: Rules[Expr] = {"none": lambda terms: terms, "sum": functions.sum, "mean": functions.mean}


@operator(FLOATS, {"reduction must be 'none', 'sum' or 'mean'": lambda reduction: reduction in _REDUCTIONS})
def l1_loss(inputs: Alike, target: Alike, reduction: str = "none") -> Expr:
    """|inputs - target|, or its sum or mean."""
    return _REDUCTIONS[reduction](abs(inputs - target))

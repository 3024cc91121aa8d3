"""Formulas that finish a matmul. Their parameter names say what they read.

`product` is an element of the product; `residual` is what the output held before; `gate` and `up` are the product's
columns 2j and 2j + 1, which make output column j.
"""

from collections.abc import Callable
from functools import cache

import torch

from pentode.formula.expression import Expr
from pentode.formula.formula import Formula
from pentode.formula.tracing import TensorType, trace


def _epilogue(function: Callable[..., Expr]) -> Formula:
    return trace(function, [TensorType(torch.float32)] * function.__code__.co_argcount).formula


@_epilogue
def plain(product: Expr) -> Expr:
    return product


@_epilogue
def add_residual(product: Expr, residual: Expr) -> Expr:
    return residual + product


@_epilogue
def scale_residual(product: Expr, residual: Expr) -> Expr:
    return residual * product


@cache
def activation(function: Callable[[Expr], Expr], gated: bool) -> Formula:
    def activate(product: Expr) -> Expr:
        return function(product)

    def gated_activate(gate: Expr, up: Expr) -> Expr:
        return function(gate) * up

    return _epilogue(gated_activate if gated else activate)


def is_gated(epilogue: Formula) -> bool:
    return "gate" in epilogue.inputs


def reads_residual(epilogue: Formula) -> bool:
    return "residual" in epilogue.inputs

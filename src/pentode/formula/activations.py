"""T5's activations, said with the few primitives that a matmul's epilogue may use."""

import math
from collections.abc import Callable, Mapping

from pentode.formula.expression import Expr
from pentode.formula.functions import exp, sigmoid, where


def relu(x: Expr) -> Expr:
    return where(x <= 0, 0, x)  # this way round, NaN passes through


def silu(x: Expr) -> Expr:
    return x * sigmoid(x)


def gelu_tanh(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u: one exponential, and no cancellation for negative x.
    scale = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * (scale + scale * 0.044715 * (x * x)))


def gelu(x: Expr) -> Expr:
    # The normal tail by Abramowitz and Stegun's 26.2.17, good to 7.5e-8.
    t = 1 / (1 + 0.2316419 * abs(x))
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    tail = series * exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return x * where(x < 0, tail, 1 - tail)


# By their names in transformers.
ACTIVATIONS: Mapping[str, Callable[[Expr], Expr]] = {
    "relu": relu,
    "gelu": gelu,
    "gelu_new": gelu_tanh,
    "gelu_fast": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
    "silu": silu,
    "swish": silu,
}

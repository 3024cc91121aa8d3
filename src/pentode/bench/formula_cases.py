"""The cases of the operators that are formulas."""

import ast
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pentode.bench.case import Case, Inputs, Setting


def _shrink(x: Tensor, threshold: Tensor | float) -> Tensor:
    return x.sign() * (x.abs() - threshold).clamp(min=0)


def _proximal(point: Tensor, rate: Tensor | float, l1: float, l2: float) -> Tensor:
    return _shrink(point, rate * l1) / (1 + rate * l2)


def _proximal_adagrad(var: Tensor, accum: Tensor, lr: float, l1: float, l2: float, g: Tensor) -> None:
    rate = lr * accum.addcmul_(g, g).rsqrt()
    var.copy_(_proximal(var - rate * g, rate, l1, l2))


def _adagrad_da(
    var: Tensor, total: Tensor, squares: Tensor, g: Tensor, lr: float, l1: float, l2: float, t: int
) -> None:
    var.copy_(-lr * _shrink(total.add_(g), l1 * t) / (l2 * t * lr + squares.addcmul_(g, g).sqrt()))


def _adadelta(var: Tensor, accum: Tensor, updates: Tensor, g: Tensor, lr: float, rho: float, eps: float) -> None:
    step = g * (updates + eps).sqrt() / (accum.lerp_(g * g, 1 - rho) + eps).sqrt()
    var.sub_(step, alpha=lr)
    updates.lerp_(step * step, 1 - rho)


def _ada_max(var: Tensor, m: Tensor, v: Tensor, g: Tensor, *settings: float) -> None:
    lr, beta1, power, beta2, eps = settings
    v.copy_(torch.maximum(beta2 * v, g.abs()))
    var.addcdiv_(m.lerp_(g, 1 - beta1), v + eps, value=-lr / (1 - power))


def _rms_prop(var: Tensor, ms: Tensor, mom: Tensor, g: Tensor, *settings: float) -> None:
    lr, momentum, rho, eps = settings
    var.sub_(mom.mul_(momentum).addcdiv_(g, (ms.lerp_(g * g, 1 - rho) + eps).sqrt(), value=lr))


def _centered_rms_prop(var: Tensor, mg: Tensor, ms: Tensor, mom: Tensor, g: Tensor, *settings: float) -> None:
    lr, momentum, rho, eps = settings
    variance = ms.lerp_(g * g, 1 - rho) - mg.lerp_(g, 1 - rho).square()
    var.sub_(mom.mul_(momentum).addcdiv_(g, (variance + eps).sqrt(), value=lr))


def _ftrl(var: Tensor, accum: Tensor, linear: Tensor, g: Tensor, *settings: float) -> None:
    lr, l1, l2, *shrinkage, power = settings
    before = accum**-power
    after = accum.addcmul_(g, g) ** -power
    linear.add_((g + 2 * shrinkage[0] * var if shrinkage else g) - (after - before) / lr * var)
    var.copy_(-_shrink(linear, l1) / (after / lr + 2 * l2))


def _agreement(m: Tensor, g: Tensor, beta: float) -> Tensor:
    return g.sign() * m.lerp_(g, 1 - beta).sign()


def _nudged(low: Tensor | float, high: Tensor | float) -> tuple[Any, Any, Any]:
    """The ends of a range of 256 levels, moved so that 0 is one of them, and its step."""
    scale = (high - low) / 255
    zero = (-low / scale + 0.5) // 1
    return -zero * scale, (255 - zero) * scale, scale


def _fake_quant(x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    bottom, top, scale = _nudged(low, high)
    level: Tensor = (x.clamp(bottom, top) / scale + 0.5).floor() * scale
    return level


def _fake_quant_gradient(g: Tensor, x: Tensor, low: Tensor | float, high: Tensor | float) -> tuple[Tensor, ...]:
    bottom, top, _ = _nudged(low, high)
    ends = [(g * side).sum_to_size(low.shape) for side in (x < bottom, x > top)] if isinstance(low, Tensor) else []
    return g * ((bottom <= x) & (x <= top)), *ends


# Among the arguments, x is a tensor in (0.1, 0.9), X one above 1, f one that is always float32, and b a mask.
# l and h are a range's ends, and L and H those of each channel.
# Rates are large, so that a step stands out from bfloat16's rounding.
_OPERATORS: dict[str, tuple[str, Callable[..., Any]]] = {
    "apply_gradient_descent": ("x 0.5 x", lambda var, lr, g: var.sub_(g, alpha=lr)),
    "apply_proximal_gradient_descent": (
        "x 0.5 0.1 0.1 x",
        lambda var, lr, l1, l2, g: var.copy_(_proximal(var - lr * g, lr, l1, l2)),
    ),
    "apply_adagrad": ("x x 0.5 x", lambda var, n, lr, g: var.addcdiv_(g, n.addcmul_(g, g).sqrt(), value=-lr)),
    "apply_proximal_adagrad": ("x x 0.5 0.1 0.1 x", _proximal_adagrad),
    "apply_adagrad_da": ("x x x x 0.5 0.1 0.1 7", _adagrad_da),
    "apply_adadelta": ("x x x x 0.5 0.9 1e-3", _adadelta),
    "apply_ada_max": ("x x x x 0.5 0.9 0.5 0.99 1e-3", _ada_max),
    "apply_rms_prop": ("x x x x 0.5 0.5 0.9 1e-3", _rms_prop),
    "apply_centered_rms_prop": ("x x X x x 0.5 0.5 0.9 0.1", _centered_rms_prop),
    "apply_ftrl": ("x x x x 0.5 0.1 0.1 -0.5", _ftrl),
    "apply_ftrl_v2": ("x x x x 0.5 0.1 0.1 0.1 -0.5", _ftrl),
    "apply_add_sign": (
        "x x x 0.5 1.0 0.9 0.9",
        lambda var, m, g, lr, alpha, decay, beta: var.addcmul_(alpha + decay * _agreement(m, g, beta), g, value=-lr),
    ),
    "apply_power_sign": (
        "x x x 0.5 1.0 0.9 0.9",
        lambda var, m, g, lr, base, decay, beta: var.addcmul_(
            (base * decay * _agreement(m, g, beta)).exp(), g, value=-lr
        ),
    ),
    "fake_quant_with_min_max_args": ("f -0.2 0.7", _fake_quant),
    "fake_quant_with_min_max_args_gradient": ("f f -0.2 0.7", _fake_quant_gradient),
    "fake_quant_with_min_max_vars": ("f l h", _fake_quant),
    "fake_quant_with_min_max_vars_gradient": ("f f l h", _fake_quant_gradient),
    "fake_quant_with_min_max_vars_per_channel": ("f L H", _fake_quant),
    "fake_quant_with_min_max_vars_per_channel_gradient": ("f f L H", _fake_quant_gradient),
    "atan": ("x", lambda x: x.atan()),
    "asin": ("x", lambda x: x.asin()),
    "acosh": ("X", lambda x: x.acosh()),
    "inv": ("x", lambda x: x.reciprocal()),
    "atan2": ("x x", lambda y, x: y.atan2(x)),
    "atan_grad": ("x x", lambda g, x: g / (1 + x * x)),
    "asin_grad": ("x x", lambda x, g: g / ((1 - x) * (1 + x)).sqrt()),
    "acosh_grad": ("x x", lambda y, g: g / y.sinh()),
    "inv_grad": ("x x", lambda y, g: -g * y * y),
    "minimum": ("x x", lambda a, b: a.minimum(b)),
    "minimum_ad": ("x x x", lambda g, a, b: (g.where(a <= b, 0), g.where(~(a <= b), 0))),
    "assign_sub": ("x x", lambda a, b: a.sub_(b)),
    "select": ("b x x", lambda mask, a, b: a.where(mask, b)),
    "logical_or": ("b b", lambda a, b: a | b),
    "l1_loss": ("x x 'mean'", lambda a, b, reduction: F.l1_loss(a, b, reduction=reduction)),
    "addn": ("[x,x,x,x]", lambda data: sum(data[1:], data[0])),
    "accumulate_nv2": ("[x,x,x,x]", lambda data: sum(data[1:], data[0])),
    "eltwise": ("[x,x,x] 1 [0.5,2,3]", lambda x, _, w: (x[0] * w[0]).add_(x[1], alpha=w[1]).add_(x[2], alpha=w[2])),
}


def _argument(word: str, setting: Setting) -> Any:
    shape = setting.width, setting.width
    if word.startswith("["):
        return [_argument(part, setting) for part in word[1:-1].split(",")]
    if word in ("l", "h", "L", "H"):
        return torch.full(
            [setting.width if word.isupper() else 1], -0.2 if word in "lL" else 0.7, device=setting.device
        )
    if word == "b":
        return setting.integers(0, 2, *shape, dtype=torch.bool)
    if word in ("x", "X", "f"):
        # On float16's grid, no value is so near the end of a range that float32 and float64 could disagree on its side.
        values = torch.empty(shape, device=setting.device).uniform_(0.1, 0.9).half()
        return (values + (word == "X")).to(torch.float32 if word == "f" else setting.dtype)
    return ast.literal_eval(word)


def _inputs(words: str, setting: Setting) -> Inputs:
    return Inputs([_argument(word, setting) for word in words.split()])


FORMULA_CASES = [
    Case(
        name,
        plain,
        partial(_inputs, words),
        in_place=name.startswith(("apply_", "assign_")),
        slack=0.006 if plain is _fake_quant else 0,  # a tie may fall to either level
    )
    for name, (words, plain) in _OPERATORS.items()
]

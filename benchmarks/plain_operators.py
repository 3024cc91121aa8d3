"""Each formula operator's arguments, and the same operator as a user would write it in PyTorch."""

import torch
import torch.nn.functional as F


def _shrink(x, threshold):
    return x.sign() * (x.abs() - threshold).clamp(min=0)


def _proximal(point, rate, l1, l2):
    return _shrink(point, rate * l1) / (1 + rate * l2)


def _proximal_adagrad(var, accum, lr, l1, l2, g):
    rate = lr * accum.addcmul_(g, g).rsqrt()
    var.copy_(_proximal(var - rate * g, rate, l1, l2))


def _adagrad_da(var, total, squares, g, lr, l1, l2, step):
    var.copy_(-lr * _shrink(total.add_(g), l1 * step) / (l2 * step * lr + squares.addcmul_(g, g).sqrt()))


def _adadelta(var, accum, updates, g, lr, rho, eps):
    step = g * (updates + eps).sqrt() / (accum.lerp_(g * g, 1 - rho) + eps).sqrt()
    var.sub_(step, alpha=lr), updates.lerp_(step * step, 1 - rho)


def _ada_max(var, m, v, g, lr, beta1, power, beta2, eps):
    v.copy_(torch.maximum(beta2 * v, g.abs()))
    var.addcdiv_(m.lerp_(g, 1 - beta1), v + eps, value=-lr / (1 - power))


def _rms_prop(var, ms, mom, g, lr, momentum, rho, eps):
    var.sub_(mom.mul_(momentum).addcdiv_(g, (ms.lerp_(g * g, 1 - rho) + eps).sqrt(), value=lr))


def _centered_rms_prop(var, mg, ms, mom, g, lr, momentum, rho, eps):
    variance = ms.lerp_(g * g, 1 - rho) - mg.lerp_(g, 1 - rho).square()
    var.sub_(mom.mul_(momentum).addcdiv_(g, (variance + eps).sqrt(), value=lr))


def _ftrl(var, accum, linear, g, lr, l1, l2, shrinkage, power):
    before = accum**-power
    after = accum.addcmul_(g, g) ** -power
    linear.add_((g + 2 * shrinkage * var if shrinkage else g) - (after - before) / lr * var)
    var.copy_(-_shrink(linear, l1) / (after / lr + 2 * l2))


def _agreement(m, g, beta):
    return g.sign() * m.lerp_(g, 1 - beta).sign()


def _nudged(low, high):
    scale = (high - low) / 255
    zero = (torch.as_tensor(-low / scale).clamp(0, 255) + 0.5).floor()
    return -zero * scale, (255 - zero) * scale, scale, zero


def _fake_quant(x, low=-6.0, high=6.0):
    bottom, top, scale, zero = _nudged(low, high)
    return ((x.maximum(bottom).minimum(top) - bottom) / scale - zero + 0.5).floor() * scale


def _fake_quant_gradient(g, x, low=-6.0, high=6.0):
    bottom, top, _, _ = _nudged(low, high)
    ends = [] if isinstance(low, float) else [(g * side).sum_to_size(low.shape) for side in (x < bottom, x > top)]
    return g * ((bottom <= x) & (x <= top)), *ends


# In an argument list: x is a tensor in (0.1, 0.9), X one above 1, b a mask, l and h scalar ends, L and H a channel's.
OPERATORS = {
    "apply_gradient_descent": ("x 0.01 x", lambda var, lr, g: var.sub_(g, alpha=lr)),
    "apply_proximal_gradient_descent": (
        "x 0.01 0.1 0.1 x",
        lambda var, lr, l1, l2, g: var.copy_(_proximal(var - lr * g, lr, l1, l2)),
    ),
    "apply_adagrad": ("x x 0.01 x", lambda var, n, lr, g: var.addcdiv_(g, n.addcmul_(g, g).sqrt(), value=-lr)),
    "apply_proximal_adagrad": ("x x 0.01 0.1 0.1 x", _proximal_adagrad),
    "apply_adagrad_da": ("x x x x 0.01 0.1 0.1 7", _adagrad_da),
    "apply_adadelta": ("x x x x 0.01 0.9 1e-3", _adadelta),
    "apply_ada_max": ("x x x x 0.01 0.9 0.5 0.99 1e-3", _ada_max),
    "apply_rms_prop": ("x x x x 0.01 0.5 0.9 1e-3", _rms_prop),
    "apply_centered_rms_prop": ("x x X x x 0.01 0.5 0.9 0.1", _centered_rms_prop),
    "apply_ftrl": ("x x x x 0.5 0.1 0.1 -0.5", lambda *given: _ftrl(*given[:-1], 0, given[-1])),
    "apply_ftrl_v2": ("x x x x 0.5 0.1 0.1 0.1 -0.5", _ftrl),
    "apply_add_sign": (
        "x x x 0.01 1.0 0.9 0.9",
        lambda var, m, g, lr, alpha, decay, beta: var.addcmul_(alpha + decay * _agreement(m, g, beta), g, value=-lr),
    ),
    "apply_power_sign": (
        "x x x 0.01 1.0 0.9 0.9",
        lambda var, m, g, lr, base, decay, beta: var.addcmul_(
            (base * decay * _agreement(m, g, beta)).exp(), g, value=-lr
        ),
    ),
    "fake_quant_with_min_max_args": ("x", _fake_quant),
    "fake_quant_with_min_max_args_gradient": ("x x", _fake_quant_gradient),
    "fake_quant_with_min_max_vars": ("x l h", _fake_quant),
    "fake_quant_with_min_max_vars_gradient": ("x x l h", _fake_quant_gradient),
    "fake_quant_with_min_max_vars_per_channel": ("x L H", _fake_quant),
    "fake_quant_with_min_max_vars_per_channel_gradient": ("x x L H", _fake_quant_gradient),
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

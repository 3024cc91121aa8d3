"""One optimizer step on one tensor. Each overwrites its first arguments, and returns them."""

from pentode.core.facts import FLOATS
from pentode.formula import Expr
from pentode.formula.functions import exp, maximum, sign, sqrt, where
from pentode.ops.declare import Alike, Float, IntScalar, Overwritten, Scalar, operator

_step = operator(FLOATS)
_step_with_epsilon = operator(FLOATS, {"epsilon must be above 0": lambda epsilon: epsilon > 0})


@_step
def apply_gradient_descent(var: Overwritten, alpha: Scalar, delta: Alike) -> Expr:
    """var -= alpha * delta"""
    return var - alpha * delta


@_step
def apply_proximal_gradient_descent(var: Overwritten, alpha: Scalar, l1: Scalar, l2: Scalar, delta: Alike) -> Expr:
    """Gradient descent, then the proximal step of the L1 and L2 penalties."""
    return proximal(var - alpha * delta, alpha, l1, l2)


@_step
def apply_adagrad(
    var: Overwritten, accum: Overwritten, learning_rate: Scalar, grad: Alike, update_slots: bool = True
) -> tuple[Expr, Expr]:
    """accum += grad^2 if update_slots; var -= learning_rate * grad / sqrt(accum)"""
    if update_slots:
        accum = accum + grad * grad
    return var - learning_rate * grad / sqrt(accum), accum


@_step
def apply_proximal_adagrad(
    var: Overwritten, accum: Overwritten, lr: Scalar, l1: Scalar, l2: Scalar, grad: Alike
) -> tuple[Expr, Expr]:
    """Adagrad, then the proximal step of the L1 and L2 penalties at each element's own rate."""
    accum = accum + grad * grad
    rate = lr / sqrt(accum)
    return proximal(var - rate * grad, rate, l1, l2), accum


@_step
def apply_adagrad_da(
    var: Overwritten,
    grad_accum: Overwritten,
    grad_squared_accum: Overwritten,
    grad: Alike,
    lr: Scalar,
    l1: Scalar,
    l2: Scalar,
    global_step: IntScalar,
) -> tuple[Expr, Expr, Expr]:
    """Adagrad by dual averaging: var is rebuilt from the accumulators, and its old value is not read."""
    total, squares = grad_accum + grad, grad_squared_accum + grad * grad
    shrunk = where(l1 > 0, _shrink(total, l1 * global_step), total)
    return -lr * shrunk / (l2 * global_step * lr + sqrt(squares)), total, squares


@_step_with_epsilon
def apply_adadelta(
    var: Overwritten,
    accum: Overwritten,
    accum_update: Overwritten,
    grad: Alike,
    lr: Scalar,
    rho: Scalar,
    epsilon: Float,
) -> tuple[Expr, Expr, Expr]:
    """Adadelta. accum averages the squared gradients, and accum_update the squared steps before lr scales them."""
    accum = average(accum, grad * grad, rho)
    step = grad * sqrt(accum_update + epsilon) / sqrt(accum + epsilon)
    return var - lr * step, accum, average(accum_update, step * step, rho)


@_step_with_epsilon
def apply_ada_max(
    var: Overwritten,
    m: Overwritten,
    v: Overwritten,
    grad: Alike,
    lr: Scalar,
    beta1: Scalar,
    beta1_power: Scalar,
    beta2: Scalar,
    epsilon: Float,
) -> tuple[Expr, Expr, Expr]:
    """Adamax. The caller advances beta1_power, and epsilon is not stored in v."""
    m, v = m + (1 - beta1) * (grad - m), maximum(beta2 * v, abs(grad))
    return var - lr / (1 - beta1_power) * (m / (v + epsilon)), m, v


@_step_with_epsilon
def apply_rms_prop(
    var: Overwritten,
    ms: Overwritten,
    mom: Overwritten,
    grad: Alike,
    lr: Scalar,
    momentum: Scalar,
    rho: Scalar,
    epsilon: Float,
) -> tuple[Expr, Expr, Expr]:
    """RMSProp, with epsilon inside the root and lr inside mom."""
    ms = average(ms, grad * grad, rho)
    mom = momentum * mom + lr * grad / sqrt(ms + epsilon)
    return var - mom, ms, mom


@_step_with_epsilon
def apply_centered_rms_prop(
    var: Overwritten,
    mg: Overwritten,
    ms: Overwritten,
    mom: Overwritten,
    grad: Alike,
    lr: Scalar,
    momentum: Scalar,
    rho: Scalar,
    epsilon: Float,
) -> tuple[Expr, Expr, Expr, Expr]:
    """RMSProp over the gradient's variance, ms - mg^2."""
    mg, ms = average(mg, grad, rho), average(ms, grad * grad, rho)
    mom = momentum * mom + lr * grad / sqrt((ms - mg * mg) + epsilon)
    return var - mom, mg, ms, mom


@_step
def apply_ftrl(
    var: Overwritten,
    accum: Overwritten,
    linear: Overwritten,
    grad: Alike,
    lr: Scalar,
    l1: Scalar,
    l2: Scalar,
    lr_power: Scalar,
) -> tuple[Expr, Expr, Expr]:
    """FTRL-Proximal: var is rebuilt from accum and linear."""
    return _ftrl(var, accum, linear, grad, grad, lr, l1, l2, lr_power)


@_step
def apply_ftrl_v2(
    var: Overwritten,
    accum: Overwritten,
    linear: Overwritten,
    grad: Alike,
    lr: Scalar,
    l1: Scalar,
    l2: Scalar,
    l2_shrinkage: Scalar,
    lr_power: Scalar,
) -> tuple[Expr, Expr, Expr]:
    """FTRL-Proximal, with 2 * l2_shrinkage * var added to the gradient that linear gathers."""
    return _ftrl(var, accum, linear, grad, grad + 2 * l2_shrinkage * var, lr, l1, l2, lr_power)


@_step
def apply_add_sign(
    var: Overwritten, m: Overwritten, grad: Alike, lr: Scalar, alpha: Scalar, sign_decay: Scalar, beta: Scalar
) -> tuple[Expr, Expr]:
    """var -= lr * (alpha + sign_decay * sign(grad) * sign(m)) * grad, with the new average m"""
    m = average(m, grad, beta)
    return var - lr * (alpha + sign_decay * sign(grad) * sign(m)) * grad, m


@_step
def apply_power_sign(
    var: Overwritten, m: Overwritten, grad: Alike, lr: Scalar, logbase: Scalar, sign_decay: Scalar, beta: Scalar
) -> tuple[Expr, Expr]:
    """var -= lr * exp(logbase * sign_decay * sign(grad) * sign(m)) * grad, with the new average m"""
    m = average(m, grad, beta)
    # The exponent has three values, so no element needs an exponential of its own.
    agreement, power = sign(grad) * sign(m), logbase * sign_decay
    factor = where(agreement > 0, exp(power), where(agreement < 0, exp(-power), 1 + power * agreement))
    return var - lr * factor * grad, m


def average(old: Expr, new: Expr, decay: Expr) -> Expr:
    return decay * old + (1 - decay) * new


def proximal(point: Expr, rate: Expr, l1: Expr, l2: Expr) -> Expr:
    return where(l1 > 0, _shrink(point, rate * l1), point) / (1 + rate * l2)


def ftrl_curvature(accum: Expr, lr_power: Expr) -> Expr:
    return where(lr_power == -0.5, sqrt(accum), accum**-lr_power)  # the usual case is a branch, with no logarithm


def _shrink(x: Expr, threshold: Expr) -> Expr:
    return sign(x) * maximum(abs(x) - threshold, 0)


def _ftrl(
    var: Expr, accum: Expr, linear: Expr, grad: Expr, shrunk_grad: Expr, lr: Expr, l1: Expr, l2: Expr, lr_power: Expr
) -> tuple[Expr, Expr, Expr]:
    new_accum = accum + grad * grad
    curvature, per_lr = ftrl_curvature(new_accum, lr_power), 1 / lr
    linear = linear + shrunk_grad - (curvature - ftrl_curvature(accum, lr_power)) * per_lr * var
    return where(abs(linear) <= l1, 0, (sign(linear) * l1 - linear) / (curvature * per_lr + 2 * l2)), new_accum, linear

"""Optimizers that move the weights a step at a time. Their stages call the operators, which are traced into them."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pentode import ops
from pentode.formula.functions import sqrt
from pentode.ops.optimizer_steps import average
from pentode.optim.base import FusedOptimizer, counter, filled, is_set
from pentode.optim.batch import Settings
from pentode.optim.settings import Number
from pentode.optim.stages import SMALLEST_NORMAL, Values, count_step, decayed, squarable
from pentode.optim.stored import Group, State


def accumulator(param: Tensor, group: Group) -> Tensor:
    """Never quite 0, so that a gradient of 0 is not divided by it."""
    return filled(param, max(float(group["initial_accumulator_value"]), SMALLEST_NORMAL))


class GradientDescent(FusedOptimizer):
    """var -= lr * grad"""

    def __init__(self, params: ParamsT, lr: Number = 1e-3, *, weight_decay: Number = 0.0) -> None:
        super().__init__(params, lr=lr, weight_decay=weight_decay)

    @staticmethod
    def _update(x: Values) -> None:
        x.var = ops.apply_gradient_descent(x.var, x.lr, decayed(x))

    _stages = (_update,)


class ProximalGradientDescent(FusedOptimizer):
    """Gradient descent with L1 and L2 penalties. The first sets weights to exactly 0."""

    def __init__(
        self, params: ParamsT, lr: Number = 1e-3, *, l1: Number = 0.0, l2: Number = 0.0, weight_decay: Number = 0.0
    ) -> None:
        super().__init__(params, lr=lr, l1=l1, l2=l2, weight_decay=weight_decay)

    @staticmethod
    def _update(x: Values) -> None:
        x.var = ops.apply_proximal_gradient_descent(x.var, x.lr, x.l1, x.l2, decayed(x))

    _stages = (_update,)


class Adagrad(FusedOptimizer):
    """Steps of lr * grad over the root of the sum of all squared gradients. It takes sparse gradients."""

    def __init__(
        self, params: ParamsT, lr: Number = 1e-2, *, initial_accumulator_value: float = 0.1, weight_decay: Number = 0.0
    ) -> None:
        super().__init__(params, lr=lr, initial_accumulator_value=initial_accumulator_value, weight_decay=weight_decay)

    def _start(self, param: Tensor, group: Group) -> State:
        return {"accum": accumulator(param, group)}

    @staticmethod
    def _update(x: Values) -> None:
        x.var, x.accum = ops.apply_adagrad(x.var, x.accum, x.lr, squarable(decayed(x)))

    _stages, _takes_sparse = (_update,), True


class ProximalAdagrad(FusedOptimizer):
    """Adagrad with L1 and L2 penalties."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        *,
        l1: Number = 0.0,
        l2: Number = 0.0,
        initial_accumulator_value: float = 0.1,
        weight_decay: Number = 0.0,
    ) -> None:
        start = initial_accumulator_value
        super().__init__(params, lr=lr, l1=l1, l2=l2, initial_accumulator_value=start, weight_decay=weight_decay)

    def _start(self, param: Tensor, group: Group) -> State:
        return {"accum": accumulator(param, group)}

    @staticmethod
    def _update(x: Values) -> None:
        x.var, x.accum = ops.apply_proximal_adagrad(x.var, x.accum, x.lr, x.l1, x.l2, squarable(decayed(x)))

    _stages = (_update,)


class Adadelta(FusedOptimizer):
    """Steps scaled by the ratio of the recent steps' size to the recent gradients'."""

    def __init__(
        self, params: ParamsT, lr: Number = 1.0, *, rho: Number = 0.9, eps: Number = 1e-6, weight_decay: Number = 0.0
    ) -> None:
        super().__init__(params, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)

    def _start(self, param: Tensor, group: Group) -> State:
        return {"accum": filled(param), "accum_update": filled(param)}

    @staticmethod
    def _update(x: Values) -> None:
        grad = squarable(decayed(x))
        x.var, x.accum, x.accum_update = ops.apply_adadelta(x.var, x.accum, x.accum_update, grad, x.lr, x.rho, x.eps)

    _stages = (_update,)


class Adamax(FusedOptimizer):
    """Adam with a decaying maximum of the gradients' sizes in place of their root mean square."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 2e-3,
        *,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _start(self, param: Tensor, group: Group) -> State:
        return {"step": counter(param), "m": filled(param), "v": filled(param)}

    @staticmethod
    def _update(x: Values) -> None:
        grad, power = squarable(decayed(x)), x.beta1 ** (x.step + 1)
        x.var, x.m, x.v = ops.apply_ada_max(x.var, x.m, x.v, grad, x.lr, x.beta1, power, x.beta2, x.eps)

    _stages, _pairs = (_update, count_step), ("betas",)  # the host queues the count while the update runs


class RMSProp(FusedOptimizer):
    """Steps of lr * grad over the root of the recent gradients' mean square or, if `centered`, of their variance."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        *,
        rho: Number = 0.9,
        momentum: Number = 0.0,
        eps: Number = 1e-7,
        centered: bool = False,
        weight_decay: Number = 0.0,
    ) -> None:
        super().__init__(
            params, lr=lr, rho=rho, momentum=momentum, eps=eps, centered=centered, weight_decay=weight_decay
        )

    def _start(self, param: Tensor, group: Group) -> State:
        names = ["mg", "variance"] if group["centered"] else ["ms"]
        return {name: filled(param) for name in names + ["mom"] * is_set(group["momentum"])}

    def _options(self, settings: Settings) -> dict[str, bool]:
        return {"has_momentum": is_set(settings["momentum"])}

    @staticmethod
    def _update(x: Values) -> None:
        grad = squarable(decayed(x))
        if x.centered:
            # The operator's ms - mg^2, updated as such: under a steady gradient that difference rounds below 0.
            deviation = grad - x.mg
            x.mg += (1 - x.rho) * deviation
            square = x.variance = x.rho * (x.variance + (1 - x.rho) * deviation * deviation)
        else:
            square = x.ms = average(x.ms, grad * grad, x.rho)
        step = x.lr * grad / sqrt(square + x.eps)
        if hasattr(x, "mom"):
            step = x.mom = x.momentum * x.mom + step
        x.var -= step

    _stages = (_update,)


class AddSign(FusedOptimizer):
    """Steps of lr * grad, times alpha + sign_decay where grad agrees with its average, else alpha - sign_decay."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.1,
        *,
        alpha: Number = 1.0,
        sign_decay: Number = 1.0,
        beta: Number = 0.9,
        weight_decay: Number = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, alpha=alpha, sign_decay=sign_decay, beta=beta, weight_decay=weight_decay)

    def _start(self, param: Tensor, group: Group) -> State:
        return {"m": filled(param)}

    @staticmethod
    def _update(x: Values) -> None:
        x.var, x.m = ops.apply_add_sign(x.var, x.m, decayed(x), x.lr, x.alpha, x.sign_decay, x.beta)

    _stages = (_update,)


class PowerSign(FusedOptimizer):
    """Steps of lr * grad, times exp(logbase * sign_decay) where grad agrees with its average, else over that."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.1,
        *,
        logbase: Number = 1.0,
        sign_decay: Number = 1.0,
        beta: Number = 0.9,
        weight_decay: Number = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, logbase=logbase, sign_decay=sign_decay, beta=beta, weight_decay=weight_decay)

    def _start(self, param: Tensor, group: Group) -> State:
        return {"m": filled(param)}

    @staticmethod
    def _update(x: Values) -> None:
        x.var, x.m = ops.apply_power_sign(x.var, x.m, decayed(x), x.lr, x.logbase, x.sign_decay, x.beta)

    _stages = (_update,)

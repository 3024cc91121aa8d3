"""Optimizers that solve for the weights from their accumulators.

From empty accumulators that wipes a pretrained model. A warm start centres the problem on the weights instead, and
starts each step from the weights as they are, since they may have been loaded, clipped or pruned since the last.
"""

from functools import partial

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from pentode import ops
from pentode.formula import Expr
from pentode.formula.expression import apply
from pentode.formula.functions import clamp, maximum, minimum, sign, where
from pentode.ops.optimizer_steps import ftrl_curvature
from pentode.optim.base import FusedOptimizer, counter, filled
from pentode.optim.incremental import accumulator
from pentode.optim.settings import Number
from pentode.optim.stages import SMALLEST_NORMAL, Values, decayed, squarable
from pentode.optim.stored import Group, State

# Within 2 ulps. AdagradDA solves twice a step, and with exact rounding an H200 waits for that and not for memory.
_rough_divide, _rough_sqrt = partial(apply, "rough_divide"), partial(apply, "rough_sqrt")


class Ftrl(FusedOptimizer):
    """FTRL-Proximal. It takes sparse gradients. With `warm_start=False` it is `apply_ftrl_v2`."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        *,
        lr_power: Number = -0.5,
        l1: Number = 0.0,
        l2: Number = 0.0,
        l2_shrinkage: Number = 0.0,
        initial_accumulator_value: float = 0.1,
        warm_start: bool = True,
        weight_decay: Number = 0.0,
    ) -> None:
        penalties = {"l1": l1, "l2": l2, "l2_shrinkage": l2_shrinkage, "weight_decay": weight_decay}
        start = {"initial_accumulator_value": initial_accumulator_value, "warm_start": warm_start}
        super().__init__(params, lr=lr, lr_power=lr_power, **penalties, **start)

    def _start(self, param: Tensor, group: Group) -> State:
        return {"accum": accumulator(param, group), "slack" if group["warm_start"] else "linear": filled(param)}

    @staticmethod
    def _update(x: Values) -> None:
        grad = squarable(decayed(x))
        if not x.warm_start:
            var, x.accum, linear = ops.apply_ftrl_v2(
                x.var, x.accum, x.linear, grad, x.lr, x.l1, x.l2, x.l2_shrinkage, x.lr_power
            )
            x.var, x.linear = where(x.lr == 0, x.var, var), where(x.lr == 0, x.linear, linear)
            return
        # The operator keeps linear = -(var / rate + slack), with the slack between -l1 and l1. Keeping the slack makes
        # each step start from the weights as they are, so a new lr changes the steps to come and not those taken.
        x.accum += grad * grad
        rate = minimum(x.lr / maximum(ftrl_curvature(x.accum, x.lr_power) + 2 * x.l2 * x.lr, SMALLEST_NORMAL), 1e30)
        shrunk_grad = grad + 2 * x.l2_shrinkage * x.var
        slack = where(x.var == 0, x.slack, sign(x.var) * x.l1)  # the stored one may be of another weight
        point = x.var + rate * (slack - shrunk_grad)
        is_zero = abs(point) <= rate * x.l1
        at_zero = clamp(where(x.var == 0, 0, x.var / rate) + (slack - shrunk_grad), -x.l1, x.l1)
        x.slack = where(is_zero, at_zero, sign(point) * x.l1)
        x.var = where(is_zero, 0, x.var + rate * ((slack - x.slack) - shrunk_grad))

    _stages, _takes_sparse = (_update,), True


class AdagradDA(FusedOptimizer):
    """Adagrad by dual averaging. With `warm_start=False` and a constant lr it is `apply_adagrad_da`."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        *,
        l1: Number = 0.0,
        l2: Number = 0.0,
        initial_accumulator_value: float = 0.1,
        warm_start: bool = True,
        weight_decay: Number = 0.0,
    ) -> None:
        start = {"initial_accumulator_value": initial_accumulator_value, "warm_start": warm_start}
        super().__init__(params, lr=lr, l1=l1, l2=l2, weight_decay=weight_decay, **start)

    def _start(self, param: Tensor, group: Group) -> State:
        counters = {"step": counter(param), "mean_lr": counter(param, torch.float32)}
        centre = {"centre": filled(param).copy_(param)} if group["warm_start"] else {}
        return {**counters, "travel": filled(param), "accum": accumulator(param, group), **centre}

    @staticmethod
    def _count(x: Values) -> None:
        x.step, x.mean_lr = _counted(x)

    @staticmethod
    def _update(x: Values) -> None:
        grad, (step, mean_lr) = squarable(decayed(x)), _counted(x)
        start = _recentre(x) if x.warm_start else None
        # Each gradient is weighted by its own lr. Scaling their sum would undo the training as a schedule ends.
        x.travel += x.lr * grad
        x.accum += grad * grad
        centre, time = x.centre if x.warm_start else 0, step * mean_lr
        end = centre - _solve(x, centre, time)[0]
        if start is not None:  # so that rounding does not move a weight that was set, and has no reason to move
            end = where(end == 0, 0, x.var + (end - start))
        x.var = where(time == 0, x.var, end)

    _stages = (_update, _count)


def _counted(x: Values) -> tuple[Expr, Expr]:
    return x.step + 1, x.mean_lr + (x.lr - x.mean_lr) / (x.step + 1)  # a float32 sum of the rates would drift


def _solve(x: Values, centre: Expr | int, time: Expr) -> tuple[Expr, Expr]:
    """How far the solution lags behind the centre, and L1's subgradient there. `time` is the sum of the rates."""
    root, bound, shrinkage = _rough_sqrt(x.accum), x.l1 * time, x.l2 * time
    dual = root * centre - x.travel
    is_zero = abs(dual) <= bound
    slack = where(is_zero, dual, _signed(bound, dual))
    return where(is_zero, centre, _rough_divide(x.travel + slack + shrinkage * centre, shrinkage + root)), slack


def _recentre(x: Values) -> Expr:
    """Shift the problem so that the weight, as it now is, solves it. Return that solution, with its rounding error."""
    lag, slack = _solve(x, x.centre, time := x.step * x.mean_lr)
    change = x.var - (solution := x.centre - lag)
    # The penalties of the steps already taken would otherwise fall on a changed weight at once.
    new_slack = where((x.var == 0) | (x.var * solution > 0), slack, _signed(x.l1 * time, x.var))
    x.travel -= x.l2 * time * change + (new_slack - slack)
    x.centre = where(change == 0, x.centre, x.var + lag)
    shifted: Expr = x.centre - lag
    return shifted


def _signed(size: Expr, like: Expr) -> Expr:
    """For a value that is not 0. It takes fewer instructions than a product with `sign`."""
    return where(like > 0, size, -size)

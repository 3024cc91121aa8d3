"""Optimizers that solve for the weights from their accumulators.

From empty accumulators that wipes a pretrained model. A warm start centres the problem on the weights instead, and
starts each step from the weights as they are, since they may have been loaded, clipped or pruned since the last.
"""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from pentode import ops
from pentode.formula import Expr
from pentode.formula.functions import clamp, maximum, minimum, sign, sqrt, where
from pentode.ops.optimizer_steps import ftrl_curvature
from pentode.optim.base import FusedOptimizer, counter, filled
from pentode.optim.incremental import accumulator
from pentode.optim.settings import Number
from pentode.optim.stages import SMALLEST_NORMAL, Values, decayed, squarable
from pentode.optim.stored import Group, State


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
        pull = grad + 2 * x.l2_shrinkage * x.var
        slack = _slack_at(x.var, x.slack, x.l1)
        point = x.var + rate * (slack - pull)
        is_zero = abs(point) <= rate * x.l1
        at_zero = clamp(where(x.var == 0, 0, x.var / rate) + (slack - pull), -x.l1, x.l1)
        x.slack = where(is_zero, at_zero, sign(point) * x.l1)
        x.var = where(is_zero, 0, x.var + rate * ((slack - x.slack) - pull))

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
        end = centre - _lag(x, centre, time)
        if start is not None:  # so that rounding does not move a weight that was set, and has no reason to move
            end = where(end == 0, 0, x.var + (end - start))
        x.var = where(time == 0, x.var, end)

    _stages = (_update, _count)


def _counted(x: Values) -> tuple[Expr, Expr]:
    return x.step + 1, x.mean_lr + (x.lr - x.mean_lr) / (x.step + 1)  # a float32 sum of the rates would drift


def _lag(x: Values, centre: Expr | int, time: Expr) -> Expr:
    """The centre, less the weight that dual averaging solves for. `time` is the sum of the rates."""
    root = sqrt(x.accum)
    pull = root * centre - x.travel
    lag = (x.travel + time * (sign(pull) * x.l1 + x.l2 * centre)) / (x.l2 * time + root)
    # L1 holds the weight at 0 where it would take it past 0.
    return where(sign(pull) * (centre - lag) <= 0, centre, lag)


def _recentre(x: Values) -> Expr:
    """Shift the problem so that it is solved by the weight as it is. It returns that solution, as it is rounded."""
    time = x.step * x.mean_lr
    lag, bound = _lag(x, x.centre, time), x.l1 * time
    change = x.var - (x.centre - lag)
    slack = clamp(sqrt(x.accum) * x.centre - x.travel, -bound, bound)
    # The penalties of the steps already taken would otherwise fall on the new weight at once.
    x.travel -= x.l2 * time * change + (_slack_at(x.var, slack, bound) - slack)
    x.centre = where(change == 0, x.centre, x.var + lag)
    solution: Expr = x.centre - lag
    return solution


def _slack_at(var: Expr, slack: Expr, bound: Expr) -> Expr:
    """The subgradient of bound * |var|. Only at 0 is there a choice, which is then `slack`."""
    return where(var == 0, slack, sign(var) * bound)

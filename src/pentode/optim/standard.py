"""Adam, AdamW and SGD, with torch.optim's arguments, rules and state.

`foreach`, `fused` and `capturable` choose among PyTorch's own kernels, so here they change nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.formula import Expr
from pentode.formula.functions import expm1, log, maximum, sqrt, where
from pentode.optim import stored
from pentode.optim.base import FusedOptimizer, counter, filled, is_set
from pentode.optim.batch import Settings
from pentode.optim.settings import Number
from pentode.optim.stages import Values, count_step, decayed, squarable
from pentode.optim.stored import Group, State


class Adam(FusedOptimizer):
    """Steps of lr times the gradients' recent mean, over the root of their recent mean square."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        _refuse_differentiable(self._title(), differentiable)
        flags = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **flags)

    def state_dict(self) -> StateDict:
        """With steps as floats on the CPU, since PyTorch's Adam takes no others on a GPU."""
        saved = super().state_dict()
        saved["state"] = {
            key: own and own | {"step": own["step"].to("cpu", torch.float64)} for key, own in saved["state"].items()
        }
        return saved

    def _start(self, param: Tensor, group: Group) -> State:
        names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
        return {"step": counter(param), **{name: filled(param) for name in names}}

    def _adopted(self, group: Group) -> Group:
        if "state_of" in group or "amsgrad" not in group:
            return group
        is_decoupled = isinstance(self, AdamW) or group.get("decoupled_weight_decay", False)
        return {"maximize": False, **group, "decoupled_weight_decay": is_decoupled} | stored.label(self._title())

    @staticmethod
    def _update(x: Values) -> None:
        def correction(beta: Expr) -> Expr:
            return -expm1((x.step + 1) * log(beta))  # 1 - beta^t would lose its digits

        grad = -x.grad if x.maximize else x.grad
        grad = squarable(grad if x.decoupled_weight_decay else decayed(x, grad))
        x.exp_avg += (1 - x.beta1) * (grad - x.exp_avg)
        square = x.exp_avg_sq = x.beta2 * x.exp_avg_sq + (1 - x.beta2) * grad * grad
        if x.amsgrad:
            square = x.max_exp_avg_sq = maximum(x.max_exp_avg_sq, square)
        root = sqrt(correction(x.beta2))
        step = root / correction(x.beta1) * x.exp_avg / (sqrt(square) + x.eps * root)
        x.var -= x.lr * (decayed(x, step) if x.decoupled_weight_decay else step)

    _stages, _pairs = (_update, count_step), ("betas",)


class AdamW(Adam):
    """Adam, with a `weight_decay` that shrinks the weights directly."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        flags = {"maximize": maximize, "differentiable": differentiable, "decoupled_weight_decay": True}
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **flags)


class SGD(FusedOptimizer):
    """Gradient descent, with momentum if that is set."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        momentum: Number = 0,
        dampening: Number = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        _refuse_differentiable(self._title(), differentiable)
        if nesterov and (is_set(dampening) or not is_set(momentum)):
            raise ArgumentError("SGD: nesterov needs a momentum, and no dampening")
        flags = {"nesterov": nesterov, "maximize": maximize}
        super().__init__(params, lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, **flags)

    def _start(self, param: Tensor, group: Group) -> State:
        return {"step": counter(param), "momentum_buffer": filled(param)} if is_set(group["momentum"]) else {}

    def _options(self, settings: Settings) -> dict[str, bool]:
        return {"has_momentum": is_set(settings["momentum"])}

    def _adopted(self, group: Group) -> Group:
        is_pytorchs = "state_of" not in group and "nesterov" in group
        return {"maximize": False, **group} | stored.label(self._title()) if is_pytorchs else group

    def _adopted_state(self, state: dict[str, Any]) -> dict[str, Any]:
        """PyTorch's has a buffer only once it has taken a step, and no count."""
        state = {name: value for name, value in state.items() if value is not None}
        return {"step": 1, **state} if "momentum_buffer" in state else state

    def _prepare_sparse(self, param: Tensor, grad: Tensor, group: Group, settings: Settings) -> Callable[[], None]:
        if settings["has_momentum"] or settings["decays"]:
            raise ArgumentTypeError("SGD takes sparse gradients only with no momentum and no weight_decay")
        return super()._prepare_sparse(param, grad, group, settings)

    @staticmethod
    def _update(x: Values) -> None:
        step = decayed(x, -x.grad if x.maximize else x.grad)
        if x.has_momentum:
            x.momentum_buffer = x.momentum * x.momentum_buffer + where(x.step == 0, 1, 1 - x.dampening) * step
            step = step + x.momentum * x.momentum_buffer if x.nesterov else x.momentum_buffer
        x.var -= x.lr * step

    @staticmethod
    def _count(x: Values) -> None:
        if x.has_momentum:
            count_step(x)

    _stages, _takes_sparse = (_update, _count), True


def _refuse_differentiable(title: str, differentiable: bool) -> None:
    if differentiable:
        raise ArgumentError(f"{title}: a fused step has no derivative: for differentiable=True, use torch.optim's")

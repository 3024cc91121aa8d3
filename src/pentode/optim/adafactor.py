"""Adafactor (Shazeer and Stern, 2018), with the arguments and the state of transformers' class."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from pentode.core.errors import ArgumentError
from pentode.core.torch_private import is_flattened_by_fsdp
from pentode.formula import Expr
from pentode.formula.functions import maximum, mean, minimum, rsqrt, sqrt
from pentode.ops.optimizer_steps import average
from pentode.optim import stored
from pentode.optim.base import FusedOptimizer, counter, filled
from pentode.optim.batch import Operands, Settings
from pentode.optim.exchange import WholeMeans
from pentode.optim.settings import Number
from pentode.optim.stages import Values, count_step, squarable
from pentode.optim.stored import Group, State

_ALL, _ALONG_A_ROW, _DOWN_A_COLUMN = slice(None), slice(-1, None), slice(-2, -1)  # of a parameter's axes


class Adafactor(FusedOptimizer):
    """Adaptive steps with little state: a matrix keeps the mean squared gradient of each row and each column."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number | None = None,
        eps: tuple[Number, Number] = (1e-30, 1e-3),
        clip_threshold: Number = 1.0,
        decay_rate: Number = -0.8,
        beta1: Number | None = None,
        weight_decay: Number = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
    ) -> None:
        if lr is not None and relative_step:
            raise ArgumentError("Adafactor: with an lr, pass relative_step=False")
        if warmup_init and not relative_step:
            raise ArgumentError("Adafactor: warmup_init needs relative_step=True")
        options = {"scale_parameter": scale_parameter, "relative_step": relative_step, "warmup_init": warmup_init}
        decays = {"decay_rate": decay_rate, "beta1": beta1, "weight_decay": weight_decay}
        super().__init__(params, lr=lr, eps=eps, clip_threshold=clip_threshold, **decays, **options)

    def _options(self, settings: Settings) -> dict[str, bool]:
        if settings["lr"] is None and not settings["relative_step"]:
            raise ArgumentError("Adafactor: relative_step=False needs an lr")
        return {}

    def _start(self, param: Tensor, group: Group) -> State:
        state = {"step": counter(param), "RMS": counter(param, torch.float32)}
        if param.dim() < 2:
            state["exp_avg_sq"] = filled(param)
        else:
            state["exp_avg_sq_row"] = param.new_zeros(param.shape[:-1], dtype=torch.float32)
            state["exp_avg_sq_col"] = param.new_zeros(param.shape[:-2] + param.shape[-1:], dtype=torch.float32)
        return state if group["beta1"] is None else state | {"exp_avg": filled(param)}

    def _operands(self, param: Tensor, state: State) -> Operands:
        """The factors as a column and a row, and room for the means that one stage leaves for the next."""
        if is_flattened_by_fsdp(param):
            raise ArgumentError(
                "Adafactor: FullyShardedDataParallel hides the rows and columns: use fully_shard (FSDP2)"
            )
        operands = state | {name: counter(param, torch.float32) for name in ("var_square", "update_square")}
        if param.dim() >= 2:
            rows, columns = state["exp_avg_sq_row"].unsqueeze(-1), state["exp_avg_sq_col"].unsqueeze(-2)
            operands |= {"exp_avg_sq_row": rows, "row_square": torch.empty_like(rows)}
            operands |= {"exp_avg_sq_col": columns, "column_square": torch.empty_like(columns)}
            operands["matrix_square"] = rows.new_empty((*param.shape[:-2], 1, 1))
        return operands

    def _adopted(self, group: Group) -> Group:
        return stored.label("Adafactor") | group if {"warmup_init", "scale_parameter"} <= group.keys() else group

    @staticmethod
    def _measure(x: Values) -> None:
        square = squarable(x.grad) ** 2 + x.eps1
        if _is_factored(x):
            x.row_square, x.column_square = mean(square, per=x.row_square), mean(square, per=x.column_square)
        else:
            x.exp_avg_sq = _blend(x, x.exp_avg_sq, square)
        if x.scale_parameter:
            x.var_square = mean(x.var * x.var)

    @staticmethod
    def _note_size(x: Values) -> None:
        if x.scale_parameter:
            x.RMS = sqrt(x.var_square)

    @staticmethod
    def _average_rows(x: Values) -> None:
        if _is_factored(x):
            x.exp_avg_sq_row = _blend(x, x.exp_avg_sq_row, x.row_square)
            x.matrix_square = mean(x.exp_avg_sq_row, per=x.matrix_square)

    @staticmethod
    def _average_columns(x: Values) -> None:
        if _is_factored(x):
            x.exp_avg_sq_col = _blend(x, x.exp_avg_sq_col, x.column_square)

    @staticmethod
    def _measure_update(x: Values) -> None:
        x.update_square = mean(_unclipped(x) ** 2)

    @staticmethod
    def _update(x: Values) -> None:
        lr = minimum(1e-6 * x.step if x.warmup_init else 1e-2, rsqrt(x.step)) if x.relative_step else x.lr
        if x.scale_parameter:
            lr *= maximum(x.eps2, x.RMS)
        update = _unclipped(x) * (lr / maximum(sqrt(x.update_square) / x.clip_threshold, 1))
        if x.beta1 is not None:
            update = x.exp_avg = average(x.exp_avg, update, x.beta1)
        x.var = (x.var - x.weight_decay * lr * x.var if x.decays else x.var) - update

    # FSDP2 keeps rows whole, so in this order a step needs two exchanges.
    _stages = (
        count_step,
        _measure,
        WholeMeans(row_square=_ALONG_A_ROW),
        _average_rows,
        WholeMeans(column_square=_DOWN_A_COLUMN, matrix_square=_DOWN_A_COLUMN, var_square=_ALL),
        _note_size,
        _average_columns,
        _measure_update,
        WholeMeans(update_square=_ALL),
        _update,
    )
    _lost_axes: ClassVar = {"exp_avg_sq_row": -1, "exp_avg_sq_col": -2}
    _pairs, _optional = ("eps",), ("lr", "beta1")


def _is_factored(x: Values) -> bool:
    return hasattr(x, "exp_avg_sq_row")


def _blend(x: Values, old: Expr, new: Expr) -> Expr:
    weight: Expr = x.step**x.decay_rate
    return (1 - weight) * old + weight * new


def _unclipped(x: Values) -> Expr:
    if not _is_factored(x):
        return squarable(x.grad) * rsqrt(x.exp_avg_sq)
    # Not the root of row / matrix, which underflows for a row that has had no gradient.
    return squarable(x.grad) * rsqrt(x.exp_avg_sq_row) * (sqrt(x.matrix_square) * rsqrt(x.exp_avg_sq_col))

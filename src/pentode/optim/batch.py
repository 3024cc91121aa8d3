"""Parameters of one kind, with their calls planned, so that a step has little to do for each of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pentode.formula import Formula
from pentode.kernels.call import Call, require_memory
from pentode.optim.stages import Stage, formula_of

Settings = Mapping[str, Any]  # numbers, tensors of one element, and options
Operands = Mapping[str, Tensor]  # one parameter's own: var, grad and the state


class Batch:
    """Every parameter has the same `kind_of` operands. It keeps no gradient alive."""

    def __init__(self, title: str, stages: Sequence[Stage], members: Sequence[Operands], settings: Settings) -> None:
        self._device = members[0]["var"].device
        settings = self._placed(settings)
        types = (*((name, x.dtype) for name, x in members[0].items()), *((n, type_of(x)) for n, x in settings.items()))
        formulas = (formula_of(stage, title, types) for stage in stages)
        # An empty shard still counts its steps, and keeps the state that it shares with the others.
        empty = {name for name, x in members[0].items() if not x.numel()}
        self._stages = [_PlannedStage(x, members, settings) for x in formulas if x and empty.isdisjoint(x.inputs)]

    def run(self, grads: list[Tensor], settings: Settings) -> None:
        settings, addresses = self._placed(settings), list(map(Tensor.data_ptr, grads))
        if 0 in addresses:
            require_memory("a gradient", grads)
        for stage in self._stages:
            stage.run(grads, addresses, settings)

    def _placed(self, settings: Settings) -> Settings:
        def placed(x: Tensor) -> Tensor:
            is_ready = x.device == self._device and x.dtype == torch.float32 and not x.dim()
            return x if is_ready else x.detach().to(self._device, torch.float32).reshape(())

        return {name: placed(x) if isinstance(x, Tensor) else x for name, x in settings.items()}


def kind_of(member: Operands) -> object:
    return member["var"].device, *((name, x.dtype, not x.numel()) for name, x in member.items())


def type_of(setting: object) -> object:
    return torch.float32 if isinstance(setting, Tensor | float) else setting


class _PlannedStage:
    def __init__(self, formula: Formula, members: Sequence[Operands], settings: Settings) -> None:
        operands = [member[name] if name in member else settings[name] for member in members for name in formula.inputs]
        self._call = Call(formula, operands)
        self._numbers = [name for name in formula.inputs if isinstance(settings.get(name), float)]
        names = [name for name in formula.inputs if name not in self._numbers]
        self._tensors: list[Any] = [x for x in operands if isinstance(x, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._call.require_apart(self._tensors)

        # Where those go that are new at every step.
        self._places = {name: slice(i, None, len(names)) for i, name in enumerate(names) if name in ("grad", *settings)}
        for place in self._places.values():
            self._tensors[place] = [None] * len(members)

    def run(self, grads: list[Tensor], grad_addresses: list[int], settings: Settings) -> None:
        tensors, addresses = self._tensors.copy(), self._addresses.copy()
        for name, place in self._places.items():
            tensors[place] = grads if name == "grad" else [settings[name]] * len(grads)
            addresses[place] = grad_addresses if name == "grad" else [settings[name].data_ptr()] * len(grads)
        self._call.run_apart(tensors, addresses, [settings[name] for name in self._numbers])

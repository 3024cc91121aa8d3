"""One copy of a model's weights, and one writer, however many processes train it."""

from collections.abc import Callable

import torch
from torch import Tensor, distributed
from torch.nn import Module

from pentode.core.errors import ModelError, PentodeError, first_line
from pentode.qat.naming import plain_name


def on_first_rank(model: Module, use: Callable[[dict[str, Tensor]], None]) -> None:
    """Give rank 0 the weights, on the CPU. Only for a sharded model do the others take part, and share its failure."""
    is_distributed = distributed.is_available() and distributed.is_initialized()
    is_first = not is_distributed or distributed.get_rank() == 0
    if not (is_distributed and any(map(_is_sharded, model.modules()))):
        if is_first:
            use(_on_cpu(model))
        return
    weights, failure = _gathered(model, is_first), [""]
    try:
        if is_first:
            use(weights)
    except BaseException as error:
        failure[0] = first_line(error)
        raise
    finally:
        distributed.broadcast_object_list(failure, src=0)
    if failure[0]:
        raise PentodeError(f"rank 0 could not export the model: {failure[0]}")


def _is_sharded(module: Module) -> bool:
    from torch.distributed.fsdp import FSDPModule  # which one process need not wait for

    return isinstance(module, FSDPModule)


def _on_cpu(model: Module) -> dict[str, Tensor]:
    if absent := [name for name, weight in model.named_parameters() if weight.is_meta]:
        raise ModelError(f"{absent[0]} has no values, being offloaded or on the meta device: load the whole model")
    if spread := [name for name, weight in model.named_parameters() if hasattr(weight, "placements")]:
        raise ModelError(f"{spread[0]} is a DTensor that FSDP2 does not hold: load the weights into a whole model")
    # Copies, since from_pretrained maps its file and the writer drops mapped pages, which would undo the training.
    return {plain_name(name): weight.detach().to("cpu", copy=True) for name, weight in model.named_parameters()}


@torch.no_grad()
def _gathered(model: Module, keeps: bool) -> dict[str, Tensor]:
    """By FSDP's own gathering, a unit at a time: under mixed precision it casts the weights before they are rounded."""
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor

    units = {path: module for path, module in model.named_modules() if isinstance(module, FSDPModule)}
    for unit in units.values():
        unit.reshard()  # a forward pass leaves the root's weights gathered
    wanted, weights = [name for name, _ in model.named_parameters()], {}

    def take() -> None:
        for name, weight in model.named_parameters(remove_duplicate=False):
            if keeps and not isinstance(weight, DTensor) and name not in weights:
                weights[name] = weight.to("cpu", copy=True)

    for unit in units.values():
        unit.unshard()
        take()
        unit.reshard()
    return {plain_name(name): weights[name] for name in wanted if name in weights}

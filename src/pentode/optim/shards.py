"""DTensors, as FSDP2 makes them. A kernel sees only this process's shard, and the state is sharded like its parameter.

Each function also takes plain tensors. DTensor's module is slow to import, and some builds of PyTorch lack it, so it is
left alone until one arrives.
"""

import sys
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError
from pentode.core.torch_private import local_shard

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement


def is_sharded(tensor: object) -> TypeGuard["DTensor"]:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def placements_of(tensors: Iterable[Any]) -> list[object]:
    return list(map(getattr, tensors, repeat("placements"), repeat(None)))


def split_axis(placement: "Placement") -> int | None:
    """The axis that a dimension of the mesh divides. Not every kind of shard is a `Shard`."""
    return getattr(placement, "dim", None)


def require_steppable(title: str, param: Tensor, grad: Tensor) -> None:
    if getattr(param, "device_mesh", None) != getattr(grad, "device_mesh", None):
        raise ArgumentError(f"{title}: a parameter and its gradient must both be plain, or be DTensors on one mesh")
    if is_sharded(param):
        if param.device_mesh.get_coordinate() is None:
            raise ArgumentError(f"{title}: this process is not in a parameter's mesh: leave that parameter out here")
        if not all(x.is_replicate() or split_axis(x) is not None for x in param.placements):
            raise ArgumentError(f"{title}: a parameter must be sharded or replicated, not {param.placements}")


def is_misplaced(param: Tensor, grad: Tensor) -> bool:
    """Tensor parallelism leaves some gradients as sums to be finished, or still on their way."""
    if not (is_sharded(param) and is_sharded(grad)) or grad.device_mesh != param.device_mesh:
        return False
    return grad.placements != param.placements or hasattr(local_shard(grad), "wait")


def placed_like(param: Any, grad: Any) -> Tensor:
    shard = local_shard(grad.redistribute(placements=param.placements))
    return spread_like(param, shard.wait() if hasattr(shard, "wait") else shard)


def spread_like(param: Tensor, shard: Tensor, without: int | None = None) -> Tensor:
    """The whole of which this is the shard. It lacks the parameter's axis `without`. Counters stay plain."""
    if not is_sharded(param) or shard.dim() < param.dim() - (without is not None):
        return shard
    from torch.distributed.tensor import DTensor

    shape, strides, placements = list(param.shape), param.stride(), param.placements
    if without is not None:
        del shape[without]
        strides = torch.empty(shape, device="meta").stride()
        placements = tuple(_without(without % param.dim(), placement) for placement in placements)
    whole = DTensor.from_local(shard, param.device_mesh, placements, shape=torch.Size(shape), stride=strides)
    return whole.to(shard.device)  # from_local moves it to the mesh's device, though FSDP2 may offload to the CPU


def _without(gone: int, placement: "Placement") -> "Placement":
    from torch.distributed.tensor import Replicate

    axis = split_axis(placement)
    if axis is None or axis < gone:
        return placement
    if axis == gone:
        return Replicate()
    kind: Callable[..., Placement] = type(placement)
    return kind(axis - 1, split_factor=placement.split_factor) if hasattr(placement, "split_factor") else kind(axis - 1)


def shard_of(what: str, value: Tensor, like: Tensor) -> Tensor:
    """The part of a stored value that belongs in `like`'s shard. No other process is asked for anything."""
    if is_sharded(value):
        if not is_sharded(like) or _position(value) != _position(like):
            raise ArgumentError(
                f"{what} is a shard for another process or layout: save and load it with torch.distributed.checkpoint"
            )
    elif is_sharded(like):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
    return local_shard(value)


def _position(tensor: "DTensor") -> list[object]:
    mesh = tensor.device_mesh
    splits = zip(tensor.placements, mesh.shape, mesh.get_coordinate() or (), strict=False)
    return [(placement, size, index) for placement, size, index in splits if not placement.is_replicate()]

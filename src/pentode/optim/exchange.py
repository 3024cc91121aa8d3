"""All that an optimizer's processes tell each other: the means that span a parameter's shards."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, distributed

from pentode.core.torch_private import local_shard
from pentode.optim.shards import is_sharded, split_axis
from pentode.optim.stages import Values
from pentode.optim.stored import State

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class WholeMeans:
    """A stage after which these operands, means over those axes of a shard, are means over the whole parameter's."""

    def __init__(self, **axes: slice) -> None:
        self._axes = axes

    def __call__(self, x: Values) -> None:
        """It has no formula."""

    def exchanges(self, members: Iterable[tuple[Tensor, State]]) -> list["Exchange"]:
        """For these parameters and their operands. There is one for each set of processes that must meet."""
        pools: dict[tuple[DeviceMesh, Sequence[int], torch.device], list[_Mean]] = {}
        for param, operands in members:
            if not is_sharded(param):
                continue
            for name in filter(operands.__contains__, self._axes):
                axes = self._axes[name]
                across = tuple(i for i, x in enumerate(param.placements) if split_axis(x) in range(param.dim())[axes])
                if across:
                    share = math.prod(local_shard(param).shape[axes]) / math.prod(param.shape[axes])
                    pools.setdefault((param.device_mesh, across, param.device), []).append(_Mean(operands, name, share))
        return [Exchange(*key, means) for key, means in pools.items()]


class _Mean(NamedTuple):
    operands: State
    name: str
    share: float  # of its terms, that this process has


class Exchange:
    """It replaces the operands by views of one buffer, so that the kernels write straight into what is sent."""

    def __init__(self, mesh: "DeviceMesh", across: Sequence[int], device: torch.device, means: Sequence[_Mean]) -> None:
        self._mesh, self._across = mesh, across
        sizes = [mean.operands[mean.name].numel() for mean in means]
        shares = torch.tensor([mean.share for mean in means], dtype=torch.float32, device=device)
        self._shares = shares.repeat_interleave(torch.tensor(sizes, device=device))
        self._absent = None if all(mean.share for mean in means) else self._shares == 0
        self._buffer = torch.zeros_like(self._shares)
        for mean, part in zip(means, self._buffer.split(sizes), strict=True):
            mean.operands[mean.name] = part.view(mean.operands[mean.name].shape)

    def run(self) -> None:
        self._buffer.mul_(self._shares)
        if self._absent is not None:  # an empty shard writes nothing, and the last step's mean may be infinite
            self._buffer.masked_fill_(self._absent, 0)
        _add_up(self._buffer, self._mesh, self._across)


def are_zero_everywhere(tensors: Sequence[Tensor]) -> bool:
    """Every process gets the same answer, whatever its own shards hold."""
    found = torch.tensor([any(local_shard(x).any() for x in tensors)], dtype=torch.float32)
    for mesh in dict.fromkeys(x.device_mesh for x in tensors if is_sharded(x)):
        _add_up(found, mesh, range(mesh.ndim))
    return not found.item()


def _add_up(values: Tensor, mesh: "DeviceMesh", across: Iterable[int]) -> None:
    sent = values if values.device.type == mesh.device_type else values.to(mesh.device_type)  # NCCL has no CPU side
    for dimension in across:
        distributed.all_reduce(sent, group=mesh.get_group(dimension))
    if sent is not values:
        values.copy_(sent)

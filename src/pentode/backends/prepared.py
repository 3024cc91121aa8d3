"""Work comes with new tensors each time, but its kernels and their arguments follow from the tensors' layout alone.

So it is lowered once, on meta tensors, and a call only says where each of them now lies.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pentode.backends.tape import active
from pentode.core.plan_cache import PlanCache
from pentode.core.sizes import round_up
from pentode.core.torch_private import tree_leaves, tree_map_only

_ALIGNMENT = 16  # the most that any kernel asks of an operand
_SCRATCH_ALIGNMENT = 256


class Prepared(NamedTuple):
    views: list[Tensor]  # what the kernels touch. One that is not a view of an operand is scratch memory.
    run: Callable[[list[int]], None]  # given the views' addresses


class PreparedCalls(threading.local):
    """Each thread has its own, so a `run` may keep state."""

    def __init__(self) -> None:
        self._calls = PlanCache[_Call](512)

    def __call__(self, prepare: Callable[..., Prepared], *operands: Any) -> None:
        """Each operand is a tensor, something hashable, or a named tuple of those."""
        key: list[Any] = [prepare, *map(type, operands)]
        addresses = []
        for operand in operands:
            for x in operand if isinstance(operand, tuple) else (operand,):
                if issubclass(type(x), Tensor):  # isinstance is slow to say no
                    addresses.append(address := (tensor := x).data_ptr())
                    key += x.dtype, x.shape, x.stride(), address % _ALIGNMENT
                else:
                    key.append(x)
        if (call := self._calls.get(layout := tuple(key))) is None:
            call = self._calls.add(layout, _Call(prepare, operands))
        scratch = None
        if call.scratch_bytes:
            scratch = tensor.new_empty(call.scratch_bytes, dtype=torch.int8)
            addresses.append(scratch.data_ptr())
        if active.recording is not None:
            active.recording.hold([scratch, *tree_leaves(operands)])
        call.run([addresses[owner] + offset for owner, offset in call.places])


class _Call:
    def __init__(self, prepare: Callable[..., Prepared], operands: Sequence[Any]) -> None:
        stand_ins = tree_map_only(Tensor, _stand_in, operands)
        tensors = [x for x in tree_leaves(stand_ins) if isinstance(x, Tensor)]
        views, self.run = prepare(*stand_ins)
        # A meta tensor's address is its offset in its storage.
        origins = {x.untyped_storage(): (owner, -x.data_ptr()) for owner, x in enumerate(tensors)}
        self.scratch_bytes, self.places = 0, []
        for view in views:
            if (storage := view.untyped_storage()) not in origins:
                origins[storage] = len(tensors), self.scratch_bytes
                self.scratch_bytes += round_up(max(storage.nbytes(), 1), _SCRATCH_ALIGNMENT)
            owner, start = origins[storage]
            self.places.append((owner, start + view.data_ptr()))


def _stand_in(x: Tensor) -> Tensor:
    lead = x.data_ptr() % _ALIGNMENT // x.itemsize
    extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return torch.empty(lead + extent, dtype=x.dtype, device="meta").as_strided(x.shape, x.stride(), lead)

"""Optimizers over DTensors of every layout, with gradients that are given."""

import copy
import io
from itertools import product
from unittest import mock

import torch
from torch import distributed
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import Parameter

import pentode
from support import optimizers
from support.optimizers import drawn
from support.processes import whole

CASES = {case: (name, {"lr": 0.1, **settings}) for case, (name, settings, _) in optimizers.CASES.items()} | {
    "Adafactor": ("Adafactor", {"beta1": 0.5, "clip_threshold": 0.8}),
    "Adafactor-T5": ("Adafactor", {"lr": 0.1, "relative_step": False, "scale_parameter": False}),
}
# The mesh, and the axis that is divided.
LAYOUTS = [None, ("shards", 0), ("shards", -1), ("shards", -2), ("one replica", 0), ("replicas", 0)]
SHAPES = [(7, 70), (5,), (1, 9), (9, 1), (3, 3, 5), (1,), ()]  # which two processes share unevenly, or cannot share
EVERY_KIND = [
    *product(SHAPES, LAYOUTS, [torch.float32]),
    *product(SHAPES[:3], LAYOUTS[1:2], [torch.bfloat16]),
]
ROWS = list(product(SHAPES[:3], LAYOUTS[1:2], [torch.float32]))
DECAY, SEEDS = 0.05, [1, 2, 3]


def values(seed, kinds):
    """Which bfloat16 holds. Rows and columns differ in size, so a shard's means are not the whole's."""
    tensors = drawn(seed, shapes=[shape for shape, _, _ in kinds])
    return [(x * torch.linspace(0.2, 2, x.numel()).view(x.shape) * 16).round() / 16 for x in tensors]


def new_optimizer(case, params, **changes):
    name, settings = CASES[case]
    return getattr(pentode.optim, name)(params, **settings | {"weight_decay": DECAY} | changes)


def exact(optimizer, params):
    """The weights, with what their rounding lost."""
    remainders = (optimizer.state.get(x, {}).get("remainder", torch.zeros(())) for x in params)
    return [whole(x).float() + whole(remainder) for x, remainder in zip(params, remainders, strict=True)]


def _laid_out(world, tensors, kinds):
    def one(tensor, layout, dtype):
        if layout is None:
            return tensor.to(world.device, dtype)
        mesh, last = world.meshes[layout[0]], Shard(layout[1] % tensor.dim()) if tensor.dim() else Replicate()
        return distribute_tensor(tensor.to(dtype), mesh, [Replicate()] * (mesh.ndim - 1) + [last], src_data_rank=None)

    return [one(tensor, *kind[1:]) for tensor, kind in zip(tensors, kinds, strict=True)]


def _start(world, case, kinds, **changes):
    params = list(map(Parameter, _laid_out(world, values(0, kinds), kinds)))
    return params, new_optimizer(case, params, **changes)


def _give(world, params, grads, kinds):
    for param, grad in zip(params, _laid_out(world, grads, kinds), strict=True):
        param.grad = grad


def stepped(world, case):
    params, optimizer = _start(world, case, EVERY_KIND)
    for seed in SEEDS:
        _give(world, params, values(seed, EVERY_KIND), EVERY_KIND)
        optimizer.step()
    return exact(optimizer, params)


def counted(world, case):
    """What a step costs once it is planned."""
    params, optimizer = _start(world, case, ROWS)
    _give(world, params, values(1, ROWS), ROWS)
    optimizer.step()
    _give(world, params, values(2, ROWS), ROWS)
    kind = pentode.kernels.call.Call
    with (
        mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as collective,
        mock.patch.object(kind, "run_apart", autospec=True, side_effect=kind.run_apart) as run,
        mock.patch.object(kind, "__init__", side_effect=AssertionError("the step was planned again")),
    ):
        optimizer.step()
    return {"collectives": collective.call_count, "calls": run.call_count}


def scaled(world, case, clips):
    """Before each good step comes one that overflows in the first process's shard alone."""
    params, optimizer = _start(world, case, ROWS)
    scaler = torch.amp.GradScaler(world.device, init_scale=64)
    scaler.scale(torch.zeros((), device=world.device))
    for seed, overflows in product(SEEDS, [True, False]):
        grads = [x * scaler.get_scale() for x in values(seed, ROWS)]
        if overflows:
            grads[2][0, 0] = torch.inf
        _give(world, params, grads, ROWS)
        if clips:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(params, 2.0)
        scaler.step(optimizer)
        scaler.update()
    return exact(optimizer, params), scaler.get_scale()


def warmed_up(world):
    """A schedule's first step is at lr 0, and the second process, with its empty shard, sees no gradient in it."""
    params, optimizer = _start(world, "Adafactor-T5", ROWS[2:])
    for seed, optimizer.param_groups[0]["lr"] in zip(SEEDS, [0.0, 0.1, 0.1], strict=True):
        _give(world, params, values(seed, ROWS[2:]), ROWS[2:])
        optimizer.step()
    return exact(optimizer, params)


def summed(world):
    """Tensor parallelism leaves a replicated parameter's gradient as a term in each process."""
    mesh = world.meshes["shards"]
    param = Parameter(DTensor.from_local(torch.zeros(3), mesh, [Replicate()]))
    optimizer = pentode.optim.GradientDescent([param], lr=1)
    for placement in (Replicate(), Partial()):
        param.grad = DTensor.from_local(torch.ones(3), mesh, [placement])
        optimizer.step()
    return whole(param)


def refused(world):
    (params, optimizer), messages = _start(world, "Adafactor", ROWS), {}
    _give(world, params, values(1, ROWS), ROWS)
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    distributed.all_gather_object(files := [None] * world.size, file.getvalue())
    partial = Parameter(DTensor.from_local(torch.ones(3), world.meshes["shards"], [Partial()]))
    partial.grad = copy.deepcopy(partial.detach())
    plain, by_columns = ([(shape, layout, dtype) for shape, _, dtype in ROWS] for layout in (None, ("shards", -1)))
    for name, attempt in {
        "a neighbour's": lambda: optimizer.load_state_dict(torch.load(io.BytesIO(files[world.rank - 1]))),
        "unsharded": lambda: _start(world, "Adafactor", plain)[1].load_state_dict(optimizer.state_dict()),
        "by columns": lambda: _start(world, "Adafactor", by_columns)[1].load_state_dict(optimizer.state_dict()),
        "partial": new_optimizer("Adagrad", [partial]).step,
    }.items():
        try:
            attempt()
        except pentode.PentodeError as error:
            messages[name] = str(error)
    return messages


STEPPED = ["Ftrl", "AdagradDA", "Adafactor"]  # kernels are slow to compile; every class is checkpointed
SCALED = [("AdagradDA", True), ("Adafactor", False)]  # and whether the gradients are clipped
SCENARIOS = [
    *product([stepped], STEPPED),
    *product([counted], ["Ftrl", "Adafactor"]),
    *((scaled, *arguments) for arguments in SCALED),
    (warmed_up,),
    (summed,),
    (refused,),
]

"""Runs under FSDP2 and DDP that are saved and resumed, in each of the ways that PyTorch has."""

import copy
import io
from itertools import product

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from support.scenarios.steps import CASES, exact, new_optimizer, values

KINDS = [((5, 7), None, torch.float32), ((3,), None, torch.float32), ((1, 9), None, torch.bfloat16)]
OPTIONS = {
    "files": StateDictOptions(),
    "flattened": StateDictOptions(flatten_optimizer_state_dict=True),
    "full": StateDictOptions(full_state_dict=True),
    "broadcast": StateDictOptions(full_state_dict=True, broadcast_from_rank0=True),
}


class _Weight(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.weight = nn.Parameter(value)

    def forward(self, grad):
        return (self.weight * grad.to(self.weight)).sum().float()


class _Weights(nn.ModuleList):
    """Its input is its gradient."""

    def forward(self, grads):
        return sum(layer(grad) for layer, grad in zip(self, grads, strict=True))


class Run:
    """`spread` names a mesh, or is "offloaded", "DDP" or "alone". Under FSDP2 the vector stays a plain tensor."""

    def __init__(self, world, case, spread, seed=0):
        weights = (x.to(world.device, dtype) for x, (_, _, dtype) in zip(values(seed, KINDS), KINDS, strict=True))
        self.model = _Weights(map(_Weight, weights))
        if spread == "DDP":
            self.model = DistributedDataParallel(self.model)
        elif spread != "alone":
            policy = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if spread == "offloaded" else {}
            for layer in (self.model[0], self.model[2]):
                fully_shard(layer, mesh=world.meshes["shards" if policy else spread], **policy)
        self.optimizer = new_optimizer(case, self.model.parameters())

    def train(self, *seeds):
        for seed in seeds:
            self.model(values(seed, KINDS)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def weights(self):
        return exact(self.optimizer, list(self.model.parameters()))

    def get(self, options=None):
        return dict(zip(("model", "optim"), get_state_dict(self.model, self.optimizer, options=options), strict=True))

    def set(self, state, options=None):
        model, optim = state["model"], state["optim"]
        set_state_dict(self.model, self.optimizer, model_state_dict=model, optim_state_dict=optim, options=options)
        return self

    def load(self, folder, options=None, **arguments):
        checkpoint.load(state := self.get(options), checkpoint_id=folder, **arguments)
        return self.set(state, options)


def _pass_on(world, source, target, way, folder):
    if way in ("full", "broadcast") and world.device == "cuda" and world.size > 1:
        pytest.skip("gloo cannot gather a DTensor that is on a GPU")
    if way == "own":
        torch.save(source.optimizer.state_dict(), file := io.BytesIO())
        target.model.load_state_dict(source.model.state_dict())
        target.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    elif (options := OPTIONS[way]).broadcast_from_rank0:  # set_state_dict would skip the model where none is given
        model, optim = (state if world.rank == 0 else {} for state in copy.deepcopy(source.get(options)).values())
        set_model_state_dict(target.model, model, options=options)
        set_optimizer_state_dict(target.model, target.optimizer, optim, options=options)
    elif options.full_state_dict:
        target.set(copy.deepcopy(source.get(options)), options)
    else:
        checkpoint.save(source.get(options), checkpoint_id=folder)
        target.load(folder, options)


def resumed(world, case, spread, way):
    """A run that is never saved; one saved before its first step and after its second; and those resumed from it."""
    saved, early, late = (Run(world, case, spread, seed) for seed in (0, 8, 9))
    _pass_on(world, saved, early, way, world.folder / f"{case}-{spread}-{way}-early")
    _pass_on(world, saved.train(1, 2), late, way, world.folder / f"{case}-{spread}-{way}")
    if way == "full":  # what was loaded can be saved at once
        _pass_on(world, late, Run(world, case, spread), way, None)
    unbroken = Run(world, case, spread).train(1, 2, 3, 4)
    return [run.weights() for run in (unbroken, saved.train(3, 4), early.train(1, 2, 3, 4), late.train(3, 4))]


def resized(world, case):
    """A step alone, one in shards, one as replicas, and the last alone again."""
    first, second, third = (world.folder / f"{case}-resized-{step}" for step in (1, 2, 3))
    if world.rank == 0:
        checkpoint.save(Run(world, case, "alone").train(1).get(), checkpoint_id=first, no_dist=True)
    distributed.barrier()
    checkpoint.save(Run(world, case, "shards", 7).load(first).train(2).get(), checkpoint_id=second)
    checkpoint.save(Run(world, case, "replicas", 8).load(second).train(3).get(), checkpoint_id=third)
    return Run(world, case, "alone", 9).load(third, no_dist=True).train(4).weights()


def adopted(world, case):
    """The plain state_dict of one process, loaded as it is into shards."""
    alone, sharded = Run(world, case, "alone").train(1, 2), Run(world, case, "shards", 9)
    sharded.set(alone.get(), OPTIONS["full"]).optimizer.state.clear()
    sharded.optimizer.load_state_dict(alone.optimizer.state_dict())
    return sharded.train(3, 4).weights()


MOVED = ["Ftrl", "AdagradDA", "Adafactor"]
# These are other settings of a class, with no state that its main case lacks.
VARIANTS = ["AdagradDA-cold", "Ftrl-power", "Ftrl-cold", "RMSProp", "Adafactor-T5"]
RESUMED_IF_EXHAUSTIVE = list(product(VARIANTS, ["shards"], ["files"]))
RESUMED = [
    *product([case for case in CASES if case not in VARIANTS], ["shards"], ["files"]),
    *product(["Ftrl", "Adafactor"], ["shards"], ["flattened", "full", "broadcast", "own"]),
    ("GradientDescent", "shards", "full"),  # which has state for only one of the parameters
    *product(["Ftrl", "Adafactor"], ["DDP"], ["files"]),
    ("Adafactor", "offloaded", "files"),
]
SCENARIOS = [*((resumed, *arguments) for arguments in RESUMED), *product([resized, adopted], MOVED)]
EXHAUSTIVE = [(resumed, *arguments) for arguments in RESUMED_IF_EXHAUSTIVE]

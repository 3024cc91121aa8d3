"""A tiny accelerated T5, trained under DDP and FSDP2. Each process takes its part of every batch."""

from itertools import product

import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers.models.t5.modeling_t5 import T5Block

import pentode
from support.processes import whole
from support.training import matrices_in, small_model

SETTINGS = {"Ftrl": {"lr": 0.02}, "Adafactor": {"lr": 0.002, "relative_step": False, "scale_parameter": False}}
STEPS = range(3)


def new_model(**fields):
    return small_model(vocab_size=71, **fields)  # which makes uneven shards


def batch(step, device="cpu", rows=slice(None)):
    """Both halves have as many labels, so the mean of their losses is the whole's."""
    random = torch.Generator().manual_seed(step)
    source, target = (torch.randint(2, 71, (4, length), generator=random) for length in (19, 7))
    mask = torch.arange(19) < torch.tensor([[19], [11], [5], [16]])
    labels = target.where(torch.arange(7) < torch.tensor([[7], [3], [4], [6]]), -100)
    tensors = {"input_ids": source, "attention_mask": mask.long(), "labels": labels}
    return {name: x[rows].to(device) for name, x in tensors.items()}


class _Run:
    def __init__(self, world, spread, optimizer, *features, **fields):
        self.world = world
        self.model = self.bare = new_model(device=world.device, **fields)
        if "stock" not in features:
            pentode.accelerate(self.model)
        if "checkpointing" in features:
            self.model.gradient_checkpointing_enable()
        if "qat" in features:
            pentode.qat.prepare(self.model, "q4_0")
        if spread == "DDP":
            self.model = DistributedDataParallel(self.model)
        else:
            policy = MixedPrecisionPolicy(torch.bfloat16 if "bfloat16" in features else None, torch.float32)
            for unit in [*(x for x in self.model.modules() if isinstance(x, T5Block)), self.model]:
                fully_shard(unit, mesh=world.meshes["shards"], mp_policy=policy)
        self.optimizer = getattr(pentode.optim, optimizer)(self.model.parameters(), **SETTINGS[optimizer])

    def train(self, steps):
        """The weights after these."""
        rank, size = self.world.rank, 4 // self.world.size
        for step in steps:
            torch.manual_seed(step)
            self.model(**batch(step, self.world.device, slice(rank * size, (rank + 1) * size))).loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return {name: whole(x) for name, x in self.bare.named_parameters()}

    def state(self):
        return dict(zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True))


def trained(world, *arguments):
    return _Run(world, *arguments).train(STEPS)


def interrupted(world):
    saved, resumed = (_Run(world, "FSDP2", "Ftrl", dropout_rate=0.1, num_layers=1) for _ in range(2))
    saved.train(STEPS[:1])
    checkpoint.save(saved.state(), checkpoint_id=world.folder / "t5")
    checkpoint.load(state := resumed.state(), checkpoint_id=world.folder / "t5")
    set_state_dict(resumed.model, resumed.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    return saved.train(STEPS[1:]), resumed.train(STEPS[1:])


def exported(world, spread):
    """Each process names another file, to show which of them write."""
    run = _Run(world, spread, "Ftrl", "qat")
    weights, path = run.train(STEPS), world.folder / f"{spread}-{world.rank}.gguf"
    pentode.qat.export(run.model, path)
    return weights, path.read_bytes() if path.exists() else None


def exported_from_casts(world):
    """The error of a failed export, and each layer's matrix as a file holds it and as the forward pass used it."""
    run, used = _Run(world, "FSDP2", "Ftrl", "qat", "bfloat16", "stock", is_tied=False), {}
    try:
        refusal = pentode.qat.export(run.model, world.folder / "absent" / "casts.gguf")
    except pentode.PentodeError as error:
        refusal = str(error)
    run.train(STEPS[:1])
    for layer in run.model.modules():
        if hasattr(layer, "rounded_weight"):
            layer.register_forward_hook(lambda layer, *_: used.update({layer: layer.rounded_weight().cpu()}))
    with torch.no_grad():
        run.model(**batch(0, world.device))
    pentode.qat.export(run.model, world.folder / f"casts-{world.rank}.gguf")
    held = matrices_in(world.folder / "casts-0.gguf", run.model)
    pairs = [(values, used.get(layer)) for layer, values in held.items()]
    run.train(STEPS[1:2])
    return refusal, pairs


TRAINED = [
    ("DDP", "Ftrl"),
    ("DDP", "Adafactor", "checkpointing"),
    ("FSDP2", "Adafactor"),
    ("FSDP2", "Ftrl", "checkpointing"),
]
MIXED = ("FSDP2", "Ftrl", "checkpointing", "bfloat16")
SCENARIOS = [
    *((trained, *x) for x in [*TRAINED, MIXED]),
    (interrupted,),
    (exported_from_casts,),
    *product([exported], ["DDP", "FSDP2"]),
]

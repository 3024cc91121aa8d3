"""Real processes on loopback. They are slow to start, so one set runs every scenario and the tests read the results."""

import datetime
import os
import subprocess
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import filelock
import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh


class Setup(NamedTuple):
    backend: str
    device: str
    size: int


# NCCL refuses two processes on one card.
SETUPS = {"cpu": Setup("gloo", "cpu", 2), "nccl": Setup("nccl", "cuda", 1), "shared-card": Setup("gloo", "cuda", 2)}
LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")


def environment(device):
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    return os.environ | LOOPBACK | hidden | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path}


class World:
    """What a scenario knows of its processes."""

    def __init__(self, folder, setup, rank):
        self.folder, self.device, self.size, self.rank = folder, setup.device, setup.size, rank
        if self.device == "cuda":
            torch.cuda.set_device(0)
        store, patience = (folder / "store").as_uri(), datetime.timedelta(minutes=1)
        distributed.init_process_group(setup.backend, store, patience, self.size, rank)
        # From groups, as init_device_mesh may put NCCL in gloo's place.
        every, alone = distributed.group.WORLD, [distributed.new_group([i]) for i in range(self.size)][rank]
        ranks, names = torch.arange(self.size), ("replicate", "shard")
        self.meshes = {
            "shards": DeviceMesh.from_group(every, self.device),
            "one replica": DeviceMesh.from_group([alone, every], self.device, ranks[None], mesh_dim_names=names),
            "replicas": DeviceMesh.from_group([every, alone], self.device, ranks[:, None], mesh_dim_names=names),
        }


def whole(tensor):
    """A copy on the CPU, joined from its shards with no help from DTensor."""
    if not hasattr(tensor, "placements"):
        return tensor.detach().to("cpu", copy=True)
    joined = whole(tensor.to_local())
    for dimension, placement in enumerate(tensor.placements):
        if placement.is_shard():
            group = tensor.device_mesh.get_group(dimension)
            distributed.all_gather_object(parts := [None] * group.size(), joined, group)
            joined = torch.cat(parts, placement.dim)
    return joined


def _file(folder, scenario, arguments, rank):
    return folder / f"{'-'.join(map(str, [scenario.__name__, *arguments, rank]))}.pt"


def _work(rank, folder, setup, scenarios):
    world = World(folder, setup, rank)
    for scenario, *arguments in scenarios:
        try:
            outcome = {"result": scenario(world, *arguments)}
        except pytest.skip.Exception as reason:
            outcome = {"skipped": str(reason)}
        except Exception:
            outcome = {"error": traceback.format_exc()}
        torch.save(outcome, _file(folder, scenario, arguments, rank))
    distributed.destroy_process_group()


def serve(scenarios, exhaustive=()):
    """For the script that `Results` starts. Each scenario is a function of the `World`, and its other arguments."""
    folder, setup = Path(sys.argv[1]), SETUPS[sys.argv[2]]
    scenarios = [*scenarios, *exhaustive] if "--exhaustive" in sys.argv else scenarios
    method = "fork" if setup.device == "cpu" and sys.platform == "linux" else "spawn"  # forks share the imports
    torch.multiprocessing.start_processes(_work, (folder, setup, scenarios), setup.size, start_method=method)


class Results:
    """Of a script that calls `serve`. It runs once, however many of pytest's workers ask."""

    def __init__(self, module, name, tmp_path_factory, is_exhaustive=False):
        self.setup, base = SETUPS[name], tmp_path_factory.getbasetemp()
        self.folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"processes-{name}"
        self._log = self.folder / "log"
        with filelock.FileLock(self.folder.with_suffix(".lock")):
            if not self.folder.exists():
                self.folder.mkdir()
                with self._log.open("w") as log:
                    command = [sys.executable, "-X", "faulthandler", "-m", module, self.folder, name]
                    command += ["--exhaustive"] * is_exhaustive
                    subprocess.run(command, env=environment(self.setup.device), stdout=log, stderr=log, check=False)

    def of(self, scenario, *arguments):
        """One for each process."""
        files = [_file(self.folder, scenario, arguments, rank) for rank in range(self.setup.size)]
        if not all(file.exists() for file in files):
            pytest.fail(f"the processes stopped early:\n{self._log.read_text()[-4000:]}", pytrace=False)
        outcomes = list(map(torch.load, files))
        if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
            pytest.fail("\n".join(dict.fromkeys(errors)), pytrace=False)
        if "skipped" in outcomes[0]:
            pytest.skip(outcomes[0]["skipped"])
        return [outcome["result"] for outcome in outcomes]

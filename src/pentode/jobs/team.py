"""The processes of one torchrun. The first holds the coordinator, and the others reach it through gloo."""

import multiprocessing
import os
import pickle
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]  # public, but not in __all__
from torch.distributed.rendezvous import rendezvous

from pentode.backends.select import resolve_device
from pentode.core.errors import ArgumentError, DeviceError, first_line
from pentode.jobs.coordinator import Coordinator, Window
from pentode.jobs.tasks.task import Outcome, Task

_PATIENCE = timedelta(days=7)  # a dead process closes its connections, so no clock needs to notice it


class Team:
    """Outside torchrun, a team of one."""

    def __init__(self) -> None:
        launch = os.environ if _is_torchrun_worker() else dict[str, str]()
        self.rank, self.size = int(launch.get("RANK", 0)), int(launch.get("WORLD_SIZE", 1))
        self.is_launched, self._local_rank = bool(launch), int(launch.get("LOCAL_RANK", 0))
        self.is_restarted = int(launch.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0
        self.verdict: str | None = None
        """Of a job that had ended before this restart: its error, or "" if it had none."""
        self._store: Store | None = None

    def device(self, named: str | None) -> str | None:
        takes_gpu = named == "cuda" or (named is None and resolve_device(None).type == "cuda")
        return f"cuda:{self._local_rank}" if self.is_launched and takes_gpu else named

    @contextmanager
    def joined(self) -> Iterator[None]:
        if not self.is_launched:
            yield
            return
        with _blaming_peers():
            # torchrun's store outlives its workers. Its own count of restarts leaves out those for another machine.
            self._store = store = PrefixStore("pentode", next(rendezvous("env://"))[0])
            if not (self.rank or self.is_restarted):
                self.mark("launched")
            # A store that saw the launch knows if the job began. If it did not, an unfinished job is not this one.
            self.is_restarted = store.check(["begun"]) or (self.is_restarted and not store.check(["launched"]))
            self.verdict = store.get("verdict").decode() if store.check(["verdict"]) else None
            fresh = PrefixStore(self._round(store), store)
            distributed.init_process_group("gloo", None, _PATIENCE, self.size, self.rank, fresh)
        try:
            yield
        finally:
            distributed.destroy_process_group()

    def mark(self, stage: str, note: str = "") -> None:
        """For the processes of a later restart."""
        if self._store is not None:
            self._store.set(stage, note)

    def greet(self, model: dict[str, Any], task: Task) -> None:
        """Waits for the others to load their models, so that a wrong one writes no row. Then gives them the task."""
        for rank in range(1, self.size):
            theirs = _receive(rank)
            if different := [name for name in model if theirs.get(name) != model[name]]:
                raise ArgumentError(f"process {rank} differs in {' and '.join(different)}: give every machine the same")
        for rank in range(1, self.size):
            _send(task, rank)

    @contextmanager
    def serving(self, coordinator: Coordinator) -> Iterator[None]:
        """With a thread for each other process, which ends when that one has given back all it took."""
        with ThreadPoolExecutor(self.size, "pentode-serving") as threads:
            served = [threads.submit(_serve, coordinator, rank) for rank in range(1, self.size)]
            try:
                yield
                for thread in served:
                    thread.result()
            except BaseException as error:
                coordinator.abandon(error)
                raise

    def _round(self, store: Store) -> str:
        """A name that only the living processes share. Under an old one, gloo would find dead processes' addresses."""
        if self.rank:
            name = store.get(f"ticket {store.add('tickets', 1)}").decode()
            store.add(name, 1)
            return name
        name, answered = secrets.token_hex(8), 0
        while store.add(name, 0) < self.size - 1:
            while answered < store.add("tickets", 0):
                answered += 1
                store.set(f"ticket {answered}", name)
            time.sleep(0.02)
        return name


class RemoteCoordinator:
    """The first process's coordinator, from another."""

    def __init__(self, model: dict[str, Any]) -> None:
        self.task: Task = self._ask(model)

    def take(self, most: int) -> Window | None:
        window: Window | None = self._ask(("take", most))
        return window

    def give(self, first: int, outcomes: list[Outcome]) -> None:
        self._ask(("give", first, outcomes))

    def abandon(self, error: BaseException) -> None:
        """The connection closes with this process, which tells the coordinator."""

    def leave(self) -> None:
        self._ask(("leave",))

    def _ask(self, message: object) -> Any:
        _send(message, 0)
        return _receive(0)


def _is_torchrun_worker() -> bool:
    """A worker's own subprocess inherits its variables, but has no peers to wait for."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    with suppress(OSError):  # only Linux shows the parent's, and torchrun itself lacks this one
        if b"\0TORCHELASTIC_RUN_ID=" in b"\0" + Path(f"/proc/{os.getppid()}/environ").read_bytes():
            return False
    # torchrun gives each worker a session of its own, or with --run-path starts it by multiprocessing.
    return not hasattr(os, "getsid") or os.getsid(0) == os.getpid() or multiprocessing.parent_process() is not None


def _serve(coordinator: Coordinator, rank: int) -> None:
    try:
        while (message := _receive(rank))[0] != "leave":
            _send(getattr(coordinator, message[0])(*message[1:]), rank)
        _send(None, rank)
    except BaseException as error:
        coordinator.abandon(error)
        raise


def _send(message: object, rank: int) -> None:
    data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
    with _blaming_peers():
        distributed.send(torch.tensor([len(data)]), rank)
        distributed.send(data, rank)


def _receive(rank: int) -> Any:
    size = torch.zeros(1, dtype=torch.int64)
    with _blaming_peers():
        distributed.recv(size, rank)
        data = torch.empty(int(size), dtype=torch.uint8)
        distributed.recv(data, rank)
    return pickle.loads(data.numpy().data)


@contextmanager
def _blaming_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cure = "see its messages, and go on with --resume"
        raise DeviceError(f"another process of this job is out of reach: {cure} ({first_line(error)[:200]})") from None

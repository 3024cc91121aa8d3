"""How many threads to run. PyTorch counts the host's cores, and a container's CPU quota throttles so many."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from pentode.core import torch_private

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def thread_count() -> int:
    """PyTorch's, which is first lowered to the quota unless the user chose it: the two share one pool."""
    if (count := torch.get_num_threads()) > cpu_quota() and not _is_chosen(count):
        torch.set_num_threads(count := cpu_quota())
    return count


@cache
def cpu_quota() -> int:
    """The whole CPUs that the process may keep busy: the least of its cgroup's limit and every ancestor's."""
    quota = sys.maxsize
    with suppress(OSError):  # not Linux
        for files in _limit_files():
            with suppress(OSError, ValueError):  # with no limit, version 2 has "max" or no file
                allowed, period = (int(word) for file in files for word in file.read_text().split())
                if allowed > 0:  # and version 1 has -1
                    quota = min(quota, max(allowed // period, 1))
    return quota


def _limit_files() -> Iterator[list[Path]]:
    for line in _MEMBERSHIPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        # The root counts too: a container may see its own group there, and still be told the host's path to it.
        for group in (own := Path(path.lstrip("/"))), *own.parents:
            if not controllers:
                yield [_CGROUPS / group / "cpu.max"]
            elif "cpu" in controllers.split(","):
                yield [_CGROUPS / "cpu" / group / name for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]


def _is_chosen(count: int) -> bool:
    """PyTorch does not say. But `set_num_threads` also gives MKL a count, which is otherwise 0."""
    if os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return True
    if (exchange := _mkl_exchange()) is None:
        return count != torch.get_num_interop_threads()  # without MKL, the two have one default
    exchange(chosen := exchange(0))
    return bool(chosen)


@cache
def _mkl_exchange() -> "ctypes._NamedFuncPointer | None":
    """Sets the calling thread's count, and returns the one before."""
    return getattr(ctypes.CDLL(torch_private.EXTENSION_FILE), "MKL_Set_Num_Threads_Local", None)

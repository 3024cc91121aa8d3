"""Which device is the default, and how many threads a container's quota leaves. The cards and cgroups are mocks."""

import os
import subprocess
import sys

import pytest
import torch

from pentode.backends import select
from pentode.backends.cpu import quota
from pentode.core.errors import DeviceError


@pytest.fixture
def card(monkeypatch):
    def install(capability):
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)

    select._warn_once.cache_clear()
    return install


@pytest.mark.parametrize(
    ("capability", "missing", "words"),
    [
        ((7, 5), None, "this card has 7.5"),
        ((7, 0), "triton", "this card has 7.0"),
        ((9, 0), "triton", "install triton"),
        ((8, 0), "cuda.bindings.driver", "cuda-bindings"),
    ],
)
def test_a_gpu_that_is_passed_over_gets_one_line(card, monkeypatch, caplog, capability, missing, words):
    card(capability)
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    assert select.resolve_device("cpu").type == "cpu"
    assert not caplog.messages
    assert select.resolve_device(None) == select.resolve_device(None) == torch.device("cpu")
    (line,) = caplog.text.splitlines()
    assert "Running on the CPU" in line
    assert words in line


def test_a_gpu_that_is_asked_for_is_never_passed_over(card, monkeypatch):
    card((9, 0))
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(DeviceError, match="install triton"):
        select.backend_for(torch.device("cuda", 63))


def v1(group, allowed):
    return {f"cpu/{group}/cpu.cfs_quota_us": str(allowed), f"cpu/{group}/cpu.cfs_period_us": "100000"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("memberships", "files", "wanted"),
    [
        ("0::/", {"cpu.max": "800000 100000"}, 8),
        ("0::/", {"cpu.max": "max 100000"}, sys.maxsize),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/job", {"pod/cpu.max": "125000 50000", "pod/job/cpu.max": "max 100000"}, 2),
        ("0::/pod/job", {"pod/cpu.max": "800000 100000", "pod/job/cpu.max": "300000 100000"}, 3),
        ("5:cpuset:/other\n4:cpu,cpuacct:/job\n0::/", v1("", -1) | v1("job", 400000) | v1("other", 100000), 4),
        ("4:cpu,cpuacct:/docker/abc", v1("", 600000), 6),
        ("1:cpu:/", v1("", -1), sys.maxsize),
        (None, {}, sys.maxsize),
    ],
)
def test_the_quota(tmp_path, monkeypatch, memberships, files, wanted):
    write(tmp_path, files | ({"self": memberships} if memberships else {}))
    monkeypatch.setattr(quota, "_MEMBERSHIPS", tmp_path / "self")
    monkeypatch.setattr(quota, "_CGROUPS", tmp_path)
    assert quota.cpu_quota.__wrapped__() == wanted


def test_threads_keep_to_the_quota_unless_the_user_set_a_number():
    script = """
import os, torch
default = torch.get_num_threads()
from pentode import ops
from pentode.backends.cpu import quota
quota.cpu_quota = lambda: 1
print(default, torch.get_num_threads())

def report():
    ops.inv(torch.ones(2**17))
    print(torch.get_num_threads())

os.environ["OMP_NUM_THREADS"] = str(default)
report()
del os.environ["OMP_NUM_THREADS"]
report()
torch.set_num_threads(default + (not torch.backends.mkl.is_available()))
report()
"""
    unset = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=unset, check=True)
    default, imported, by_variable, limited, by_call = map(int, done.stdout.split())
    assert default == imported == by_variable <= by_call
    assert limited == 1

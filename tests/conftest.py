import logging
import os
import sys
import tempfile

import pytest
import torch

# Both must be set before anything reads them. Workers and subprocesses inherit the cache, and share its kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PENTODE_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="pentode-tests-")
    os.environ["PENTODE_CACHE"] = _cache.name

from support.backends import BACKENDS, COMPILED, SECONDARY, TWIN, open_backend

from pentode.backends import cache, select
from pentode.cli import main
from pentode.kernels import call


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the wide sweeps and the cross-compilation")


def pytest_configure(config):
    config.addinivalue_line("markers", "sweep(group): each case, or each group, takes only one secondary backend")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Compiling and interpreting are most of a sweep's time, so its other pairings wait for --exhaustive."""
    items, seen = (yield), {name: {} for name in SECONDARY}
    for item in items if isinstance(items, list) else []:
        if (mark := item.get_closest_marker("sweep")) and (name := item.callspec.params["routed_device"]) in seen:
            number = seen[name].setdefault(mark.args or item, len(seen[name]))
            if SECONDARY[number % len(SECONDARY)] != name:
                item.add_marker(pytest.mark.exhaustive)
    return items


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")


@pytest.fixture
def is_exhaustive(request):
    return request.config.getoption("--exhaustive")


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Every backend: each CPU path, Triton (interpreted if there is no GPU) and CUDA."""
    return open_backend(request.param)


@pytest.fixture(params=COMPILED)
def compiled_backend(request):
    """The backends that are quick enough for whole models."""
    return open_backend(request.param)


@pytest.fixture(params=[*BACKENDS, "twin"])
def routed_device(request, monkeypatch):
    """A device whose formulas and operators go to each backend in turn."""
    chosen = TWIN if request.param == "twin" else open_backend(request.param)
    monkeypatch.setitem(select.backends, chosen.device, chosen)
    call.plans.clear()
    yield chosen.device
    call.plans.clear()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return request.param


@pytest.fixture
def run(monkeypatch, capsys):
    """The command line: its status, its standard output and its standard error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pentode", *map(str, arguments)])
        monkeypatch.setattr(logging.getLogger("pentode"), "handlers", [])
        monkeypatch.setattr(cache, "_announce", lambda folder: None)  # which depends on the tests before
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run

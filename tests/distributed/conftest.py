import pytest
from support.marks import needs_gpu
from support.processes import SETUPS, Results


@pytest.fixture(
    scope="session", params=[pytest.param(name, marks=[needs_gpu] * (x.device == "cuda")) for name, x in SETUPS.items()]
)
def results(request, tmp_path_factory):
    return Results("support.scenarios", request.param, tmp_path_factory, request.config.getoption("--exhaustive"))

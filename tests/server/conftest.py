import pytest
from support.serving import KEY, save_tiny, serving

import pentode


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def model(folder):
    return pentode.load(folder, dtype="float32")


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, KEY) as address:
        yield address

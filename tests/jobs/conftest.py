import pytest
from support.checkpoints import add_word_tokenizer, copy_of_tiny

import pentode


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return add_word_tokenizer(copy_of_tiny(tmp_path_factory.mktemp("jobs")))


@pytest.fixture(scope="session")
def model(tiny):
    return pentode.load(tiny, device="cpu")


@pytest.fixture
def job(run, tiny, tmp_path, monkeypatch):
    """A command on the tiny model, in an empty folder."""
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    return lambda command, *flags, model=tiny: run(command, model, "--device", "cpu", *flags)

"""Jobs that commit 1160fd8 began on the tiny model, and that were stopped after their first two rows.

Each case has the command, and the files as that release left them, with a character for each byte.
"""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from pentode.jobs.tasks import Loading

CASES = json.loads((Path(__file__).parents[1] / "data" / "jobs" / "version-1.json").read_text())


@pytest.fixture(autouse=True)
def recorded_tokenizer(monkeypatch):
    """These tests are of rows, whichever way a tokenizer's digest is made."""
    record, identity = json.loads(CASES["resumed"]["bad row"]["files"]["out.jsonl.pentode-resume"]), Loading.identity
    digest = {"the tokenizer": record["identity"]["the tokenizer"]}
    monkeypatch.setattr(Loading, "identity", lambda loading: identity(loading) | digest)


def restored(case):
    for name, content in case["files"].items():
        Path(name).write_bytes(content.encode("latin-1"))
    return case["command"], Path(case["command"][case["command"].index("--output") + 1])


def content_of(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return np.load(path) if path.suffix == ".npy" else path.read_bytes().decode("utf-8-sig")


@pytest.mark.parametrize("case", CASES["resumed"].values(), ids=CASES["resumed"])
def test_it_resumes_to_the_output_of_a_new_job(job, case):
    command, output = restored(case)
    status, _, said = job(*command, "--resume")
    assert (status, "Resuming after 2 of" in said) == (0, True), said
    resumed = content_of(output)
    assert job(*command, "--overwrite")[0] == 0
    assert resumed == (pytest.approx(content_of(output), abs=1e-5) if output.suffix == ".npy" else content_of(output))


@pytest.mark.parametrize("case", CASES["refused"].values(), ids=CASES["refused"])
def test_two_ways_of_reading_or_writing_are_not_mixed(job, case):
    command, _ = restored(case)
    status, _, said = job(*command, "--resume")
    assert (status, "--overwrite" in said, case["cause"] in said) == (2, True, True), said
    assert {path.name: path.read_bytes().decode("latin-1") for path in Path().iterdir()} == case["files"]


def test_the_counts_say_which_rows_they_cover(job):
    command, _ = restored(CASES["resumed"]["bad row"])
    said = job(*command, "--resume")[2]
    assert ("1 of 4 rows have no answer" in said, "2 of the last 2 rows have a cut answer" in said) == (True, True)

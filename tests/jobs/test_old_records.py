"""Jobs that commit 1160fd8 began on the tiny model, and that were stopped after their first two rows.

Each case has the command, and the files as that release left them, with a character for each byte.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

CASES = json.loads((Path(__file__).parents[1] / "data" / "jobs" / "version-1.json").read_text())
DAMAGED_UTF8 = CASES["refused"].pop("other encoding")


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


def test_it_resumes_only_in_the_encoding_that_it_guessed(job):
    command, _ = restored(DAMAGED_UTF8)
    assert "give --encoding utf-8" in job(*command, "--resume")[2]
    assert "--encoding changed" in job(*command, "--resume", "--encoding", "cp1252")[2]
    status, _, said = job(*command, "--resume", "--encoding", "utf-8")
    assert (status, "Resuming after 2 of" in said) == (0, True), said


def test_the_counts_say_which_rows_they_cover(job):
    command, _ = restored(CASES["resumed"]["bad row"])
    said = job(*command, "--resume")[2]
    assert ("1 of 4 rows have no answer" in said, "2 of the last 2 rows have a cut answer" in said) == (True, True)


def test_it_goes_on_with_its_recorded_options_and_not_the_checkpoints(job, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(
        '{"num_beams": 3, "num_return_sequences": 2, "bad_words_ids": [[5]]}'
    )
    command, output = restored(CASES["resumed"]["bad row"])
    assert job(*command, "--resume", model=folder)[0] == 0
    resumed = content_of(output)
    assert job(*command, "--overwrite")[0] == 0
    assert resumed == content_of(output)


def test_plain_means_are_not_mixed_with_a_models_own_vectors(job, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text("{}")
    status, _, said = job(*restored(CASES["resumed"]["vectors"])[0], "--resume", model=folder)
    assert (status, "modules.json" in said, "--overwrite" in said) == (2, True, True)

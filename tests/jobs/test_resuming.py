import csv
import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import support.jobs
from support.checkpoints import add_word_tokenizer, copy_of_tiny
from support.jobs import SAMPLING, interrupted, read_rows, texts, write_rows
from support.processes import environment

from pentode.jobs import worker
from pentode.jobs.journal import FileJournal, open_journal
from pentode.jobs.loading import Loading
from pentode.jobs.tasks.task import Task
from pentode.jobs.writers.parquet import ParquetWriter

FILES = "--input", "in.jsonl", "--output", "out.jsonl"
COMMAND = "generate", *FILES, *SAMPLING
OUT, PARTIAL, RECORD = (Path(f"out.jsonl{end}") for end in ("", ".pentode-partial", ".pentode-resume"))
TORCHRUN = (
    *("-c", "import pentode.cli, pentode.jobs.job, torch.distributed.run; torch.distributed.run.main()"),
    *("--nproc-per-node=2", "--max-restarts=1"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
    f"--start-method={'fork' if sys.platform == 'linux' else 'spawn'}",  # forks share those imports
    "--run-path",
)


def press_ctrl_c():
    raise KeyboardInterrupt


@pytest.fixture
def stop(job, monkeypatch):
    """Leaves a job unfinished."""
    write_rows("in.jsonl", 50)
    monkeypatch.setattr(worker, "_CPU_ROWS", (8, 8))

    def stop(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Task, "run", interrupted(4, press_ctrl_c))
            status, _, said = job(*arguments)
        assert status == 130
        assert "go on with --resume" in said

    return stop


def unbroken(job, seed):
    assert job("generate", "--input", "in.jsonl", "--output", "whole.jsonl", *SAMPLING, "--seed", seed)[0] == 0
    return Path("whole.jsonl").read_bytes()


def refusal(job, *arguments, **options):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, said = job(*arguments, **options)
    assert (status, len(said.splitlines())) == (2, 1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    return said


def test_a_job_goes_on_with_the_seed_that_it_drew(job, stop):
    stop(*COMMAND)
    stop(*COMMAND, "--resume")
    seed = json.loads(RECORD.read_text())["seed"]
    assert not OUT.exists()
    assert job(*COMMAND, "--resume")[0] == 0
    assert OUT.read_bytes() == unbroken(job, seed)
    assert not list(Path().glob("*pentode*"))


def test_the_closing_counts_are_of_the_whole_job(job, stop):
    rows = [{"text": "" if i % 7 == 0 else text, "note": "=A1" * (i % 5 == 0)} for i, text in enumerate(texts(50))]
    Path("in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    command = "generate", "--input", "in.jsonl", "--output", "out.csv", *SAMPLING, "--seed", 1
    stop(*command, "--details")
    said = job(*command, "--details", "--resume")[2]
    with open("out.csv", newline="") as file:
        cut = sum(row["output_finish_reason"] == "length" for row in csv.DictReader(file))
    counts = [
        "pentode: 8 of 50 rows have no answer: see the column output_error",
        f"pentode: {cut} of 50 rows have a cut answer, which stopped at --max-new-tokens 6",
        "pentode: 10 of 50 rows have an escaped cell: a leading ' keeps a spreadsheet from running it",
    ]
    assert said.splitlines()[-3:] == job(*command, "--overwrite")[2].splitlines()[-3:] == counts


@pytest.mark.parametrize(
    ("name", "read"),
    [("out.npy", np.load), ("out.parquet", lambda name: pq.read_table(name)["embedding"].to_pylist())],
)
def test_binary_outputs_resume(job, stop, name, read):
    command = "encode", "--input", "in.jsonl", "--output", name
    stop(*command)
    job(*command, "--resume")
    resumed = read(name)
    job(*command, "--overwrite")
    np.testing.assert_array_equal(resumed, read(name))


@pytest.mark.parametrize("writes", [1, 3, 7])
def test_a_full_disk_loses_no_row(job, stop, monkeypatch, writes):
    """Each window syncs its rows and then its record, so these fail with rows written that no record counts."""
    fsync, allowed = os.fsync, iter(range(writes))

    def filling(file):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(file)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        status, _, said = job(*COMMAND, "--seed", 1)
    assert (status, "No space left" in said, "--resume" in said) == (2, True, True)
    assert job(*COMMAND, "--seed", 1, "--resume")[0] == 0
    assert OUT.read_bytes() == unbroken(job, 1)


def test_resuming_refuses_any_change(job, stop, tmp_path):
    def nudge(tensors):
        tensors["decoder.embed_tokens.weight"][40, 7] += 1

    stop(*COMMAND)
    assert "--resume" in refusal(job, *COMMAND)
    for flag, value in [("--top-k", 3), ("--seed", 1), ("--quant", "q8_0"), ("--template", "w4 {}")]:
        assert f"{flag} changed" in refusal(job, *COMMAND, "--resume", flag, value)
    other = add_word_tokenizer(copy_of_tiny(tmp_path, edit=nudge))
    assert "the model changed" in refusal(job, *COMMAND, "--resume", model=other)
    PARTIAL.write_bytes(PARTIAL.read_bytes().replace(b"w", b"v", 1))
    assert "partial is damaged" in refusal(job, *COMMAND, "--resume")
    Path("in.jsonl").write_text(Path("in.jsonl").read_text().replace("w4", "w5"))
    assert "the input changed" in refusal(job, *COMMAND, "--resume")
    RECORD.write_text('{"version": 3}')
    assert "has version 3" in refusal(job, *COMMAND, "--resume")
    RECORD.write_text('{"version": 1, "rows": "8"}')
    assert "resume is damaged" in refusal(job, *COMMAND, "--resume")
    assert job(*COMMAND, "--overwrite")[0] == 0
    assert len(read_rows(OUT)) == 50


def test_an_output_is_replaced_only_when_asked_and_only_at_the_end(job, stop):
    stop(*COMMAND)
    OUT.write_text("kept")
    OUT.chmod(0o600)
    assert "appeared after" in refusal(job, *COMMAND, "--resume")
    stop(*COMMAND, "--overwrite")
    assert OUT.read_text() == "kept"
    assert job(*COMMAND, "--resume")[0] == 0
    assert (len(read_rows(OUT)), OUT.stat().st_mode & 0o777) == (50, 0o600)
    for flags in ([], ["--resume"]):
        assert "give --overwrite" in refusal(job, *COMMAND, *flags)


def test_a_stop_after_the_last_rename_is_no_loss(job, stop, monkeypatch):
    rename = Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda a, b: rename(a, b).name == OUT.name and press_ctrl_c())
        assert job(*COMMAND, "--seed", 1)[0] == 130
    assert job(*COMMAND, "--seed", 1, "--resume")[0] == 0
    assert (OUT.read_bytes(), list(Path().glob("*pentode*"))) == (unbroken(job, 1), [])


def test_a_stop_before_the_last_rename_takes_no_other_file_for_the_output(job, stop, monkeypatch):
    command = "encode", "--input", "in.jsonl", "--output", "out.parquet"
    with monkeypatch.context() as patch:
        patch.setattr(ParquetWriter, "convert", lambda *arguments: press_ctrl_c())
        assert job(*command)[0] == 130
    Path("out.parquet").write_text("another's")
    assert "appeared after" in refusal(job, *command, "--resume")
    Path("out.parquet.pentode-partial").write_bytes(b"")
    assert "damaged or lost" in refusal(job, *command, "--resume", "--overwrite")


@pytest.mark.parametrize(
    ("owner", "step", "name"), [(Loading, "load", OUT), (Task, "run", OUT), (FileJournal, "publish", "out.parquet")]
)
def test_an_input_that_changes_meanwhile_stops_the_job(job, stop, monkeypatch, owner, step, name):
    inner = getattr(owner, step)
    monkeypatch.setattr(owner, step, lambda *arguments: write_rows("in.jsonl", 60) or inner(*arguments))
    status, _, said = job(*COMMAND, "--output", name)
    assert (status, "changed while" in said, Path(name).exists()) == (2, True, False)


def test_two_jobs_do_not_share_an_output(job, stop):
    with open_journal(OUT, resumes=False, overwrites=False):
        assert "another job is writing" in refusal(job, *COMMAND, "--overwrite")


def doomed(launcher, tiny, rank):
    command = [sys.executable, *launcher, support.jobs.__file__, "generate", tiny, *FILES, *SAMPLING, "--seed", "1"]
    # A script's own folder would otherwise hide modules of the same names as its files.
    env = environment("cpu") | {"DOOMED_RANK": str(rank), "PYTHONSAFEPATH": "1"}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


def test_a_killed_job_resumes(job, tiny):
    write_rows("in.jsonl", 50)
    wanted = unbroken(job, 1)
    assert doomed([], tiny, rank=0).returncode == -signal.SIGKILL
    assert "Resuming after" in job(*COMMAND, "--seed", 1, "--resume")[2]
    assert OUT.read_bytes() == wanted


def test_a_job_runs_with_no_fcntl_and_in_a_subprocess_of_a_worker(job, tiny):
    """One process serves both, since each takes seconds to start. Even a session of its own makes it no worker."""
    write_rows("in.jsonl", 5)
    program = "import sys; sys.modules['fcntl'] = None; from pentode.cli import main; main()"
    command = [sys.executable, "-c", program, "generate", tiny, *FILES, *SAMPLING, "--seed", "1"]
    parent = "import subprocess, sys; subprocess.run(sys.argv[1:], check=True, timeout=300, start_new_session=%s)"
    launch = {"TORCHELASTIC_RUN_ID": "none", "RANK": "1", "WORLD_SIZE": "2"}
    parent %= sys.platform == "linux"
    subprocess.run([sys.executable, "-c", parent, *command], env=environment("cpu") | launch, check=True)
    assert (OUT.read_bytes(), list(Path().glob("*pentode*"))) == (unbroken(job, 1), [])


def test_torchrun_survives_a_killed_worker(job, tiny):
    write_rows("in.jsonl", 800)
    wanted = unbroken(job, 1)
    done = doomed(TORCHRUN, tiny, rank=1)
    assert done.returncode == 0, done.stderr
    assert "Resuming after" in done.stderr
    assert (OUT.read_bytes(), Path("revived").exists()) == (wanted, True)


def test_a_restart_takes_up_no_job_that_its_launch_refused(stop, tiny):
    stop(*COMMAND, "--seed", 1)
    before = RECORD.read_bytes()
    done = doomed(TORCHRUN, tiny, rank=None)
    assert (done.returncode, OUT.exists()) == (1, False)
    assert (done.stderr.count("out.jsonl has an unfinished job"), RECORD.read_bytes()) == (2, before)


def test_torchrun_fails_if_no_row_has_an_answer(job, tiny):
    Path("in.jsonl").write_text('{"text": ""}\n')
    done = doomed(TORCHRUN, tiny, rank=None)
    assert (done.returncode, [row["output"] for row in read_rows(OUT)]) == (1, [None])
    assert done.stderr.count("no row of in.jsonl has an answer") >= 2, done.stderr  # after the restart too

"""Every shell command of the manual, on tiny models. Most run in this process, which has PyTorch loaded."""

import csv
import io
import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.docs import PAGES, ROOT, add_other_families, add_tiny_models, blocks
from support.jobs import read_rows
from support.processes import environment

import pentode

TEXTS = ["The house is wonderful.", "Is it, though?", "I loved it."]
NOT_RUN = {
    ("python3 -m venv", "pip install"): "scripts/test-release installs",
    ("pentode serve", "PENTODE_API_KEY="): "it never ends, and tests/server starts it",
    ("scripts/",): "they run these tests",
    ("pentode bench", "python benchmarks/", "benchmarks/rivals"): "they time real models for minutes",
}
LOOPBACK = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
ROW_READERS = {
    ".csv": lambda name: list(csv.DictReader(io.StringIO(Path(name).read_text("utf-8")))),
    ".jsonl": read_rows,
    ".npy": np.load,
    ".txt": lambda name: Path(name).read_text("utf-8").splitlines(),
}


def commands_of(page):
    lines = "".join(blocks(page, "(?:sh|bash|shell|console)")).replace("\\\n", "").replace(" && ", "\n").splitlines()
    commands = [shlex.split(line.removeprefix(".venv/bin/"), comments=True) for line in lines]
    return [words for words in commands if words and not any(map(" ".join(words).startswith, NOT_RUN))]


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """With each file that a command reads."""
    monkeypatch.chdir(tmp_path)
    add_tiny_models(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    Path("questions.txt").write_text("".join(f"{text}\n" for text in TEXTS))
    Path("prompts.txt").write_text("".join(f"{number}. {text}\n" for number in range(20) for text in TEXTS))
    for name in ("in.jsonl", "pairs.jsonl"):
        Path(name).write_text("".join(json.dumps({"text": x, "query": "Why?", "document": x}) + "\n" for x in TEXTS))
    Path("reviews.csv").write_text("stars,review\n" + "".join(f'5,"{text}"\n' for text in TEXTS))
    Path("articles.csv").write_text("text\n" + "".join(f'"{text}"\n' for text in TEXTS))
    pq.write_table(pa.table({"body": TEXTS}), "passages.parquet")


@pytest.fixture
def shell(run, monkeypatch, capsys):
    """A command's status, standard output and standard error."""

    def shell(*words):
        match words:
            case *command, ">", name:
                status, output, said = shell(*command)
                Path(name).write_text(output, "utf-8")
                return status, "", said
            case "cat", name, "|", *command:
                monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(name).read_bytes())))
                return shell(*command)
            case "pentode", *arguments:
                return run(*arguments)
            case "python", "examples/finetune.py" as script, *arguments:
                monkeypatch.setattr(sys, "argv", [script, *arguments, "--steps=2"])
                with mock.patch.dict(os.environ):  # where the trainer leaves its settings
                    runpy.run_path(script, run_name="__main__")
                return 0, *capsys.readouterr()
            case "torchrun", "--nproc-per-node", "gpu", *arguments:
                command = [sys.executable, "-m", "torch.distributed.run", *LOOPBACK, "--nproc-per-node=1", *arguments]
                done = subprocess.run(command, env=environment("cpu"), capture_output=True, text=True, timeout=600)
                return done.returncode, done.stdout, done.stderr
        pytest.fail(f"cannot run `{shlex.join(words)}`: add a case for it here, or a reason to NOT_RUN")

    return shell


@pytest.mark.usefixtures("users_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)])
def test_each_command_answers(page, shell):
    for words in commands_of(page):
        add_other_families(Path(), words)
        before = set(os.listdir())
        status, output, said = shell(*words)
        assert (status, "no answer" in said) == (0, False), f"{shlex.join(words)}\n{said}"
        written = set(os.listdir()) - before
        assert written <= set(words)
        assert written or output, shlex.join(words)
        for name in written:
            if name.endswith(".gguf"):
                assert pentode.load(name).generate(TEXTS[0], max_new_tokens=1)[0].ids
            else:
                assert len(ROW_READERS[Path(name).suffix](name)) == len(TEXTS)

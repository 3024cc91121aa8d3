"""examples/finetune.py, on a tiny model that has to learn a few answers by heart."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gguf
import pytest
from support.checkpoints import random_t5, tensors_of
from support.marks import needs_gpu
from support.processes import environment

SCRIPT = Path(__file__).parents[1] / "examples" / "finetune.py"
TAUGHT = {"red": "ripe apple", "green": "leaf", "blue sky": "no rain", "no sky": "red rain leaf"}
ROWS = [json.dumps({"input": text, "target": answer}) for text, answer in TAUGHT.items()]
LOOPBACK = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
TORCHRUN = "-m", "torch.distributed.run"
# Most of a worker's time goes in these imports, and forks share them.
IMPORTS = "from support import collector; from transformers import Seq2SeqTrainer, T5ForConditionalGeneration"
FORKING = "-c", f"{IMPORTS}; from torch.distributed.run import main; main()", "--run-path", "--start-method=fork"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    import transformers

    folder, words = tmp_path_factory.mktemp("tiny"), sorted({*" ".join([*TAUGHT, *TAUGHT.values()]).split()})
    pieces = ["<pad>", "</s>", "<unk>", *(f"\N{LOWER ONE EIGHTH BLOCK}{word}" for word in ["", *words])]
    transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0).save_pretrained(folder)
    random_t5(folder, vocab_size=len(pieces), num_layers=1, dropout_rate=0.0)
    return folder


@pytest.fixture
def arguments(tiny, tmp_path, monkeypatch):
    """Its file is as Notepad might leave it."""
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("\n\n".join(ROWS) + "\n  \n", "utf-8-sig", newline="\r\n")
    return ["rows.jsonl", "out.gguf", "--model", str(tiny), "--steps=120", "--lr=0.005", "--batch-size=2"]


@pytest.fixture
def finetune(monkeypatch):
    def finetune(*arguments):
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *arguments])
        with mock.patch.dict(os.environ):  # where the trainer leaves its settings
            runpy.run_path(str(SCRIPT), run_name="__main__")

    return finetune


@pytest.fixture
def refusal(finetune, capsys):
    def refusal(*arguments):
        with pytest.raises(SystemExit, match="2"):
            finetune(*arguments)
        assert not Path("out.gguf").exists() or Path("out.gguf").read_text() == "precious"
        return capsys.readouterr().err.splitlines()[-1]

    return refusal


def assert_taught(run):
    assert run("generate", "out.gguf", *TAUGHT)[:2] == (0, "".join(f"{answer}\n" for answer in TAUGHT.values()))
    assert tensors_of("out.gguf")["enc.blk.0.attn_q.weight"].tensor_type == gguf.GGMLQuantizationType.Q4_0


def test_alone_and_over_a_file_only_when_asked(arguments, finetune, refusal, run, capsys):
    Path("out.gguf").write_text("precious")
    assert refusal(*arguments) == "error: out.gguf exists: pass --overwrite to replace it"
    finetune(*arguments, "--overwrite")
    assert capsys.readouterr().out.endswith("Try: pentode generate out.gguf red\n")
    assert_taught(run)


@pytest.mark.parametrize(
    ("device", "processes", "torchrun"),
    [
        pytest.param("cpu", 2, FORKING if sys.platform == "linux" else TORCHRUN, id="cpu"),
        pytest.param("cpu", 2, TORCHRUN, id="cpu-new-interpreters", marks=pytest.mark.exhaustive),
        pytest.param("cuda", 1, TORCHRUN, id="cuda", marks=needs_gpu),
    ],
)
def test_under_torchrun(arguments, run, device, processes, torchrun):
    command = [sys.executable, *torchrun, *LOOPBACK, f"--nproc-per-node={processes}", SCRIPT, *arguments]
    command.append(f"--steps={120 // processes}")
    done = subprocess.run(command, env=environment(device), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert re.search(r"'epoch': '?60\b", done.stdout)  # so they shared the rows
    assert done.stdout.count("Wrote out.gguf") == 1
    assert_taught(run)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"input": "red", "target": "leaf"},', "each line must be one JSON object"),
        (b'["input", "target"]', 'there is no "input"'),
        (b'{"input": "red", "answer": "leaf"}', 'there is no "target"'),
        (b'{"input": "red", "target": 4}', '"target" must be some text in quotes, not 4'),
        (b'{"input": " ", "target": "leaf"}', '"input" must be some text'),
        (b'{"input": "r\xe9d", "target": "leaf"}', "this is not UTF-8"),
        (b'{"input": "\\ud83d", "target": "leaf"}', "this is not UTF-8"),
    ],
)
def test_a_bad_row_is_named(arguments, refusal, line, words):
    Path("rows.jsonl").write_bytes(ROWS[0].encode() + b"\r\n\r\n" + line)
    assert refusal(*arguments).startswith(f"error: rows.jsonl, line 3: {words}")


@pytest.mark.parametrize(
    ("text", "words"), [("\n", "has no rows"), ('{"input": "red", "target": "{}"}', "line 1: the tokenizer lacks")]
)
def test_a_file_with_nothing_to_learn(arguments, refusal, text, words):
    Path("rows.jsonl").write_text(text)
    assert words in refusal(*arguments)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("absent.jsonl out.gguf", "cannot read absent.jsonl"),
        ("rows.jsonl out.bin", "ends in .gguf"),
        ("rows.jsonl absent/out.gguf", "its folder is missing"),
        ("rows.jsonl out.gguf --steps 0", "--steps must be above 0"),
        ("rows.jsonl out.gguf --lr nan", "--lr must be above 0"),
        ("rows.jsonl out.gguf --quant q3", "invalid choice"),
        ("rows.jsonl out.gguf --model .", "cannot load ."),
    ],
)
def test_a_bad_argument_is_named(arguments, refusal, given, words):
    assert words in refusal(*arguments[2:], *given.split())


def test_the_sample_is_read():
    assert len(runpy.run_path(str(SCRIPT))["read_rows"](SCRIPT.with_name("dates.jsonl"))) == 48

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import TINY, add_word_tokenizer, copy_of_tiny

import pentode
from pentode.backends.cache import cache_folder
from pentode.backends.cpu import isa


@pytest.mark.hub
def test_the_main_job():
    text = "translate English to German: The house is wonderful."
    command = [sys.executable, "-m", "pentode", "generate", "google/flan-t5-base", text, "--quant", "q8_0"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "Das Haus ist wunderbar.\n"


def test_answers_go_to_standard_output_and_warnings_do_not(run, tmp_path):
    folder = add_word_tokenizer(copy_of_tiny(tmp_path))
    flags = ["--max-new-tokens", 4, "--min-new-tokens", 4, "--num-beams", 3, "--num-return-sequences", 2]
    status, output, said = run("generate", folder, "w5", "w6 w7", "--quant", "Q8_0", *flags)
    wanted = pentode.load(folder, quant="q8_0").generate(
        ["w5", "w6 w7"], max_new_tokens=4, min_new_tokens=4, num_beams=3, num_return_sequences=2
    )
    assert (status, output.splitlines()) == (0, [result.text for result in wanted])
    assert "4 of 4 answers stopped at --max-new-tokens 4" in said


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_encode_writes_either_kind_of_file(run, tmp_path, dtype):
    folder, texts = add_word_tokenizer(copy_of_tiny(tmp_path)), ["w5", "w6 w7 w8"]
    (tmp_path / "b.NPY").touch(0o600)
    command = "encode", folder, *texts, "--dtype", dtype, "--output"
    assert "b.NPY exists: give --overwrite" in run(*command, tmp_path / "b.NPY")[2]
    assert (
        run(*command, tmp_path / "a.safetensors")[:2] == run(*command, tmp_path / "b.NPY", "--overwrite")[:2] == (0, "")
    )
    wanted, written = pentode.load(folder, dtype=dtype).encode(texts).cpu(), load_file(tmp_path / "a.safetensors")
    assert torch.equal(written["embeddings"], wanted)
    assert written["lengths"].tolist() == [2, 4]
    assert np.array_equal(np.load(tmp_path / "b.NPY"), wanted.float().numpy())
    assert (tmp_path / "b.NPY").stat().st_mode & 0o777 == 0o600


def test_a_failed_encode_leaves_the_old_file_and_nothing_else(run, tmp_path):
    def poison(tensors):
        tensors["encoder.final_layer_norm.weight"][3] = torch.nan

    folder, old = add_word_tokenizer(copy_of_tiny(tmp_path, edit=poison)), tmp_path / "old.npy"
    old.write_text("kept")
    status, _, said = run("encode", folder, "w5", "--output", old, "--overwrite")
    assert (status, old.read_text(), sorted(tmp_path.iterdir())) == (2, "kept", [folder, old])
    assert "NaN" in said


@pytest.mark.parametrize("targets", [["w9"], ["w9", "w4 w3"]])
def test_score_prints_a_line_for_each_pair(run, tmp_path, targets):
    folder, texts = add_word_tokenizer(copy_of_tiny(tmp_path)), ["w5", "w6 w7"]
    status, output, _ = run("score", folder, *texts, *(f"--target={target}" for target in targets))
    wanted = [float(x.sum()) for x in pentode.load(folder).score(texts, [targets[0], targets[-1]])]
    assert (status, list(map(float, output.splitlines()))) == (0, pytest.approx(wanted, rel=1e-5))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["encode", TINY, "text", "--output", "out.txt"], "must end in"),
        (["encode", TINY, "text", "--output", "/no/such/folder/out.npy"], "cannot write /no/such/folder/out.npy"),
        (["score", TINY, "a", "b", "c", "--target", "x", "--target", "y"], "each of the 3 texts"),
        (["generate", "/no/such/folder", "text"], "there is no folder"),
        (["generate", TINY, "text", "--device", "cpu"], "no tokenizer.json"),
        (["generate", TINY, "text", "--quant", "q5"], "unknown format"),
        (["generate", TINY, "text", "--device", "cuda:63"], "no device"),
        (["generate", TINY, "text", "--num-beams", "0"], "num_beams must be"),
        (["generate", TINY, "text", "--num-beams", "many"], "--num-beams"),
        (["generate"], "Missing argument"),
        (["translate"], "No such command"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_one_line_and_status_2(run, arguments, cause):
    status, output, said = run(*arguments)
    (line,) = said.splitlines()
    assert (status, output) == (2, "")
    assert cause in line


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_one_line():
    with open("/dev/full", "w") as full:
        done = subprocess.run([sys.executable, "-m", "pentode", "--version"], stdout=full, stderr=-1, text=True)
    assert (done.returncode, done.stderr) == (2, "pentode: error: [Errno 28] No space left on device\n")


def test_doctor(run):
    status, output, _ = run("doctor")
    assert status == 0
    for fact in ("device cpu", f"LLVM {isa.chosen().name}", "formulas", "Linear", str(cache_folder())):
        assert fact in output


def test_a_forced_instruction_set_runs_or_raises(monkeypatch):
    monkeypatch.setenv("PENTODE_CPU_ISA", "portable")
    assert isa.chosen() == isa.PORTABLE
    monkeypatch.setenv("PENTODE_CPU_ISA", "mmx")
    with pytest.raises(pentode.PentodeError, match="runs only"):
        isa.chosen()


def test_help_does_not_wait_for_pytorch():
    command = [sys.executable, "-X", "importtime", "-m", "pentode", "generate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "beams" in done.stdout
    assert " torch\n" not in done.stderr

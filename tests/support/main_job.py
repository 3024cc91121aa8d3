"""What scripts/test-release runs in each clean install, which has Pentode's own dependencies and not pytest."""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from importlib import metadata
from pathlib import Path

import torch

import pentode
from support.checkpoints import GOLDEN, TINY, add_word_tokenizer, copy_of_tiny
from support.jobs import read_rows, texts, write_rows

BRIEFLY = "--max-new-tokens", "8"


def command(*arguments):
    return subprocess.run(["pentode", *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


def check_the_install():
    assert Path(pentode.__file__).is_relative_to(sys.prefix), pentode.__file__
    assert not any(map(shutil.which, ["cc", "gcc", "g++", "clang", "as", "ld"]))
    assert command("--version") == [f"pentode {metadata.version('pentode')}"]
    assert {"py.typed", "LICENSE"} <= {file.name for file in metadata.files("pentode")}
    assert any("device cpu" in line for line in command("doctor"))


def check_against_transformers(model):
    (case,) = (x for x in json.loads((GOLDEN / "answers.json").read_text())["cases"] if x["model"] == TINY.name)
    for row in case["rows"]:
        (scores,) = model.score([row["source_ids"]], [row["greedy_ids"]])
        assert (error := (scores - torch.tensor(row["greedy_logprobs"])).abs().mean()) < 0.05, error


def check_the_commands(folder, model):
    wanted = [answer.text for answer in model.generate(texts(20), max_new_tokens=8)]
    assert len(set(wanted)) > 1
    assert command("generate", folder, *texts(20), "--quant", "q8_0", *BRIEFLY) == wanted

    command("quantize", folder, "tiny.gguf", "--quant", "q8_0")
    write_rows("in.jsonl", 20)
    command("generate", "tiny.gguf", "--input", "in.jsonl", "--output", "out.jsonl", *BRIEFLY)
    assert [row["output"] for row in read_rows("out.jsonl")] == wanted

    stored = GOLDEN.parent / "tied-q4_0-v1.gguf"
    (answer,) = pentode.load(stored).generate("w5 w9", max_new_tokens=8, num_beams=2)
    assert command("generate", stored, "w5 w9", "--num-beams", "2", *BRIEFLY) == [answer.text]


if __name__ == "__main__":
    check_the_install()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        tiny = add_word_tokenizer(copy_of_tiny(Path(scratch)))
        quantized = pentode.load(tiny, quant="q8_0")
        check_against_transformers(quantized)
        check_the_commands(tiny, quantized)
    print(f"pentode {pentode.__version__} ran its main job from {sys.prefix}")

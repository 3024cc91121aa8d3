import errno
import io
import json
import shutil
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support.checkpoints import add_word_tokenizer, copy_of_tiny
from support.jobs import SAMPLING, read_rows, texts, write_rows

from pentode.jobs import formats

SHORT = "--max-new-tokens", 4


def answers(model, inputs, **options):
    return [answer.text for answer in model.generate(inputs, max_new_tokens=4, **options)]


def test_windows_give_the_answers_of_one_call(job, model):
    write_rows("in.jsonl", 150)
    flags = "--template", "w9 {TEXT}", "--seed", 5, "--num-return-sequences", 2, "--details"
    assert job("generate", "--input", "in.jsonl", "--output", "out.jsonl", *SAMPLING, *flags)[:2] == (0, "")
    prompts, rows = [f"w9 {text}" for text in texts(150)], read_rows("out.jsonl")
    wanted = model.generate(prompts, do_sample=True, max_new_tokens=6, seed=5, num_return_sequences=2)
    assert [(row["id"], row["text"]) for row in rows] == list(enumerate(texts(150)))
    assert [row[f"output_{n}"] for row in rows for n in (1, 2)] == [answer.text for answer in wanted]
    assert [row["output_2_score"] for row in rows] == pytest.approx([x.score for x in wanted[1::2]], rel=1e-4)
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_pipe_keeps_its_lines_aligned(job, model, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"w5\r\n\nw6 w7 \n")))
    first, second = answers(model, ["w5", "w6 w7"])
    assert job("generate", *SHORT)[:2] == (0, f"{first}\n\n{second}\n")


def test_a_pipe_with_no_room_for_its_copy_says_where(job, monkeypatch):
    def fill(*files):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"w5\n")))
    monkeypatch.setattr(shutil, "copyfileobj", fill)
    status, output, said = job("generate")
    assert (status, output, "No space left" in said, "TMPDIR" in said) == (2, "", True, True)


def test_arguments_take_a_template(job, model):
    assert job("generate", "w5", "--template", "w4 {}", *SHORT)[1].splitlines() == answers(model, ["w4 w5"])


def test_bad_rows_keep_their_places(job, model):
    rows = [{"text": "w5"}, {"text": "w5 " * 17000}, {"text": " "}, {"other": 1}, {"text": "\ud800"}, {"text": "w6"}]
    Path("in.jsonl").write_text('{"text\n\n' + "\n".join(map(json.dumps, rows)))
    status, _, said = job("generate", "--input", "in.jsonl", "--output", "out.jsonl", *SHORT)
    first, last = answers(model, ["w5", "w6"])
    assert [row["output"] for row in read_rows("out.jsonl")] == [None, first, None, None, None, None, last]
    errors = [row["output_error"][:6] for row in read_rows("out.jsonl") if row["output_error"]]
    assert (status, errors) == (0, [f"line {n}" for n in (1, 4, 5, 6, 7)])
    assert "line 4 of in.jsonl: the text has 17001 tokens" in said
    assert "5 of 7 rows have no answer" in said


def test_blank_lines_are_no_answers(job):
    Path("in.txt").write_text("\n" + "w5 " * 17000)
    status, output, said = job("generate", "--input", "in.txt")
    assert (status, output, "no row of in.txt has an answer" in said) == (2, "\n\n", True)


def test_a_row_that_makes_nan_stands_alone_and_a_broken_model_stops(job, tmp_path):
    def poison(tensors):
        tensors["decoder.embed_tokens.weight"][8] = torch.nan

    folder = add_word_tokenizer(copy_of_tiny(tmp_path, edit=poison))
    Path("in.txt").write_text("w5\nw8\n" * 16 + "w8\nw8\n")  # the last two are a window
    assert job("encode", "--input", "in.txt", "--output", "out.npy", model=folder)[0] == 0
    assert np.isnan(np.load("out.npy")).any(1).tolist() == [False, True] * 16 + [True, True]
    status, output, said = job("encode", "--input", "in.txt", "--template", "w8 {}", model=folder)
    assert (status, output, said.count("NaN")) == (2, "", 1)


@pytest.mark.parametrize(
    ("flags", "targets"),
    [
        (["--target-column", "Answer"], [["w8", "w9 w3"]]),
        (["--target-template", "{answer} {}"], [["w8 w5", "w9 w3 w6 w7"]]),
        (["--target", "w4", "--target", "{w3}"], [["w4"] * 2, ["{w3}"] * 2]),
    ],
)
def test_score(job, model, flags, targets):
    Path("in.csv").write_text("question,answer\nw5,w8\nw6 w7,w9 w3\n")
    _, output, _ = job("score", "--input", "in.csv", "--column", "question", "--output-format", "lines", *flags)
    wanted = [[float(x.sum()) for x in model.score(["w5", "w6 w7"], column)] for column in targets]
    np.testing.assert_allclose(np.loadtxt(io.StringIO(output), ndmin=2).T, wanted, rtol=1e-5)


def test_encode_pools_each_row(job, model):
    write_rows("in.jsonl", 40)
    encoded = [model.encode(text)[0] for text in texts(40)]
    job("encode", "--input", "in.jsonl", "--output", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), [x.mean(0).numpy() for x in encoded], atol=1e-5)
    job("encode", "--input", "in.jsonl", "--output", "out.parquet", "--pooling", "first", "--normalize")
    table = pq.read_table("out.parquet")
    np.testing.assert_allclose(
        table["embedding"].to_pylist(), [(x[0] / x[0].norm()).numpy() for x in encoded], atol=1e-5
    )
    assert table["id"].to_pylist() == list(range(40))
    assert (
        json.loads(job("encode", "--input", "in.jsonl")[1].splitlines()[0])["embedding"]
        == np.load("out.npy")[0].tolist()
    )


def test_parquet_keeps_its_types(job, model):
    columns = {
        "text": pa.array([*texts(69), None]).dictionary_encode(),
        "when": pa.array(range(70), pa.timestamp("ns")),
        "price": [Decimal("1.10")] * 70,
        "nested": [{"bytes": b"\xff", "values": [1.5]}] * 70,
    }
    pq.write_table(pa.table(columns, metadata={"huggingface": "{}", "spark": "{}"}), "in.parquet", row_group_size=25)
    assert "row 70 of in.parquet" in job("generate", "--input", "in.parquet", "--output", "out.parquet", *SHORT)[2]
    table = pq.read_table("out.parquet")
    assert table.select(list(columns)).to_pylist() == pq.read_table("in.parquet").to_pylist()
    assert table.select(list(columns)).schema == pq.read_schema("in.parquet")
    assert table.schema.metadata == {b"huggingface": b"{}"}
    assert table["output"].to_pylist() == [*answers(model, texts(69)), None]
    second = json.loads(job("generate", "--input", "in.parquet", *SHORT)[1].splitlines()[1])
    assert (second["when"][-10:], second["price"], second["nested"]["bytes"]) == (".000000001", "1.10", "/w==")


def test_a_terminal_gets_a_bar(job, monkeypatch):
    write_rows("in.jsonl", 5)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    said = job("generate", "--input", "in.jsonl", "--output", "out.txt", *SHORT)[2]
    assert "5 of 5 rows" in said
    assert "rows/s, 0:00:00 left" in said


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generate --input absent.csv --output out.csv", "there is no file absent.csv"),
        ("generate --input . --output out.csv", "is a folder"),
        ("generate --input in.jsonl --output in.jsonl --overwrite", "the input itself"),
        ("generate --input in.jsonl --output out.csv --column body", "no column 'body'"),
        ("generate --input in.jsonl --column nosuch --template {text}", "does not use the column 'nosuch'"),
        ("generate --input in.jsonl --output-column id", "already has a column 'id'"),
        ("generate --input in.jsonl --template w5", "the same text"),
        ("generate --input in.jsonl --template {text", "lone {"),
        ("generate --input in.jsonl --input-format lines --column id", "plain lines"),
        ("generate --input in.jsonl --resume", "cannot be resumed"),
        ("generate --input in.jsonl --output out.npy", "npy holds vectors"),
        ("generate --input in.jsonl --output out.parquet", "pip install pyarrow"),
        ("generate w5 --input in.jsonl", "one or the other"),
        ("score --input in.jsonl", "one kind of target"),
        ("encode --input in.jsonl --pooling median", "unknown pooling"),
        ("encode --input in.jsonl --output out.safetensors", "cannot be .safetensors"),
        ("encode w5 --template x --output out.npy", "--template is for jobs"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(job, monkeypatch, arguments, cause):
    write_rows("in.jsonl", 3)
    monkeypatch.setattr(formats, "find_spec", lambda name: None)
    status, output, said = job(*arguments.split())
    (line,) = said.splitlines()
    assert (status, output, list(Path().iterdir())) == (2, "", [Path("in.jsonl")])
    assert cause in line

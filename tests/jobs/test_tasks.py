"""Decoding controls, `rank` and `classify` from the command line, in jobs and in BatchMap: each as Python gives it."""

import json
import pickle
import signal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from support.family_tokenizers import languages_of, write_checkpoint
from support.jobs import interrupted, read_rows

import pentode
from pentode.cli import app
from pentode.jobs import worker
from pentode.jobs.tasks.task import Task
from pentode.runtime.options import DECLARATIONS

TEXTS = ["w5 w9 w33", "w40 w41 w7 w7 w7 w20", "w66"]
RANKING = {"template": "w10 {query} w11 {document} w12", "labels": ["w4", "w60"]}
RANK_FLAGS = "--template", RANKING["template"], "--label", "w4", "--label", "w60"


def rows_through(job, command, *flags, suffix="jsonl", **columns):
    pd.DataFrame({"text": TEXTS, **columns}).to_csv("in.csv", index=False)
    status, _, said = job(command, "--input", "in.csv", "--output", f"out.{suffix}", "--overwrite", *flags)
    assert status == 0, said
    return pd.read_parquet("out.parquet") if suffix == "parquet" else pd.read_json(
        "out.jsonl", lines=True, precise_float=True
    ), said


@pytest.mark.parametrize(
    "options",
    [
        {
            "bad_words_ids": [[5, 6]],
            "sequence_bias": [[[7], 9.5]],
            "forced_bos_token_id": 8,
            "renormalize_logits": True,
        },
        {
            "eos_token_id": [2, 7],
            "exponential_decay_length_penalty": [1, 1.5],
            "suppress_tokens": [3, 4],
            "min_length": 3,
        },
        {"prefix": "w8 w9", "stop": ["w1", "5 w"], "max_input_tokens": 4},
        {"choices": ["w5", "w6 w7"], "num_beams": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_controls(job, model, tiny, options):
    options, flags = options | {"max_length": 9}, []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        words = value if name in ("stop", "choices") else [value if isinstance(value, str) else json.dumps(value)]
        flags += [flag] if value is True else [x for word in words for x in (flag, word)]
    wanted = model.generate(TEXTS, **options)
    assert job("generate", *TEXTS, *flags)[1].splitlines() == [x.text for x in wanted]
    mapped = pickle.loads(pickle.dumps(pentode.BatchMap(tiny, device="cpu", logprobs=True, **options)))
    for rows in (rows_through(job, "generate", "--logprobs", *flags)[0], mapped(pd.DataFrame({"text": TEXTS}))):
        assert (rows.output.tolist(), [*map(list, rows.output_logprobs)]) == (
            [x.text for x in wanted],
            [x.logprobs for x in wanted],
        )


def test_a_prefix_for_each_row_and_the_count_of_cut_inputs(job, model):
    flags = "--prefix-column", "start", "--max-length", "5", "--max-input-tokens", "4", "--details", "--logprobs"
    rows, said = rows_through(job, "generate", *flags, suffix="parquet", start=["w8", "", "w8 w8 w8 w8"])
    wanted = model.generate(TEXTS[:2], prefix=["w8", None], max_length=5, max_input_tokens=4)
    assert (rows.output[:2].tolist(), rows.output_truncated[:2].tolist()) == ([x.text for x in wanted], [False, True])
    assert rows.output_logprobs[0].tolist() == wanted[0].logprobs
    assert "leaves no room" in rows.output_error[2]
    assert "1 of 3 rows have a text that was cut to --max-input-tokens 4" in said


def test_a_file_of_choices(job, model):
    Path("choices.txt").write_bytes("\ufeffw5 w6\r\n\r\nw7 \r\n".encode())
    wanted = [x.text for x in model.generate(TEXTS, choices=["w5 w6", "w7"])]
    assert job("generate", *TEXTS, "--choices-file", "choices.txt")[1].splitlines() == wanted
    for data, said in (("w5".encode("utf-16"), "must be UTF-8"), (b"\n", "from 1 to 100,000 texts")):
        Path("choices.txt").write_bytes(data)
        assert said in job("generate", "w5", "--choices-file", "choices.txt")[2]


def test_a_document_keeps_its_lines(job, model):
    document, flags = "w5 w6\n\nw7", ("--split", "lines", "--max-new-tokens", "2", "--template")
    (wanted,) = model.generate(document, split="lines", max_new_tokens=2, template="w9 {}")
    assert job("generate", document, *flags, "w9 {}")[1] == f"{wanted.text}\n"
    rows, _ = rows_through(job, "generate", *flags, "{task} {}", text=[document], task=["w9"])
    assert rows.output[0] == wanted.text


def test_rank(job, model, tiny):
    ranking = model.rank("w3", TEXTS, max_input_tokens=8, **RANKING)
    printed = job("rank", *TEXTS, "--query", "w3", "--top-k", "2", "--max-input-tokens", "8", *RANK_FLAGS)[1]
    assert printed.splitlines() == [f"{score:.6g}\t{TEXTS[index]}" for index, score in ranking[:2]]
    wanted = [score for _, score in sorted(ranking)]
    for flags in (["--query", "w3"], []):
        rows, said = rows_through(job, "rank", *flags, "--max-input-tokens", "8", *RANK_FLAGS, query=["w3"] * 3)
        assert (rows.score.tolist(), "1 of 3 rows have a text that was cut" in said) == (wanted, True)
    mapped = pentode.BatchMap(
        tiny, "rank", device="cpu", column="body", query_column="q", max_input_tokens=8, **RANKING
    )
    assert mapped({"body": TEXTS, "q": ["w3"] * 3})["score"] == wanted
    errors = mapped({"body": [" ", "w5"], "q": ["w3", None]})["score_error"]
    assert errors == ["there is no text in 'body'", "there is no text in 'q'"]


def test_a_column_of_lists_has_its_type_even_if_every_row_fails(tiny):
    rows = pentode.BatchMap(tiny, device="cpu", logprobs=True)(pd.DataFrame({"text": [""]}))
    assert pa.Table.from_pandas(rows)["output_logprobs"].type == pa.list_(pa.float64())


def test_classify(job, model, tiny):
    labels, flags = ["w4", "w60 w3"], ("--label", "w4", "--label", "w60 w3", "--template", "w9 {}")
    wanted = model.classify(TEXTS, labels, template="w9 {}")
    best = [labels[index] for index in wanted.argmax(1)]
    assert [line.split("\t")[0] for line in job("classify", *TEXTS, *flags)[1].splitlines()] == best
    mapped = pentode.BatchMap(tiny, "classify", device="cpu", labels=iter(labels), template="w9 {}", details=True)
    for rows in (rows_through(job, "classify", *flags, "--details")[0], mapped(pd.DataFrame({"text": TEXTS}))):
        assert (rows.label.tolist(), rows.label_score.tolist()) == (best, pytest.approx(wanted.amax(1).tolist()))
        assert [x for row in rows.label_scores for x in row] == pytest.approx(wanted.flatten().tolist())


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["generate", "w5", "--bad-words-ids", "5,6"], "--bad-words-ids must be JSON"),
        (["generate", "w5", "--details", "--suppress-tokens", "96"], "suppress_tokens holds id 96"),
        (["generate", "w5", "--split", "words"], "'sentences' or 'lines'"),
        (["rank", "w5"], "needs a --query"),
        (["rank", "w5", "--query", "w3", "--output", "out.txt", "--top-k", "1"], "takes no --top-k"),
        (["classify", "w5"], "needs labels"),
    ],
)
def test_mistakes(job, arguments, said):
    status, printed, complaint = job(*arguments)
    assert (status, printed, said in complaint, list(Path().iterdir())) == (2, "", True, [])


def test_batch_map_suggests_the_nearest_option(tiny):
    for task, name, nearest in (("generate", "logprob", "logprobs"), ("rank", "max_input_token", "max_input_tokens")):
        with pytest.raises(pentode.PentodeError, match=f"did you mean {nearest}"):
            pentode.BatchMap(tiny, task, **{name: 1})


@pytest.mark.parametrize("name", [command.callback.__name__ for command in app.registered_commands])
def test_help_has_examples_and_no_type_beside_a_switch(run, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "200")
    status, printed, _ = run(name, "--help")
    assert (status, f"pentode {name}" in printed.partition("Examples:")[2], "bool" in printed.lower()) == (
        0,
        True,
        False,
    )
    if name == "generate":
        assert [x for x in DECLARATIONS if f"--{x.replace('_', '-')}" not in printed] == ["prefix_allowed_tokens_fn"]


def test_languages_in_every_command_and_in_the_resume_record(job, tmp_path, monkeypatch):
    write_checkpoint(folder := tmp_path / "nllb", "nllb")
    model, languages = pentode.load(folder, device="cpu"), languages_of("nllb")
    flags, rows = ("--source-lang", "deu_Latn", "--target-lang", "fra_Latn"), ["the house", "is naïve"] * 9
    Path("in.txt").write_text("\n".join(rows), "utf-8")

    def answers(command, *more):
        assert (
            job(command, "--input", "in.txt", "--output", "out.jsonl", "--overwrite", *flags, *more, model=folder)[0]
            == 0
        )
        return read_rows("out.jsonl")

    assert [x["output"] for x in answers("generate")] == [x.text for x in model.generate(rows, **languages)]
    wanted = [x.sum().item() for x in model.score(rows, "the", **languages)]
    assert [x["score"] for x in answers("score", "--target", "the")] == pytest.approx(wanted, abs=1e-4)
    wanted = model.classify(rows, ["the", "is"], **languages).amax(1).tolist()
    got = answers("classify", "--label", "the", "--label", "is")
    assert [x["label_score"] for x in got] == pytest.approx(wanted, abs=1e-4)
    wanted = model.embed(rows[0], **languages)[0].tolist()
    assert answers("encode")[0]["embedding"] == pytest.approx(wanted, abs=1e-4)
    mapped = pentode.BatchMap(folder, "encode", device="cpu", source_lang="deu_Latn")({"text": rows[:1]})
    assert mapped["embedding"][0] == pytest.approx(wanted, abs=1e-4)

    monkeypatch.setattr(worker, "_CPU_ROWS", (4, 4))
    for command in (["generate"], ["score", "--target", "the"]):
        command += ["--input", "in.txt", "--output", f"{command[0]}.jsonl", *flags[:2]]
        status, _, said = job(*command, model=folder)
        assert (status, "target_lang is missing" in said) == (2, True)
        with monkeypatch.context() as patch:
            patch.setattr(Task, "run", interrupted(4, lambda: signal.raise_signal(signal.SIGINT)))
            assert job(*command, *flags[2:], model=folder)[0] == 130
        status, _, said = job(*command, "--target-lang", "eng_Latn", "--resume", model=folder)
        assert (status, "--target-lang" in said) == (2, True)
        assert job(*command, *flags[2:], "--resume", model=folder)[0] == 0

"""Every value of the input reaches the output, and the model, as it was."""

import codecs
import csv
import json
import math
import random
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.jobs import read_rows

from pentode.jobs.tasks.task import Task

TABLES = pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t")])


@pytest.fixture
def copy(job):
    """Runs a job from one file to another, and gives what it said."""

    def copy(source, output, *flags):
        status, _, said = job("score", "--input", source, "--output", output, "--target", "w6", *flags)
        assert status == 0, said
        return said

    return copy


@pytest.fixture
def prompts(monkeypatch):
    """All that jobs give the model."""
    prepare, seen = Task.prepare, []

    def recording(task, model, requests):
        seen.extend(request.texts[0].whole for request in requests)
        return prepare(task, model, requests)

    monkeypatch.setattr(Task, "prepare", recording)
    return seen


def write_json(name, rows):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def write_table(name, rows, delimiter=","):
    with open(name, "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)


def column(name, heading, delimiter=","):
    with open(name, encoding="utf-8", newline="") as file:
        return [row[heading] for row in csv.DictReader(file, delimiter=delimiter)]


@TABLES
def test_text_that_is_new_to_a_table_is_escaped_and_numbers_are_not(copy, suffix, delimiter):
    escaped, plain = ["=1+1", " @A1", "-2+3", "+cmd", "\tx"], ["-3.5", "a\r=b", 'say "x",\ny']
    write_json("in.jsonl", [{"text": "w5", "=note": note} for note in escaped + plain])
    assert "5 of 8 rows have an escaped cell" in copy("in.jsonl", name := f"out.{suffix}")
    assert column(name, "'=note", delimiter) == [f"'{note}" for note in escaped] + plain
    assert float(column(name, "score", delimiter)[0]) < 0


@TABLES
def test_a_copied_cell_is_escaped_only_if_it_could_call_something(copy, suffix, delimiter):
    calls = ["=1+1", " \t=A1", "@SUM(A1)", "+cmd|' /C calc'!A0", "-2+\nSheet1!A1", "-(é"]
    plain = ["+49 170 1234567", "+1 (555) 0100", "@anna", "-5%", "- good value", "-", "-inf", "\tx", "'=1", "a\r\nb "]
    write_table(f"in.{suffix}", [["text", "note"], *(["w5", note] for note in calls + plain)], delimiter)
    assert "6 of 16 rows have an escaped cell" in copy(f"in.{suffix}", name := f"out.{suffix}")
    assert column(name, "note", delimiter) == [f"'{note}" for note in calls] + plain


@TABLES
def test_chained_jobs_read_the_same_prompts(copy, prompts, suffix, delimiter):
    draw, pieces = random.Random(0), [*"=+-@'\"(|!,1a \t\n\r", "\r\n", "\n2,"]
    texts = ["".join(draw.choices(pieces, k=draw.randint(1, 6))) for _ in range(400)]
    texts = [text for text in texts if text.strip() and not text.startswith("'")] + ["'tis", "'-5", "''=1", "'"]
    write_json("0.jsonl", [{"id": number, "text": text} for number, text in enumerate(texts)])
    copy("0.jsonl", f"1.{suffix}")
    assert "escaped" not in copy(f"1.{suffix}", f"2.{suffix}", "--output-column", "again")
    assert prompts == [text.strip() for text in texts] * 2
    assert column(f"2.{suffix}", "text", delimiter) == column(f"1.{suffix}", "text", delimiter)


@pytest.mark.parametrize(("encoding", "has_mark"), [("utf-8-sig", True), ("utf-16", True), ("utf-8", False)])
def test_a_byte_order_mark_is_kept_for_excel(copy, encoding, has_mark):
    Path("in.csv").write_bytes("id;text\r\n1;Grüße\r\n".encode(encoding))
    copy("in.csv", "out.csv")
    start = codecs.BOM_UTF8 * has_mark + "id,text,score,score_error\n1,Grüße,".encode()
    assert Path("out.csv").read_bytes().startswith(start)


def test_empty_rows_keep_their_places(job):
    Path("in.csv").write_text('text\nw5\n""\nw6\n""\nw7\n')
    assert "2 of 5 rows have no answer" in job("encode", "--input", "in.csv", "--output", "out.npy")[2]
    assert np.isnan(np.load("out.npy")).all(1).tolist() == [False, True, False, True, False]


def test_numbers_keep_every_digit(copy):
    columns = {
        "mixed": ["1234567890123456789", "2.5"],
        "long": ["12345678901234567.89", "1e400"],
        "tiny": ["1e-400", "0.1"],
        "huge": [str(2**64 + 1), "1"],
        "id": [str(-(2**63)), "1"],
        "price": ["1.10", "3"],
    }
    rows = ["".join(f'"{name}": {pair[row]}, ' for name, pair in columns.items()) for row in (0, 1)]
    Path("in.jsonl").write_text("".join(f'{{{row}"nested": [{{{row}"x": null}}], "text": "w5"}}\n' for row in rows))
    for name in ("out.jsonl", "out.csv", "out.parquet"):
        copy("in.jsonl", name)
    before, after = (
        [json.loads(line, parse_float=Decimal) for line in Path(name).read_text().splitlines()]
        for name in ("in.jsonl", "out.jsonl")
    )
    assert [{name: row[name] for name in before[0]} for row in after] == before
    table = pq.read_table("out.parquet")
    assert (table["id"].type, table["price"].type) == (pa.int64(), pa.float64())
    for name, pair in columns.items():
        for values in (column("out.csv", name), table[name].to_pylist()):
            assert [Decimal(str(value)) for value in values] == list(map(Decimal, pair))


def test_infinities_stay_and_the_json_is_strict(copy):
    pq.write_table(pa.table({"text": ["w5"], "values": [[math.inf, -math.inf, math.nan]]}), "in.parquet")
    copy("in.parquet", "out.jsonl")
    row = json.loads(Path("out.jsonl").read_text(), parse_constant=pytest.fail)
    assert row["values"] == [math.inf, -math.inf, None]


def test_bytes_that_are_text_are_answered(copy, prompts):
    pq.write_table(pa.table({"text": ["café".encode(), b"\xff"]}), "in.parquet")
    assert "row 2 of in.parquet: 'text' holds a bytes value" in copy("in.parquet", "out.parquet")
    assert prompts == ["café"]


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.parquet"])
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("in.csv", "id,text\n1,w5", "2,hello, world,x"), ("in.jsonl", '{"text": "w5"}', '{"text":"a "quote" here"}')],
)
def test_a_malformed_row_is_kept_with_its_error(copy, name, good, bad, output):
    Path(name).write_text(f"{good}\n{bad}\n")
    copy(name, output)
    errors = {
        "out.csv": lambda: column(output, "score_error"),
        "out.jsonl": lambda: [row["score_error"] for row in read_rows(output)],
        "out.parquet": lambda: pq.read_table(output)["score_error"].to_pylist(),
    }
    assert errors[output]()[1].endswith(f". The row was: {bad}")


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.parquet"])
def test_a_row_may_be_nested_200_deep(copy, output):
    depths = 200, 201, 950, 990, 5000
    rows = [f'{{"text": "w5 [[", "x": {"[" * (depth - 1)}1e400{"]" * (depth - 1)}}}\n' for depth in depths]
    Path("in.jsonl").write_text("".join(rows))
    said = copy("in.jsonl", output)
    assert (said.count("nested more than 200 deep"), "line 1 " in said) == (4, False)

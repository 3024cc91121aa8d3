import csv
import json
import random
import tracemalloc
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pentode import PentodeError
from pentode.jobs.columns import Template
from pentode.jobs.readers import jsonl
from pentode.jobs.source import Source

CLEAN = 'id,text\n1,"Café, s\'il vous plaît"\n2,"two\nlines"\n3,"a ""word"""\n'
TEXTS = ["Café, s'il vous plaît", "two\nlines", 'a "word"']


def text_of(cells):
    with suppress(PentodeError):
        return Template("{}").fill(cells).whole
    return ""


@pytest.fixture
def read(tmp_path):
    """Each row's text, or the line of a bad one."""

    def read(name, content, **options):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with Source(path, **options).opened(["text"]) as table:
            rows = list(table.rows())
            assert table.count == len(rows)
            return [row.place if row.problem else text_of(table.prompt_cells(row)) for row in rows]

    return read


SAVED = {
    "clean": CLEAN,
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": 'id;text\n1;Café, s\'il vous plaît\n2;"two\nlines"\n3;"a ""word"""',
    "tabs": CLEAN.replace("id,", "id\t").replace(',"', '\t"'),
    "blank lines": "\n" + CLEAN.replace("\n2", "\n\n \n2") + "\n\n",
    "spaces before quotes": CLEAN.replace(',"', ',  "'),
    "title": "Survey of 2024,\n\n" + CLEAN,
    "title with a comma": "Survey, March 2024\n" + CLEAN,
    "title like the column": "Text\n" + CLEAN,
    "spaces after commas": CLEAN.replace("id,text", 'id, "text"').replace(',"', ', "'),
    "delimiter after the header": CLEAN.replace("text", "text,"),
    "sep": "sep=,\n" + CLEAN,
    "case": CLEAN.replace("text", " TEXT "),
    "trailing delimiters": CLEAN.replace('"\n', '",\n'),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_csv_as_people_save_it(read, content):
    assert read("in.csv", content) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        ("in.csv", 'id,text\n1,"open\n2,b\n3,"c"\n4,d,e\n5\n6,"end', [2, "b", "c", 5, 6, 7]),
        ("in.csv", "text\nHello, world\n,\nDear Sir,\n", ["Hello, world", ",", "Dear Sir,"]),
        ("in.csv", 'text\nfirst\n""\nthird\n""\nfifth\n', ["first", "", "third", "", "fifth"]),
        ("in.csv", 'id,text\n1,"never closed\n2,b\n3,c\n', [2, "b", "c"]),
        ("in.csv", "id,text\n1,text,x\n2,b,\n", [2, "b"]),
        ("in.csv", "id,text\n,\n2,b\n,\n", ["", "b", ""]),
        ("in.csv", "text\ncall, text, or write\nb\n", ["call, text, or write", "b"]),
        ("in.csv", 'id,text,size\n1,"open,2\n2,b,3\n3,c,5"\n', [2, "b", "c"]),
        ("in.csv", 'id,text\n1, "a, b"\n2, "c"\n3,"d, ""e"""\n', ["a, b", "c", 'd, "e"']),
        ("in.csv", 'id,text\n1,"Dear Sir\nThanks, Bob"\n2,"x\nf(a,b)"\n', ["Dear Sir\nThanks, Bob", "x\nf(a,b)"]),
        ("in.csv", 'id,text\n"1","open\n2,shut"\n', ["open\n2,shut"]),
        ("in.tsv", 'id\ttext\n1\t"def f():\n\treturn 1"\n2\tplain\n', ["def f():\n\treturn 1", "plain"]),
        ("in.csv", "id,text\n1,é\n2,é\n".encode() + b"3,\xff\n", ["é", "é", 4]),
        ("in.txt", "a\nb\ud83d\nc".encode("utf-16", "surrogatepass"), ["a", 2, "c"]),
        ("in.txt", "a\nb\ncut".encode("utf-16")[:-1], ["a", "b", 3]),
        ("in.tsv", 'id\ttext\n1\t"Hi," he said\n2\t"open\n3\tshut"\n', ['"Hi," he said', '"open', 'shut"']),
        ("in.jsonl", '[1]\n{"text": "a"}\n', [1, "a"]),
        ("in.json", '[{"text":"a"},{"text":"b"}]\n', ["a", "b"]),
        ("in.json", '\ufeff [\r\n {"text": "a", "x": [1]\n},\n 5, "]"\n]', ["a", 2, "]"]),
        ("in.json", "[ ]", []),
        ("in.jsonl", '{"Text": "a"}\n\n{"text": \n[1]\n"b"\n{"text": 5}', ["a", 3, 4, "b", "5"]),
        ("train.en", "\ufeff a \r\n\nb\u2028c", ["a", "", "b\u2028c"]),
        ("train.en", "a\r\nb\rc\nd\r\r\ne", ["a", "b\rc", "d", "e"]),
        ("in.csv", 'id,text\n"1,0",a\rb\n2,"c\rd"\n3\n', ["a\rb", "c\rd", 4]),
        ("in.jsonl", '"a"\n"b\rc"\n{\n', ["a", 2, 3]),
        ("in.csv", "", []),
    ],
)
def test_an_odd_row_does_not_cost_the_others(read, name, content, wanted):
    assert read(name, content) == wanted


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ('1,"two\nlines",x', "the header has 2 cells and this row has 3, with a quote that runs on to line 3"),
        ('1,"He said \\"hi\\" ok"', "a quote is escaped with a backslash"),
        (f'1,"{"a" * 2**22}b"', "a cell has more than 4,194,304 characters"),
    ],
    ids=["wide", "backslash", "long"],
)
def test_a_bad_row_names_its_cause_and_keeps_its_text(tmp_path, row, problem):
    (path := tmp_path / "in.csv").write_text(f"id,text\n{row}\n2,fine\n")
    with Source(path).opened(["text"]) as table:
        bad, good = table.rows()
    assert (bad.problem.startswith(problem), bad.text, good.problem) == (True, row, None)


def test_a_huge_cell_is_not_taken_for_rows(read):
    with pytest.raises(PentodeError, match=r"line 3 of .*: a cell has more than"):
        read("in.csv", 'id,text\n1,a\n2,"' + f"{'word ' * 200}\n" * 5000 + '"\n3,b\n')


@pytest.mark.parametrize(("name", "delimiter"), [("in.csv", ","), ("in.csv", ";"), ("in.tsv", "\t")])
def test_what_the_csv_module_writes_is_read_as_pandas_reads_it(tmp_path, name, delimiter):
    draw, path = random.Random(0), tmp_path / name
    pieces = ["a", "b c", "é", ",", ";", "\t", " ", '"', ', "', "\n", "\r\n", "'", "=", "\\"]
    for _ in range(150):
        header = draw.choice([["text"], ["id", "text"], ["id", "text", "note"]])
        rows = [["".join(draw.choices(pieces, k=draw.randrange(5))) for _ in header] for _ in range(6)]
        rows = [[number, *row[1:]] if row[1:] else [f"x{row[0]}" * (number % 3)] for number, row in enumerate(rows)]
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter=delimiter, quoting=draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
            writer.writerows([header, *rows])
        wanted = pd.read_csv(path, sep=delimiter, dtype=str, keep_default_na=False).to_dict("records")
        with Source(path).opened(["text"]) as table:
            assert [row.cells for row in table.rows()] == wanted, path.read_bytes()


@pytest.mark.parametrize(("name", "header"), [("in.csv", "text"), ("in.csv", "id,text"), ("in.tsv", "text\tn\tm")])
def test_every_line_is_in_one_row_whatever_the_quotes(tmp_path, name, header):
    draw, path = random.Random(0), tmp_path / name
    for _ in range(300):
        lines = [
            "".join(draw.choices(["a", "1", '"', ' "', ",", "\t", "\\"], k=4)) + draw.choice('."') for _ in range(5)
        ]
        path.write_text("\n".join([header, *lines]))
        with suppress(PentodeError), Source(path).opened(["text"]) as table:
            assert "\n".join(row.text for row in table.rows()) == "\n".join(lines)


def test_an_array_is_read_as_json_reads_it_wherever_its_pieces_end(tmp_path, monkeypatch):
    rows = [{"text": f'"]{"é" * n},', "values": [n, {"x": n / 7}]} for n in range(20)]
    for piece in range(8, 30):
        monkeypatch.setattr(jsonl, "PIECE", piece)
        (path := tmp_path / "in.json").write_text(json.dumps(rows, indent=[None, 0, 2][piece % 3]))
        with Source(path).opened(["text"]) as table:
            assert [row.cells for row in table.rows()] == rows


@pytest.mark.parametrize(
    ("name", "start", "row", "end"), [("in.json", "[", '"{}",', '"é"]'), ("in.csv", "text\r", "{}\r", "é")]
)
def test_memory_stays_flat_with_no_line_feeds(tmp_path, name, start, row, end):
    (path := tmp_path / name).write_bytes((start + row.format("a" * 4000) * 2000 + end).encode())
    tracemalloc.start()
    try:
        with Source(path).opened(["text"]) as table:
            assert (table.count, tracemalloc.get_traced_memory()[1] < 2**21) == (2001, True)
    finally:
        tracemalloc.stop()


WESTERN = ["Café", "Grüße aus Köln", "El niño está aquí", "it\u2019s “ok” now", "São João"]
SYMBOLS = ["25°C", "✓", "→ next", "£5", "a\u200bb", "😊😊😊", "привет", "上海", "charset=cp1252 é"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-be", "cp1252"])
def test_no_short_text_is_misread(read, encoding):
    draw, mark = random.Random(0), "\ufeff" * encoding.endswith("be")
    for text in WESTERN + SYMBOLS * (encoding != "cp1252"):
        for above in (0, 1, 3):
            lines = [*["plain words"] * above, text, *draw.choices(WESTERN, k=draw.randrange(3))]
            assert read("in.txt", (mark + "\n".join(lines) + draw.choice(["", "\n"])).encode(encoding)) == lines


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(read, encoding):
    lines = ["plain words " * 100] * 1000 + ["Un café, merci"]
    assert read("in.txt", "\n".join(lines).encode(encoding))[-1] == lines[-1]


def test_a_long_line_is_not_sampled_in_the_middle_of_a_character(read):
    for start in ("", "a", "ab"):
        assert read("in.txt", line := start + "上海" * 2**16) == [line]


def test_a_parquet_value_that_python_lacks_costs_only_its_row(read):
    text, day = pa.array([b"a", b"\xff", b"c", b"d"]).view(pa.string()), pa.array([3_000_000] * 4, pa.date32())
    times = pa.array([[0], [0], [2**60], [0]], pa.list_(pa.timestamp("us")))
    pq.write_table(pa.table({"text": text, "day": day, "times": times}), file := pa.BufferOutputStream())
    assert read("in.parquet", file.getvalue().to_pybytes()) == ["a", 2, 3, "d"]


@pytest.mark.parametrize(
    ("content", "likelier"),
    [
        ('{"body": "a"}', "jsonl"),
        ('[{"body": "a"}]', "jsonl"),
        ("id\tText", "tsv"),
        ("review\tstars\ngood phone\t5", "tsv"),
        ("text;id", "csv"),
        ("id|text\n1|a", "csv"),
        ('review,stars\n"good, cheap",5', "csv"),
    ],
)
def test_a_table_is_read_as_lines_only_when_asked(read, content, likelier):
    with pytest.raises(PentodeError, match=f"looks like a table.*--input-format {likelier}"):
        read("in.txt", content)
    assert read("in.txt", content, named_format="lines") == content.splitlines()


@pytest.mark.parametrize("content", ["text", "Text, he said", "Yes, sir\nNo, sir", "\ta\n\tb", "1,000 a\n2,000 b"])
def test_prose_is_no_table(read, content):
    assert len(read("in.txt", content)) == len(content.splitlines())


def test_options_settle_what_a_file_does_not_say(read):
    assert read("in.tsv", "1\ta\n2\tb\n", header="id,text") == ["a", "b"]
    assert read("in.csv", "1;a, b\n2;c, d\n", header="id, text") == ["a, b", "c, d"]
    assert read("in.txt", "привет".encode("cp1251"), encoding="cp1251") == ["привет"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "id;kind\n1;image\n2;text\n3;sound\n", r"no column 'text'.*'id', 'kind'"),
        ("in.csv", "Made,2024\nid,text\n1,a\n", "if line 2 is the header"),
        ("in.csv", "1,a\n2,b\n", "give --header"),
        ("in.csv", "Text,TEXT\na,b\n", "several columns"),
        ("in.txt", "привет".encode("cp1251"), "--encoding"),
        ("in.csv", "id,text\n1,plain words here\n2,and more\n3,Хороший телефон".encode("cp1251"), "--encoding"),
        ("in.csv", "id,text\n1,plain words here\n2,and more\n3,これはペンです".encode("shift_jis"), "--encoding"),
        ("in.txt", "It was cut at a byte in the café".encode()[:-1] + "\nKöln".encode(), "only some of .* is UTF-8"),
        ("in.txt", b"PK\3\4\24\0\0\10", "not utf-8 text"),
        ("in.txt", "a\nb".encode("utf-16-le"), "--encoding"),
        ("in.txt", "你好\n".encode("utf-16-le"), "--encoding"),
        ("in.csv", "message\nCall me later\nSee you soon\ntext\nGood night\n", "no column 'text'"),
        ("in.csv", "message\nCall me\ntext,please\nGood night\n", "no column 'text'"),
        ("in.csv", 'id,text\n1,"Great phone\n2,Battery died\n4,The screen is 6"\n5,Fine\n', "line 2 .* line 4"),
        ("in.csv", 'id,text\n1,"Great, cheap\n2,Battery died\n3,The screen is 6"\n', "line 2 .* line 4"),
        ("in.csv", 'id,text\n1,"Great phone\n2, Nice, but the screen is 6"\n', "line 2 .* line 3"),
        ("in.csv", 'text,stars\n"Great phone,5\nThe screen is 6",4\n', "line 2 .* line 3"),
        ("in.tsv", 'id\ttext\n1\t"open\n2\n3\tb\n4\tshut"\n', "line 2 .* line 5"),
        ("in.json", '{\n "text": "a"\n}', "one object on each line"),
        ("in.json", '[\n {"text": "a"},\n {"text": "b" "c"}\n]', "from line 3 on"),
        ("in.json", '[{"text": "a"}', "from line 1 on"),
        ("in.json", '[{"text": "a"}] [{"text": "b"}]', "goes on after its array"),
        ("in.jsonl", "plain words\n", "no row that is valid"),
        ("in.parquet", "id,text\n", "is not Parquet"),
        ("in.xlsx", "", "cannot be .xlsx"),
    ],
)
def test_an_unreadable_file_names_its_cause(read, name, content, cause):
    with pytest.raises(PentodeError, match=cause):
        read(name, content)


def test_only_the_template_has_fields():
    template = Template("{{{}}} {a.b:c}", "text")
    assert template.fill({"text": "{a.b:c} {0}", "a.b:c": "}{"}).whole == "{{a.b:c} {0}} }{"

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pentode import PentodeError
from pentode.jobs.columns import Template
from pentode.jobs.source import Source

CLEAN = 'id,text\n1,"Café, s\'il vous plaît"\n2,"two\nlines"\n3,"a ""word"""\n'
TEXTS = ["Café, s'il vous plaît", "two\nlines", 'a "word"']


@pytest.fixture
def read(tmp_path):
    """Each row's text, or the line of a bad one."""

    def read(name, content, column="text", **options):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with Source(path, **options).opened([column]) as table:
            rows = list(table.rows())
        assert table.count == len(rows)
        return [x.place if x.problem else "" if x.is_blank else Template("{}", column).fill(x.cells) for x in rows]

    return read


SAVED = {
    "clean": CLEAN,
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": 'id;text\n1;Café, s\'il vous plaît\n2;"two\nlines"\n3;"a ""word"""',
    "tabs": CLEAN.replace("id,", "id\t").replace(',"', '\t"'),
    "empty rows": "\n" + CLEAN.replace("\n2", "\n\n,\n2") + ",\n\n",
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
        ("in.csv", "text\nHello, world\n,\nDear Sir,\n", ["Hello, world", "Dear Sir,"]),
        ("in.csv", "id,text\n1,é\n2,é\n".encode() + b"3,\xff\n", ["é", "é", 4]),
        ("in.txt", "a\nb\ud83d\nc".encode("utf-16", "surrogatepass"), ["a", 2, "c"]),
        ("in.txt", "a\nb\ncut".encode("utf-16")[:-1], ["a", "b", 3]),
        ("in.tsv", 'id\ttext\n1\t"Hi," he said\n2\t"open\n3\tshut"\n', ['"Hi," he said', '"open', 'shut"']),
        ("in.tsv", 'id\ttext\n1\t"open\n2\n3\tb\n4\tshut"\n', ['"open', 3, "b", 'shut"']),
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


def test_a_bad_row_of_several_lines_says_where_it_ends(tmp_path):
    (path := tmp_path / "in.csv").write_text('id,text,size\n1,"open,2\n2,b,3\n3,c,5"\n')
    with Source(path).opened(["text"]) as table:
        (row,) = table.rows()
    assert row.problem == "the header has 3 cells and this row has 2, with a quote that runs on to line 4"


def test_a_parquet_value_that_python_lacks_costs_only_its_row(read):
    text, day = pa.array([b"a", b"\xff", b"c", b"d"]).view(pa.string()), pa.array([3_000_000] * 4, pa.date32())
    times = pa.array([[0], [0], [2**60], [0]], pa.list_(pa.timestamp("us")))
    pq.write_table(pa.table({"text": text, "day": day, "times": times}), file := pa.BufferOutputStream())
    assert read("in.parquet", file.getvalue().to_pybytes()) == ["a", 2, 3, "d"]


@pytest.mark.parametrize(
    ("line", "formats"),
    [('{"body": "a"}', ["jsonl"]), ("id\tText", ["tsv"]), ("text;id", ["csv"]), ("text", []), ("Text, he said", [])],
)
def test_a_table_read_as_lines_is_pointed_out(read, caplog, line, formats):
    assert read("in.txt", line) == read("in.txt", line, named_format="lines") == [line]
    assert [record.args[1] for record in caplog.records] == formats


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
        ("in.txt", b"PK\3\4\24\0\0\10", "not utf-8 text"),
        ("in.json", '[\n {"text": "a"}\n]', "one object on each line"),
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
    assert template.fill({"text": "{a.b:c} {0}", "a.b:c": "}{"}) == "{{a.b:c} {0}} }{"

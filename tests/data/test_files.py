import csv
import gzip
import io
import json
import random

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headlab.data import DataError, json_records, read_text
from headlab.data.records import RECORD_LIMIT

from .helpers import jsonl, load, prose, read, write

TEXTS = ["Café “crème”, s’il vous plaît.", "NA", "007", "2024-01-02", 'He said "no"; so\nshe left.']
TEXT = "\n".join(TEXTS) + "\n"
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
NOISE = random.Random(0).randbytes(4000)


def table(header=("id", "text"), texts=TEXTS, **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *enumerate(texts)])
    return out.getvalue()


def parquet(records=RECORDS):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), out, row_group_size=2)
    return out.getvalue()


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
}
FORMS = {
    "array.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": "1", "data": RECORDS}),
    "lines.json": jsonl(TEXTS),
    "blank.ndjson": "\n" + jsonl(TEXTS).replace("\n", "\n \n"),
    "upper.JSONL": jsonl(TEXTS).replace('"text"', '"TEXT"'),
    "plain.csv": table(),
    "pandas.csv": table(("", "text")),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(delimiter=";"),
    "excel.csv": "sep=;\n" + table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "tabs.csv": table(delimiter="\t"),
    "plain.tsv": table(delimiter="\t"),
    "UPPER.CSV.GZ": gzip.compress(table(("ID", " TEXT ")).encode()),
    "blank.csv": "\n" + table().replace("\n1,", "\n\n,\n1,") + ",\n",
    "title.csv": "Reviews, by date,2024\nExported today\n\n" + table(),
    "padded-title.csv": "Text;\n;\n" + table(delimiter=";"),
    "other-name.csv": "Export,\n" + table(("nr", "body")),
    "joined.csv": table(texts=TEXTS[:2]) + table(texts=TEXTS[2:]),
    "plain.parquet": parquet(),
    "zipped.parquet.gz": gzip.compress(parquet()),
    "unzipped.parquet.gz": parquet(),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize(
    ("name", "text"),
    {"a.txt": TEXT, "a.csv": table(), "a.jsonl": jsonl(TEXTS)}.items(),
    ids=["txt", "csv", "jsonl"],
)
def test_a_file_gives_the_same_tokens_however_it_was_saved(tmp_path, name, text, form):
    saved = write(tmp_path / "saved" / (name + ".gz" * (form == "gzip")), SAVED[form](text))
    assert load(saved).data_hash == load(write(tmp_path / name, text)).data_hash


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_same_documents(tmp_path, name):
    path = write(tmp_path / name, FORMS[name])
    assert read(path) == TEXTS
    assert load(path).data_hash == load(write(tmp_path / "a.jsonl", jsonl(TEXTS))).data_hash


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text('ab ,;|\t"\n\\é日🙂{}[]', min_size=1).filter(str.strip), min_size=1))
def test_any_records_are_read_back(tmp_path, monkeypatch, texts):
    monkeypatch.setattr(json_records, "BLOCK", 7)  # so that records straddle every refill
    files = {
        "a.jsonl": jsonl(texts),
        "a.json": json.dumps([{"n": 1.5e9, "text": t} for t in texts]),
    }
    files |= {f"{i}.csv": table(texts=texts, delimiter=d) for i, d in enumerate(",;\t")}
    for name, content in files.items():
        assert read(write(tmp_path / name, content)) == texts


@pytest.mark.parametrize(
    ("name", "content", "expected", "note"),
    [
        ("a.txt", "café".encode("cp1252"), ["café"], "Windows-1252"),
        ("a.txt", b"a\n" * 600_000 + b"\xe9t\xe9\n", ["a\n" * 600_000 + "été\n"], "Windows-1252"),
        ("a.txt", "আমি গান গাই\n".encode("utf-16-le"), ["আমি গান গাই\n"], "utf-16-le"),
        ("a.csv", "id;text\n1;Yes, it is\n", ["Yes, it is"], "semicolon"),
        ("a.csv", "text\nYes, it is\nNo, sir\n", ["Yes, it is", "No, sir"], "one column"),
        ("a.csv", "Title\nid,text\n1,x\n", ["x"], "1 line above the header"),
        ("a.csv", "code,avis\nFR,Un bon petit film\n", ["Un bon petit film"], "column 'avis'"),
        (
            "a.csv",
            "id,text\n1,\n2,x\n3, \n",
            ["x"],
            "2 records with no text (first: a.csv, line 2)",
        ),
        ("a.tsv", 'id\ttext\n1\t"No" she said\n', ['"No" she said'], "quotes"),
        ("a.jsonl", '{"text":null}\n{"id":1}\n{"text":1.50}', ["1.50"], "2 records with no text"),
    ],
    ids=range(10),
)
def test_a_guess_or_an_omission_gets_one_line(tmp_path, capsys, name, content, expected, note):
    assert read(write(tmp_path / name, content)) == expected
    (line,) = capsys.readouterr().err.splitlines()
    assert note in line and name in line


RUSSIAN, CZECH = "Вчера я пошёл в магазин за хлебом.", "Včera jsem šel do města pro několik věcí."


@pytest.mark.parametrize(
    ("name", "content", "message", "setting", "expected"),
    [
        (
            "a.txt",
            f"\n{RUSSIAN}".encode("cp1251"),
            "line 2",
            {"encoding": "cp1251"},
            f"\n{RUSSIAN}",
        ),
        ("a.txt", CZECH.encode("cp1250"), "line 1", {"encoding": "cp1250"}, CZECH),
        (
            "a.csv",
            "ask,answer\nIs it so,It is so\n",
            "'ask', 'answer'",
            {"column": "ASK"},
            "Is it so",
        ),
        ("a.csv", "It was a fine day.\n", "line 1", {"header": 0}, "It was a fine day."),
        ("a.csv", "name\nemma\n", "line 1", {"header": 1}, "emma"),
        ("a.jsonl", '{"id":"a1","chat":[]}', "'id', 'chat'", {"column": "id"}, "a1"),
        ("a.json", '{"a":1}', "'a'", {"format": "text"}, '{"a":1}'),
    ],
    ids=range(7),
)
def test_doubt_stops_with_the_setting_that_decides(
    tmp_path, name, content, message, setting, expected
):
    path = write(tmp_path / name, content)
    with pytest.raises(DataError) as error:
        read(path)
    assert all(part in str(error.value) for part in (name, message, f"data.{next(iter(setting))}"))
    assert read(path, **setting) == [expected]


BAD = {
    "empty.txt": ("", "empty"),
    "empty.csv": ("id,text\n", "empty"),
    "empty.json": ("[]", "empty"),
    "empty.parquet": ("", "empty"),
    "noise.txt": (NOISE, "binary"),
    "noise.csv": (NOISE, "binary"),
    "zeros.txt": (bytes(500), "binary"),
    "paper.pdf": ("%PDF-1.7\n", "binary"),
    "cut.txt": ("日本語".encode()[:-1], "truncated"),
    "cut-early.txt": ("日本語".encode()[:-2], "truncated"),
    "cut-utf16.txt": (TEXT.encode("utf-16")[:-1], "truncated"),
    "cut.txt.gz": (gzip.compress(prose(9999).encode())[:-40], "truncated"),
    "cut.csv": (table()[:-5], "line 6.*truncated"),
    "cut.tsv": (table(delimiter="\t")[:-5], "line 6.*truncated"),
    "cut.jsonl": (jsonl(TEXTS)[:-5], "line 5.*truncated"),
    "cut.json": (json.dumps(RECORDS)[:-1], "truncated"),
    "cut.parquet": (parquet()[:-9], "truncated"),
    "mixed.txt": (TEXT.encode() + b"caf\xe9 noir\n", "line 7.*mixes encodings"),
    "long-row.csv": ("id,text\n1,a\n2,b, c\n", "line 3: 3 field"),
    "short-row.csv": ("id,text\n1,a\nb\n", "line 3: 1 field"),
    "stray.csv": ('id,text\n1,"a" b\n', "line 2.*quote"),
    "twice.csv": ("text,text\na,b\n", "2 columns"),
    "broken.jsonl": (jsonl("ab") + "{text: 1}\n" + jsonl(TEXTS), "line 3: malformed"),
    "comma.json": ('[{"text":"a"}\n{"text":"b"}]', "line 2: malformed"),
    "rows.jsonl": ('["a","b"]\n["c","d"]\n', "line 2: malformed"),
    "deep.json": ("[" * 100_000, "nested"),
    "numbers.json": ("[1, 2]", "number"),
    "list.jsonl": ('{"text":["a"]}', "line 1.*type list"),
    "half.jsonl": ('{"text":"\\ud83d"}', "line 1.*surrogate"),
    "ints.parquet": (parquet([{"text": 1}]), "row 1.*type int"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_names_the_file_and_the_cause(tmp_path, cache, name):
    content, cause = BAD[name]
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        load(write(tmp_path / name, content))
    assert not list(cache.glob("tokens/*/"))


@pytest.mark.parametrize(("name", "form"), [("a.csv", 'id,text\n1,"{}"\n'), ("a.json", '[\n"{}"]')])
def test_a_record_has_a_size_limit_and_plain_text_has_none(tmp_path, name, form):
    assert len(read(write(tmp_path / name, form.format("x" * 2_000_000)))[0]) == 2_000_000
    path = write(tmp_path / name, form.format("x" * (RECORD_LIMIT + 1)))
    with pytest.raises(DataError, match=f"{name}, line 2.*16,777,216"):
        read(path)
    assert len(read(path, format="text")[0]) > RECORD_LIMIT


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "café [1]"
    for name in ["b.py", "a/z.txt", "a/B.TXT", "a.txt", "Makefile", ".env", ".git/x.txt"]:
        write(root / name, name)
    write(root / "logo.png", NOISE)
    write(root / "empty.txt", "")
    write(root / "package.json", '{"name": "x"}')
    (root / "a" / "loop").symlink_to(root)
    (root / "broken").symlink_to("nowhere")
    return root


def test_a_folder_is_read_in_order_and_what_is_left_out_is_counted(tree, capsys):
    assert read(tree) == ["Makefile", "a/B.TXT", "a/z.txt", "a.txt", "b.py", '{"name": "x"}']
    said = capsys.readouterr().err
    assert all(part in said for part in ("2 hidden", "1 binary", "1 empty", "1 broken", "1 JSON"))


def test_globs_and_home_folders(tree, monkeypatch):
    (tree / "a" / "loop").unlink()
    monkeypatch.setenv("HOME", str(tree.parent))
    assert read("~/café [1]/**/*.txt") == ["a/z.txt", "a.txt"]
    assert read(tree / ".git" / "*") == read(tree / ".g*" / "x.txt") == [".git/x.txt"]
    for missing in ("*.rst", "nothing.txt"):
        with pytest.raises(DataError, match="no file or folder"):
            read(tree / missing)


def test_a_column_must_exist(tmp_path):
    with pytest.raises(DataError, match=r"no column 'body'.*'id', 'text'"):
        read(write(tmp_path / "a.csv", table()), column="body")
    with pytest.raises(DataError, match="plain text, which has no columns"):
        read(write(tmp_path / "a.txt", table()), column="text")


def test_read_text_puts_a_blank_line_between_documents(tmp_path):
    assert read_text(write(tmp_path / "a.txt", " one \n")) == " one \n"
    write(tmp_path / "b.jsonl", jsonl(["two", "three"]))
    assert read_text(tmp_path) == " one \n\ntwo\n\nthree"
    with pytest.raises(DataError, match="column called 'text'"):
        read_text(write(tmp_path / "c.jsonl", '{"a": 1, "b": 2}'))

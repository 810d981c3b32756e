import csv
import gzip
import io
import json
import random
import re
import subprocess
import sys
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from headlab.data import DataError, Tokenizer, iter_text, iter_tokens, read_text
from headlab.data.readers import file as archives, folders
from headlab.data.readers.records import RECORD_LIMIT

from .helpers import ROOT, jsonl, load, prose, read, write
from .test_downloads import zipped

TEXTS = ["Café “crème”, s’il vous plaît.", "NA", "007", "2024-01-02", 'He said "no"; so\nshe left.']
TEXT = "\n".join(TEXTS) + "\n"
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
FRENCH, RUSSIAN = "Nous étions à la plage cet été.\n", "Вчера я пошёл в магазин за хлебом."
SLOVENE = "Včasih se učenci po kosilu še dolgo pogovarjajo o počitnicah in o češnjah.\n"
JAPANESE = "The sign read: 本日は晴天なり。図書館は午後五時に閉まります。\n"
LATE = "Nous sommes ici.\n" * 10_000 + FRENCH
NULS = "Café crème, s’il vous plaît\0" * 200  # chardet takes it for UTF-16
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
    monkeypatch.setattr(archives, "BLOCK", 7)  # so that records straddle every refill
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
        ("a.txt", "café".encode("cp1252"), ["café"], "cp1252"),
        ("a.txt", FRENCH.encode("cp1252"), [FRENCH], "cp1252"),
        ("a.txt", LATE.encode("cp1252"), [LATE], "cp1252"),
        ("a.txt", RUSSIAN.encode("utf-16-le"), [RUSSIAN], "utf-16-le"),
        ("a.txt", RUSSIAN.encode("iso8859-5"), [RUSSIAN], "iso8859-5"),
        ("a.txt", RUSSIAN.encode("cp1251"), [RUSSIAN], "cp1251"),
        ("a.txt", SLOVENE.encode("cp1250"), [SLOVENE], "cp1250"),
        ("a.txt", JAPANESE.encode("iso2022_jp"), [JAPANESE], "iso2022_jp"),
        ("a.txt", JAPANESE.encode("cp932"), [JAPANESE], "cp932"),
        ("a.csv", "n,text,,\n1,One,,\n2,Two, or three,\n", ["One", "Two, or three"], "line 3"),
        ("a.csv", "Who,,Mark\nid,text,score\n1,Fine,4\n2,Poor,1\n", ["Fine", "Poor"], "above"),
        ("a.csv", "Who,What\nid,text\n1,It was fine\n", ["It was fine"], "above"),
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
    ids=range(19),
)
def test_a_guess_or_an_omission_gets_one_line(tmp_path, capsys, name, content, expected, note):
    assert read(write(tmp_path / name, content)) == expected
    (line,) = capsys.readouterr().err.splitlines()
    assert note in line and name in line


@pytest.mark.parametrize(
    ("name", "content", "message", "setting", "expected"),
    [
        (
            "a.txt",
            b"a\n" * 600_000 + b"\xe9",
            "600,001",
            {"encoding": "cp1252"},
            "a\n" * 600_000 + "é",
        ),
        ("a.txt", NULS, "NUL", {"encoding": "utf-8"}, NULS),
        ("a.txt", "Ã©\né".encode("cp1252") + b"!", "line 2", {"encoding": "cp1252"}, "Ã©\né!"),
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
    ids=range(8),
)
def test_doubt_stops_with_the_setting_that_decides(
    tmp_path, name, content, message, setting, expected
):
    path = write(tmp_path / name, content)
    with pytest.raises(DataError) as error:
        read(path)
    assert all(part in str(error.value) for part in (name, message, f"data.{next(iter(setting))}"))
    assert read(path, **setting) == [expected]


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'7' * 64}\nsize 90210\n"
BAD = {
    "empty.txt": ("", "empty"),
    "empty.csv": ("id,text\n", "empty"),
    "empty.json": ("[]", "empty"),
    "empty.parquet": ("", "empty"),
    "noise.txt": (NOISE, "binary"),
    "noise.csv": (NOISE, "binary"),
    "zeros.txt": (bytes(500), "binary"),
    "tokens.bin": (b"".join((n * n % 65).to_bytes(2, "little") for n in range(999)), "binary"),
    "bengali.txt": ("আমি গান গাই\n".encode("utf-16-le"), "not recognised.*UTF-8"),
    "paper.pdf": (b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n", "binary"),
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
    "comma.json": ('[{"text":"a"},\n{"text":"b" "id":2}]', "line 2: malformed"),
    "rows.jsonl": ('["a","b"]\n["c","d"]\n', "line 1: malformed"),
    "wide.csv": ("id,text\n" + "a," * 100_001, "line 2: 100002 field"),
    "wide-header.csv": ("text," + "a," * 100_000, "100,000 columns"),
    "levels.jsonl": ('{"text":"a","b":' + "[" * 500 + "]" * 500 + "}", "500 levels"),
    "pointer.txt": (POINTER, "git lfs pull"),
    "pointer.jsonl": (POINTER, "git lfs pull"),
    "pointer.parquet": (POINTER, "git lfs pull"),
    "fence.json": ("```json\n[]\n```", "line 1: malformed JSON at '```json"),
    "nested.jsonl": ('{"text":"a","b":' + "[" * 50_000 + "]" * 50_000 + "}", "nested"),
    "deep.json": ("[" * 100_000, "nested"),
    "numbers.json": ("[1, 2]", "line 1.*type int"),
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
    path = write(tmp_path / name, form.format("x" * (RECORD_LIMIT + 2 * archives.BLOCK)))
    with pytest.raises(DataError, match=f"{name}.*16,777,216"):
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
    with pytest.raises(DataError, match="path is empty"):
        read_text("")
    with pytest.raises(DataError, match="column called 'text'"):
        read_text(write(tmp_path / "c.jsonl", '{"a": 1, "b": 2}'))


@pytest.mark.parametrize(
    "text",
    [
        "BMW makes cars.\n",
        "OTTO: Grüß dich.\n",
        "\x1b[31merror\x1b[0m: it failed\n",
        "x ~{<:Ky2;S{#,NpJ)l6HK!#~} +AGkAbgB0- y",
        "# coding: cp037\nprint(1)\n",
        "The door was open when we came.\0\nNobody had locked it since May.\n",
        "A NUL\0 here, and far below" + " so much more" * 200_000 + " an é.",
        "BMW\0 makes cars.\n",
        "\x1b[31merror\x1b[0m: it failed\n" * 99 + "\0\0",
        "BMW " * (archives.BLOCK // 4 - 1) + "an 日本 across two blocks",
        "Café crème, s’il vous plaît, et un croissant.\0" * 200,
    ],
    ids=range(11),
)
def test_utf8_that_looks_like_something_else_stays_utf8(tmp_path, capsys, text):
    assert read(write(tmp_path / "a.txt", text)) == [text]
    assert not capsys.readouterr().err


def test_a_byte_order_mark_overrules_the_setting(tmp_path):
    for encoding in ("utf-8-sig", "utf-16", "utf-32"):
        assert read(write(tmp_path / "a.txt", TEXT.encode(encoding)), encoding="cp1251") == [TEXT]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("আমি গান গাই\n", "utf-16-le"), ("OTTO: Grüß dich.\n", "cp1252"), (FRENCH, "mac-roman")],
    ids=range(3),
)
def test_the_setting_reads_what_chardet_cannot_and_leaves_binary_out(tmp_path, text, encoding):
    write(tmp_path / "a.txt", text.encode(encoding))
    if encoding != "utf-16-le":  # under which any bytes may be text
        write(tmp_path / "logo.png", NOISE)
    assert read(tmp_path, encoding=encoding) == [text]


def test_a_reader_is_loaded_only_for_a_file_that_needs_it(tmp_path):
    write(tmp_path / "a.txt", TEXT), write(tmp_path / "b.jsonl", jsonl(TEXTS))
    code = "import sys, headlab.data; headlab.data.read_text(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=ROOT, text=True)
    assert not {"fsspec", "backports", "pyarrow", "datasets"} & set(loaded.split())
    assert "json_records" in loaded and "csv_records" not in loaded

    code = "import sys, tests.data.helpers as h; h.load(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", code, tmp_path / "a.txt"]
    loaded = subprocess.check_output(command, cwd=ROOT, text=True)
    assert not re.search(r"data\.(\S*records|readers\.folders|conversations|hub|remote)", loaded)


@pytest.mark.parametrize("pattern", ["", "**/*.txt", "**", "*/*.txt", "**/**/?.txt"])
def test_links_give_each_file_once(tmp_path, pattern):
    root = tmp_path / "texts"
    write(root / "v2" / "a.txt", "a"), write(tmp_path / "far" / "b.txt", "b")
    write(tmp_path / "outside.txt", "outside")
    links = {"latest": "v2", "x": "../far", "up": "..", "v2/up": "..", "v2/here": "."}
    for name, target in (links | {"v2/c.txt": "a.txt", "knot": "knot"}).items():
        (root / name).symlink_to(target)
    assert read(root / pattern) == ["a", "b"]


def test_a_link_that_leads_nowhere_is_named(tmp_path):
    write(tmp_path / "a.txt", "a")
    (tmp_path / "knot").symlink_to("knot")
    (tmp_path / "train.jsonl").symlink_to("gone")
    for path, name in [("knot", "knot"), ("knot/*.txt", "knot"), ("", "train.jsonl")]:
        with pytest.raises(DataError, match=f"{name} is a broken link, or a loop"):
            read(tmp_path / path)


@pytest.mark.parametrize("limit", ["FILE_LIMIT", "MEMBER_LIMIT"])
def test_folders_and_zips_have_a_limit_on_files(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(folders, limit, 2)
    for name in "abc":
        write(tmp_path / name, name)
    write(tmp_path / "d.zip", zipped(dict.fromkeys("abc", "text")))
    with pytest.raises(DataError, match=" 2 files"):
        read(tmp_path)


def test_folders_have_a_depth_limit(tmp_path):
    write(tmp_path.joinpath(*"a" * 201), "text")
    with pytest.raises(DataError, match="200 levels"):
        read(tmp_path)


def test_pieces_join_to_the_text_and_to_its_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "BLOCK", 5)
    for name, text in {"a": "one\r\ntwo\r\n\r\n", "b": "\n", "c": "é" * 9 + "\n"}.items():
        write(tmp_path / name, text)
    text = "one\ntwo\n\n\n\n\n" + "é" * 9 + "\n"
    assert "".join(iter_text(tmp_path)) == text
    assert [read_text(tmp_path, n) for n in range(30)] == [text[:n] for n in range(30)]
    pieces = iter_tokens(tmp_path, Tokenizer.for_bytes())
    assert b"".join(map(bytes, pieces)) == text.encode()


def test_only_what_is_needed_is_read_or_held(tmp_path):
    member = gzip.compress(b"so it goes " * 500_000)
    path = write(tmp_path / "a.txt.gz", member * 10)
    cut = write(tmp_path / "b.txt.gz", member * 10 + member[:99])
    assert read_text(cut, 8) == "so it go"
    tracemalloc.start()
    tokens = sum(map(len, iter_tokens(path, Tokenizer.for_bytes())))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert tokens == 55_000_000 and peak < 15_000_000


GERMAN = "Über den Dächern kreisen die Möwen, während der Bäcker süße Brötchen wiegt.\n"


@pytest.mark.parametrize(
    ("content", "place"),
    [
        (b"Heft\x92 2\n" + GERMAN.encode(), "line 1, after b'Heft': byte 0x92"),
        (GERMAN.encode()[1:], "line 1, after b'': byte 0x9C"),
        (b"a\n" * 20_000 + b"so\xff\n" + b"b\n" * 30_000 + GERMAN.encode(), "line 20,001, .* 0xFF"),
        (GERMAN.encode() * 15_000 + b"Ende\xe4\n", "line 15,001, after b'Ende': byte 0xE4"),
        (b"\xe6\n" + JAPANESE.encode(), "line 1, .* 0xE6"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("named", [True, False])
def test_damaged_utf8_is_refused_at_its_place(tmp_path, content, place, named):
    path, _ = write(tmp_path / "a.txt", content), write(tmp_path / "b.txt", prose(99))
    with pytest.raises(DataError, match=f"a.txt, {place}.*utf-8.*damaged"):
        read(path if named else tmp_path)


@pytest.mark.parametrize(
    "encoding", ["mac-roman", "cp1252", "cp850", "utf-16", "utf-8-sig", "utf-8"]
)
def test_any_encoding_but_utf8_is_named_in_the_output_and_the_facts(tmp_path, capsys, encoding):
    text = FRENCH + "Là-bas, les élèves déjeunent près de la forêt, où ça sent la crêpe brûlée.\n"
    path = write(tmp_path / "a.txt", text.encode(encoding))
    for _ in ("built", "cached"):
        found, said = load(path), capsys.readouterr().err
        assert found.tokenizer.decode([*found.train, *found.val]) == text
        assert len(found.facts["encodings"]) == (not encoding.startswith("utf-8")) == bool(said)
        for name in found.facts["encodings"]:
            assert text.encode(encoding).decode(name) == text and name in said

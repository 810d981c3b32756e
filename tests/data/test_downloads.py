"""Corpora as they are downloaded: packed, as Arrow folders, and among other files."""

import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
import zipfile

import pyarrow
import pyarrow.feather
import pytest

from headlab.data import DataError
from headlab.data.readers import file as archives

from .helpers import jsonl, prose, read, write

TEXTS = [prose(12, seed) for seed in range(4)]
LINES = jsonl(TEXTS).encode()
NOISE = random.Random(0).randbytes(300)


def zipped(members):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w:gz") as archive:
        info = tarfile.TarInfo("a.jsonl")
        info.size = len(data)
        archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def arrow(texts, writer=pyarrow.ipc.new_stream):
    table = pyarrow.table({"text": texts})
    with writer(out := io.BytesIO(), table.schema) as stream:
        stream.write_table(table, max_chunksize=3)
    return out.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "zip": lambda data: zipped({"in/a.jsonl": data}),
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_packed_file_gives_its_records_or_is_refused(tmp_path, suffix):
    packed, rng = PACKERS[suffix](LINES), random.Random(0)
    path = write(tmp_path / f"a.jsonl.{suffix}", packed)
    assert read(path) == TEXTS
    for _ in range(20):
        with pytest.raises(DataError, match=f"a.jsonl.{suffix}.*truncated"):
            read(write(path, packed[: rng.randrange(12, len(packed))]))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_joined_streams_are_all_read_whatever_the_name(tmp_path, suffix):
    assert read(write(tmp_path / "a.jsonl", PACKERS[suffix](LINES) * 2)) == TEXTS * 2


def test_a_zip_is_a_folder(tmp_path, capsys):
    members = {"b/2.txt": "two", "../1.txt": "one", "c.jsonl.gz": gzip.compress(LINES)}
    members |= {"__MACOSX/b/._2.txt": NOISE, ".git/x": "x", "d.png": NOISE, "e.arrow": arrow(["z"])}
    assert read(write(tmp_path / "all [1].ZIP", zipped(members))) == ["one", "two", *TEXTS, "z"]
    assert "1 binary file (first: d.png)" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", PACKERS)
def test_what_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(archives, "UNPACKED_LIMIT", 1000)
    text = prose(2000)
    assert read(write(tmp_path / f"a.jsonl.{suffix}", PACKERS[suffix](jsonl([text]).encode())))
    with pytest.raises(DataError, match="limit: 1,000 bytes and 200 times its size"):
        read(write(tmp_path / f"a.jsonl.{suffix}", PACKERS[suffix](b" " * 2_000_000)))


def test_a_saved_data_set_gives_its_rows(tmp_path):
    import datasets

    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path, num_shards=2)
    write(tmp_path / "cache-0a1b.arrow", arrow(TEXTS))
    assert read(tmp_path) == TEXTS


def test_arrow_files_are_read_and_damage_gives_no_traceback(tmp_path):
    pyarrow.feather.write_feather(pyarrow.table({"text": TEXTS}), tmp_path / "a.feather")
    assert read(tmp_path / "a.feather") == TEXTS
    assert read(write(tmp_path / "a.arrow", arrow(TEXTS, pyarrow.ipc.new_file))) == TEXTS
    refused, rng = 0, random.Random(0)
    for _ in range(100):
        data = bytearray(arrow(TEXTS))
        data[rng.randrange(len(data))] ^= 0x80
        try:
            read(write(tmp_path / "a.arrow", bytes(data)))
        except DataError:
            refused += 1
    assert refused > 30


UNREADABLE = {
    "train.jsonl.lz4": pyarrow.compress(LINES, "lz4", asbytes=True),
    "train.tar.gz": tarred(LINES),
    "train.zip": zipped({"inner.zip": zipped({"a.jsonl": LINES})}),
    "book.docx": zipped({"word/document.xml": "<w>Words</w>"}),
    "book.pdf": b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n",
    "shard-0": NOISE,
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_what_may_be_the_corpus_is_never_passed_over(tmp_path, name):
    write(tmp_path / "README.md", prose(999)), write(tmp_path / name, UNREADABLE[name])
    with pytest.raises(DataError, match=f"{name}.* is binary"):
        read(tmp_path)
    if "jsonl" not in name:  # beside a larger text, it is only noted
        write(tmp_path / "a.json", json.dumps(TEXTS * 9))
        assert len(read(tmp_path)) == 36

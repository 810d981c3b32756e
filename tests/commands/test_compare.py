import csv
import json
import shlex
from html.parser import HTMLParser

import pytest

from headlab import checkpoint
from headlab.commands.compare import main
from headlab.data import DataConfig, TokenizerConfig, prepare
from headlab.errors import UserError
from headlab.tools.studies import charts, throughput
from tests.helpers import random_model, wandb_records
from tests.studies.folders import write_group, write_run
from tests.training.support import train

PICTURES = {"differences", "loss_vs_cache", "loss_curves", "recall", "decode_speed"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def run(capsys):
    def as_json(*arguments):
        main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return as_json


@pytest.fixture
def no_charts(monkeypatch):
    monkeypatch.setattr(charts, "CHARTS", {})


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Chosen losses, beside real checkpoints and a real corpus."""
    monkeypatch.setattr(throughput, "CONTEXTS", (16, 64))
    text = tmp_path / "text.txt"
    text.write_text(" ".join(str(n * n) for n in range(2000)))
    corpus = prepare(DataConfig(path=str(text)), TokenizerConfig("bytes"))
    for kind, losses in {"mha": [3.0, 3.1, 2.9], "mqa": [3.101, 3.199, 3.0]}.items():
        settings = {"data.path": str(text)}
        folders = write_group(
            tmp_path / "kv", kind, losses, settings=settings, val_hash=corpus.val_hash
        )
        for seed, folder in enumerate(folders):
            checkpoint.save(folder / "last.ckpt", random_model(kind, seed), corpus.tokenizer)
    return tmp_path / "kv"


def test_the_report_and_wandb_hold_the_same_table_and_charts(study, run):
    found = run(study, "--wandb")
    mha, mqa = found["groups"]
    assert (mqa["name"], mqa["seeds"], mqa["verdict"]) == ("mqa", 3, "worse")
    assert (mqa["val_loss"], mqa["difference"]) == pytest.approx((3.1, 0.1))
    assert mha["kv_bytes_per_token"] == 8 * mqa["kv_bytes_per_token"] == 2048
    assert mqa["recall_low"] < mqa["recall"] < mqa["recall_high"]
    assert list(mqa["decode_by_context"]) == ["16", "64"] and not found["warnings"]

    report = study / "report"
    assert {path.stem for path in report.glob("*.png")} == PICTURES
    page = Page(report / "report.html")
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"] * len(PICTURES)
    assert "+0.1000 ± 0.0025" in page.text
    rows = read_csv(report / "groups.csv")
    assert float(rows[1]["difference_low"]) == mqa["difference_low"]
    assert len(read_csv(report / "runs.csv")) == 6

    (logged,) = report.glob("wandb/offline-run-*")
    assert '"the-study"' in json.dumps(wandb_records(logged))
    (table,) = (json.loads(path.read_text()) for path in logged.rglob("*.table.json"))
    assert [dict(zip(table["columns"], row, strict=True)) for row in table["data"]] == [
        {key: group[key] for key in rows[0]} for group in found["groups"]
    ]
    assert len(list(logged.rglob("*.png"))) == len(PICTURES)


def test_it_says_what_is_missing_without_the_corpus_or_the_checkpoints(study, run, no_charts):
    def lacking(words):
        found = run(study)
        assert words in " ".join(found["warnings"])
        mqa = found["groups"][1]
        assert mqa["verdict"] == "worse"
        return mqa["recall"] is None, mqa["decode_tokens_per_second"] is None

    next(study.glob("*mqa*/last.ckpt")).write_bytes(b"PK\x03\x04")
    assert lacking("1 of 6 runs have no usable last.ckpt") == (False, False)
    (study.parent / "text.txt").write_text("Another text altogether. " * 100)
    assert lacking("validation text has changed") == (True, False)
    (study.parent / "text.txt").unlink()
    assert lacking("text.txt") == (True, False)
    for path in study.glob("*/last.ckpt"):
        path.unlink()
    assert lacking("6 of 6 runs") == (True, True)


def test_names_stay_text(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    odd = "<script>$\\x{|\x1b"
    write_run(tmp_path / "=1+1", "mha", 0, 3.0, settings={"init": odd})
    write_run(tmp_path / "=1+1", "mha", 0, 3.1, settings={"init": "plain"})
    write_run(tmp_path / "=1+1", "mha", 1, None, name="<b>", status="failed", error="<i>")
    main(["=1+1", "--no-measure", "--out", "report"])
    page = Page(tmp_path / "report/report.html")
    assert not page.tags & {"script", "b", "i"} and "init=<script>$\\x{|\\x1b" in page.text
    assert read_csv(tmp_path / "report/runs.csv")[0]["folder"].startswith("'=1+1")
    printed = capsys.readouterr().out
    table = next(part for part in printed.split("\n\n") if part[0] == "|").splitlines()
    assert "\x1b" not in printed and len({len(line) for line in table}) == 1
    assert len({line.replace("\\|", "").count("|") for line in table}) == 1


def test_a_report_replaces_only_an_earlier_report(study, run, monkeypatch):
    monkeypatch.setattr(charts, "CHARTS", {"recall": charts.CHARTS["recall"]})
    run(study, "--no-measure")
    (study / "report/recall.png").write_text("from the earlier report")
    again = run(study, "--no-measure", "--baseline", "mqa")
    assert again["baseline"] == "mqa" and not (study / "report/recall.png").exists()
    (study / "report/report.html").write_text("my own page")
    for out in (study / "report", study.parent / "text.txt"):
        with pytest.raises(UserError, match="not an earlier report"):
            run(study, "--out", out)
    assert (study / "report/report.html").read_text() == "my own page"
    monkeypatch.chdir(study.parent)
    assert run(*study.glob("*seed0"), "--no-measure")["report"].endswith("-compare/report.html")


def test_folders_without_results_are_refused(tmp_path):
    with pytest.raises(UserError, match="holds no runs"):
        main([str(tmp_path)])
    write_run(tmp_path, "mha", 0, None, status="running")
    with pytest.raises(UserError, match=r"(?s)no run has finished.*running"):
        main([str(tmp_path)])
    with pytest.raises(UserError, match="does not exist"):
        main([str(tmp_path / "typo")])
    write_run(tmp_path, "mha", 1, 3.0)
    with pytest.raises(UserError, match="0 or more"):
        main([str(tmp_path), "--margin", "nan"])
    assert not (tmp_path / "report").exists()


@pytest.mark.slow
def test_the_printed_commands_add_the_seeds_to_real_runs(
    tmp_path, run, capsys, no_charts, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(throughput, "CONTEXTS", (16,))
    (tmp_path / "text.txt").write_text(" ".join(str(n * n) for n in range(2000)))
    tiny = "data.path=text.txt tokenizer=bytes train.steps=3 wandb.mode=disabled"
    tiny += " model.layers=1 model.width=32 model.context=16"
    train("-m", "attn=mha,mla", *tiny.split(), "out=my sweep")
    train("attn=mqa", *tiny.split(), "out=single")
    capsys.readouterr()
    *trainings, again = map(shlex.split, run("my sweep", "single", "--no-measure")["commands"])
    for words in trainings:
        train(*words[2:])
    capsys.readouterr()
    found = run(*again[4:])
    assert [(g["name"], g["seeds"]) for g in found["groups"]] == [
        ("mha", 3),
        ("mqa", 3),
        ("mla", 3),
    ]
    assert all(g["recall"] is not None and g["decode_by_context"] for g in found["groups"])
    assert not found["left_out"]

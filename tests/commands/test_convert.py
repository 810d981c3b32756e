import argparse
import json
import random
import subprocess
from functools import partial
from pathlib import Path

import pytest

from headlab import api, checkpoint
from headlab.commands import convert, inputs
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.tools import retrieval
from headlab.tools.evaluation import mean_loss
from tests.helpers import python, random_model, run_main

TEXT = "".join(f"{n} squared is {n * n}. " for n in range(400))
HELD_OUT = "Words that calibration never saw. " * 3


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)
    Path("eval.txt").write_text(HELD_OUT)
    checkpoint.save("model/last.ckpt", random_model("mha"), Tokenizer.for_bytes())


@pytest.fixture
def run(monkeypatch, capsys):
    def command(arguments):
        argv = f"--ckpt model --out new --kv-heads 2 {arguments}".split()
        printed = run_main(convert, monkeypatch, capsys, *argv)
        return json.loads(printed) if "--json" in arguments else printed

    return command


def texts(arguments):
    parser = argparse.ArgumentParser()
    inputs.add_arguments(parser)
    args = parser.parse_args(f"--out new {arguments}".split())
    fit, held_out, _ = inputs.load_texts(args, Tokenizer.for_bytes(), 32)
    return [bytes(window).decode() for window in fit.tolist()], bytes(held_out).decode()


@pytest.mark.parametrize("method", ["calibrated", "mean", "first", "random"])
def test_the_figures_describe_the_saved_model_and_the_input_is_untouched(run, method):
    original = Path("model/last.ckpt").read_bytes()
    result = run(f"--json --method {method} --text text.txt --eval-text eval.txt --max-tokens 640")
    assert Path("model/last.ckpt").read_bytes() == original
    for when, folder, kv_heads in [("before", "model", 8), ("after", "new", 2)]:
        model, tokenizer = checkpoint.load(folder)
        loss = mean_loss(model, tokenizer.encode(HELD_OUT), 32)
        assert result[f"loss_{when}"] == pytest.approx(loss)
        assert result[f"kv_heads_{when}"] == model.config.kv_heads == kv_heads
        assert result[f"kv_elements_per_token_{when}"] == model.new_cache(1, 1).nbytes // 4
    assert result["calibration_tokens"] == (640 if method == "calibrated" else 0)


def test_the_report_shows_loss_cache_and_the_next_step(run):
    printed = run("--text text.txt --max-tokens 256 --eval-tokens 100")
    for part in ["512 B", "128 B", "nats per token", "100 held-out tokens", "init=new"]:
        assert part in printed


def test_the_suggested_command_fine_tunes_and_shows_no_raw_escape(monkeypatch, capsys):
    out, text = "new (é)\x1b[2J", "my, text's.txt"
    words = random.Random(0).choices(["heads", "keys", "values", "of", "the", "cache"], k=900)
    Path(text).write_text(" ".join(f"{word}{n % 97}" for n, word in enumerate(words)))
    arguments = (
        "--ckpt",
        "model",
        "--kv-heads",
        2,
        "--max-tokens",
        256,
        "--out",
        out,
        "--text",
        text,
    )
    printed = run_main(convert, monkeypatch, capsys, *arguments)
    assert "\x1b" not in printed
    shell = ["bash", "-c", f"printf '%s\\0' {printed.splitlines()[-1]}"]
    _, _, *overrides, _ = subprocess.check_output(shell, text=True).split("\0")
    summary = api.train([*overrides, "wandb.mode=disabled", "out=tuned"])
    assert summary["passes"] < 10 and summary["val_loss"] < summary["initial_loss"]
    assert checkpoint.load("tuned")[0].config.kv_heads == 2


def test_pooling_needs_no_text_and_then_reports_no_loss(run):
    assert run("--method mean --json")["loss_after"] is None
    assert "not measured" in run("--method first --out other")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("", "calibration needs --text"),
        ("--text text.txt --kv-heads 3", r"\[1, 2, 4\]"),
        ("--text text.txt --out model", "already exists"),
        ("--text text.txt --context 33", "above the model's context, 32"),
        ("--text text.txt --context 1", "context of 2 or more"),
        ("--text short.txt", "too short"),
        ("--text text.txt --eval-text short.txt", "one token"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(run, arguments, reason):
    Path("short.txt").write_text("a")
    with pytest.raises(UserError, match=reason):
        run(arguments)
    assert not list(Path().glob("new/*"))


@pytest.mark.slow
def test_the_real_command_refuses_without_a_traceback():
    arguments = "-m headlab convert --ckpt model --kv-heads 3 --out new"
    assert "[1, 2, 4]" in python(*arguments.split(), cwd=Path.cwd(), ok=False).stderr


@pytest.mark.parametrize("eval_text", ["", "--eval-text text.txt", "--eval-text part.txt"])
def test_the_evaluation_text_is_never_fitted_to(eval_text):
    Path("text.txt").write_text("a" * 500 + "b" * 101)
    Path("part.txt").write_text("b" * 101)
    fit, held_out = texts(f"--text text.txt --eval-tokens 100 {eval_text}")
    assert held_out == "b" * 101
    assert fit == ["a" * 33] * 15


@pytest.mark.parametrize("name", ["./text.txt", "copy.txt"])
def test_the_same_text_under_another_name_has_its_end_held_out(name):
    Path("copy.txt").write_text(TEXT)
    assert texts(f"--text text.txt --eval-text {name}") == texts("--text text.txt")


@pytest.mark.parametrize("shared", [TEXT[:2001] * 3, TEXT[:1000], TEXT[1250:2001]], ids=len)
def test_copies_and_parts_of_the_evaluation_text_are_cut_out(shared, capsys):
    Path("mixed.txt").write_text("#" * 100 + shared + "#" * 100)
    fit, held_out = texts("--text mixed.txt --eval-text text.txt --eval-tokens 2000")
    assert held_out == TEXT[:2001]
    assert len("".join(window[1:] for window in fit).replace("#", "")) < 100
    assert "--text contains evaluation text" in capsys.readouterr().err


@pytest.mark.parametrize("length", [1_000, 1_000_000])
def test_the_windows_are_spread_over_the_whole_text(length):
    Path("text.txt").write_text("".join(letter * length for letter in "abcd") + "e" * 11)
    fit, held_out = texts("--text text.txt --max-tokens 256 --eval-tokens 10")
    assert len(fit) == 8 and {window[-1] for window in fit} == set("abcd")
    assert held_out == "e" * 11


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kv_heads"), [("openai-community/gpt2", 6), ("HuggingFaceTB/SmolLM2-135M", 1)]
)
def test_calibration_beats_mean_pooling_on_real_models(run, model, kv_heads, monkeypatch):
    from pydoc_data.topics import topics

    # At this context, every fact takes a window of its own.
    monkeypatch.setattr(retrieval, "make_quizzes", partial(retrieval.make_quizzes, facts=2))
    Path("text.txt").write_text("\n".join(topics.values()), "utf-8")
    common = f"--json --ckpt {model} --kv-heads {kv_heads} --text text.txt --context 64"
    common += " --max-tokens 384 --eval-tokens 128"
    mean, calibrated = run(f"{common} --method mean"), run(f"{common} --out calibrated")
    before = mean["loss_before"]
    assert calibrated["loss_after"] - before < 0.5 * (mean["loss_after"] - before)

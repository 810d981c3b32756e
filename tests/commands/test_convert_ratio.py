import json
from pathlib import Path

import pytest
import torch

from headlab import api, checkpoint
from headlab.commands import convert, export, plan
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.model import cache_bytes, cache_bytes_per_token
from headlab.tools.compress import compressor, report, search
from headlab.tools.compress.bits import with_cache_bits
from headlab.tools.evaluation import mean_loss
from tests.helpers import random_ids, random_model, run_main

TEXT = "".join(f"{n} squared is {n * n}. " for n in range(400))
HELD_OUT = "Words that calibration never saw. " * 3


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HEADLAB_CC", "none")
    monkeypatch.setattr(search, "TIMED_STEPS", 2)
    monkeypatch.setattr(report, "SAMPLE_TOKENS", 4)
    Path("text.txt").write_text(TEXT)
    Path("eval.txt").write_text(HELD_OUT)
    checkpoint.save("model/last.ckpt", random_model("mha"), Tokenizer.for_bytes())

    def command(arguments, text="--text text.txt --eval-text eval.txt --max-tokens 256"):
        argv = f"--ckpt model --out new {text} {arguments}".split()
        printed = run_main(convert, monkeypatch, capsys, *argv)
        return json.loads(printed) if "--json" in arguments else printed

    return command


def test_the_best_candidate_is_saved_and_the_figures_describe_it(run):
    result = run("--ratio 3.5 --json")
    model, tokenizer = checkpoint.load("new")
    assert result["kv_bytes_per_token_before"] == 512
    assert result["kv_bytes_per_token_after"] == cache_bytes(model.config, 1) <= 512 / 3.5
    assert result["loss_after"] == pytest.approx(mean_loss(model, tokenizer.encode(HELD_OUT), 32))
    ids = tokenizer.encode(result["prompt"])
    for _ in range(4):
        ids.append(model(torch.tensor([ids]))[0, -1].argmax().item())
    assert (result["prompt"] + result["sample_after"]).startswith(tokenizer.decode(ids))
    candidates = result["candidates"]
    assert [each["method"] for each in candidates] == list(compressor.METHODS)
    assert all(each["ratio"] >= 3.5 and each["decode_tokens_per_second"] > 0 for each in candidates)
    assert result["method"] == min(candidates, key=lambda each: each["kl"])["method"]
    assert {each["method"] for each in result["curve"]} == {result["method"]}
    assert Path("new/cache-curve.png").read_bytes().startswith(b"\x89PNG")
    for when, each in ("before", checkpoint.load("model")[0]), ("after", model):
        ids = tokenizer.encode(result["prompt"])
        for _ in range(report.SAMPLE_TOKENS):
            ids.append(int(each(torch.tensor([ids]))[0, -1, : tokenizer.vocab_size].argmax()))
        assert result[f"sample_{when}"] == tokenizer.decode(ids[-report.SAMPLE_TOKENS :])


def test_each_method_is_measured_or_says_why_it_is_skipped(run, monkeypatch):
    notes = []
    monkeypatch.setattr(search, "note", notes.append)
    for kind in "mqa", "gqa":
        checkpoint.save(f"{kind}/last.ckpt", random_model(kind), Tokenizer.for_bytes())
    run("--ratio 3 --curve 3 --using heads,bits --ckpt gqa")
    run("--ratio 1.3 --curve 1.3 --ckpt mqa --out other")
    steps = [note.removeprefix("Method ") for note in notes if note.startswith("Method")]
    assert [step[:6] for step in steps] == [
        f"{n} of {of}" for of in (2, 4) for n in range(1, of + 1)
    ]
    assert steps[1].endswith("heads: skipped, since it reaches 2.0× at most")
    assert "skipped, since fewer heads need" in steps[5]
    assert all("nats" in step or "skipped, since" in step for step in steps)


def test_a_latent_is_an_ordinary_model(run, monkeypatch, capsys):
    printed = run("--ratio 4 --using latent --curve 2")
    for part in ["latent (saved)", "tokens/s", "Before:", "After:", "held-out", "init=new"]:
        assert part in printed
    assert "latent+bits" not in printed
    model, tokenizer = checkpoint.load("new")
    assert {layer.kind for layer in model.attentions} == {"lowrank"}
    assert not model.config.cache_bits
    planned = json.loads(run_main(plan, monkeypatch, capsys, "new", "--json"))
    assert planned["kv_bytes_per_token"] == model.new_cache(1, 1).nbytes // 2 <= 128
    run_main(export, monkeypatch, capsys, "--ckpt", "new", "--out", "exported")
    assert checkpoint.load("exported")[0].config == model.config
    settings = "init=new data.path=text.txt train.steps=8 train.batch_size=4 wandb.mode=disabled"
    trained, _ = api.load(api.train([*settings.split(), "out=trained"])["out"])
    ids = tokenizer.encode(TEXT[:200])
    assert trained.config.pattern == model.config.pattern
    assert mean_loss(trained, ids, 32) < mean_loss(model, ids, 32)


def test_a_kl_just_below_zero_is_shown_as_zero(run, monkeypatch):
    scores = {"loss": 1.0, "kl": -1e-9, "same_top_token": 1.0}
    monkeypatch.setattr(search.Reference, "score", lambda *_: scores)
    printed = run("--ratio 2 --using bits --curve 2")
    assert "original: 0.0000" in printed and "-0.0000" not in printed


def test_a_converted_model_can_be_converted_again(run, monkeypatch):
    notes = []
    monkeypatch.setattr(search, "note", notes.append)
    first = run("--ratio 2 --using bits --curve 2 --json")
    second = run("--ratio 4 --using bits --curve 4 --json --ckpt new --out again")
    assert second["loss_before"] == first["loss_before"]
    assert second["kv_bytes_per_token_before"] == 512 >= 4 * second["kv_bytes_per_token_after"]
    assert sum("is replaced" in note and "512 B" in note for note in notes) == 1


@pytest.mark.parametrize("ratio", [1.2, 1.7, 2.1, 3.3, 4])
def test_a_window_mix_meets_the_ratio_at_every_context(ratio):
    model = random_model("window-mix", layers=5)
    budget = int(cache_bytes_per_token(model.config) / ratio)
    made = compressor.Compressor(model, random_ids(2, 17)).make("bits", budget)
    for context in 1, 6, 32:
        assert cache_bytes(made.config, context) <= cache_bytes(model.config, context) / ratio


def test_a_layer_that_caches_nothing_has_no_bits_to_describe():
    made = with_cache_bits(random_model("shared"), [3, 16])
    assert search.describe(made).endswith(", 3 bits")


def test_a_run_from_a_quantised_model_has_its_own_name_and_size(run, capsys):
    made = with_cache_bits(random_model("mha"), 4)
    checkpoint.save("bits/last.ckpt", made, Tokenizer.for_bytes())
    settings = "init=bits data.path=text.txt train.steps=2 train.batch_size=4 wandb.mode=disabled"
    summary = api.train([*settings.split(), "out=trained"])
    assert "-bits" in summary["head_config"]
    assert summary["kv_bytes_per_token"] == made.new_cache(1, 1).nbytes
    assert "in its quantised format" in capsys.readouterr().out


@pytest.mark.parametrize("count", [2, 5, 10, 11])
def test_the_choice_is_made_on_windows_that_were_not_calibrated_on(count):
    windows = random_ids(count, 9)
    made = search.Search(random_model(), Tokenizer.for_bytes(), windows, 2, ["bits"])
    assert len(made.choice) and len(made.fit) >= len(made.choice)
    assert sorted(torch.cat([made.compressor.windows, made.choice]).tolist()) == sorted(
        windows.tolist()
    )


def test_long_windows_keep_exact_tokens_count_them_and_report_retrieval(run, monkeypatch):
    monkeypatch.setattr(search, "GOOD_KL", 10)
    model = random_model(context=512, layers=1, heads=2, kv_heads=1, head_dim=32)
    checkpoint.save("long/last.ckpt", model, Tokenizer.for_bytes())
    result = run("--ckpt long --ratio 4 --curve 4 --max-tokens 1024 --json")
    made, tokenizer = checkpoint.load("new")
    assert made.config.cache_recent == 16
    assert [each["method"] for each in result["candidates"]] == ["bits"]
    held, per_token = made.new_cache(1).nbytes, result["kv_bytes_per_token_after"]
    assert 512 * (per_token - 1) < held <= 512 * per_token <= model.new_cache(1).nbytes / 2 / 4
    p, q = (m(torch.tensor([tokenizer.encode(HELD_OUT)[:-1]])).softmax(2) for m in (model, made))
    assert result["kl"] == pytest.approx((p * (p / q).log()).sum(2).mean().item(), rel=0.01)
    assert result["facts"] >= 200 and result["retrieval_before"] == result["retrieval_after"] == 0
    assert f"{result['facts']} planted facts: 0.0% to 0.0%" in report.format_change(result)


def test_only_a_large_loss_or_lost_facts_are_warned_of():
    assert report.warning(0.05) is None
    assert report.warning(0.05, lost=9, gained=4) is None
    assert "retrieval has suffered: 12 facts were lost" in report.warning(0.05, lost=12, gained=2)
    assert "2.72 times the perplexity" in report.warning(1.0)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--ratio 1000", "out of reach.*85.33 or less"),
        ("--ratio 9 --using heads", "by heads.* 8 or less"),
        ("--ratio 2 --using heads --ckpt mqa", "does not apply"),
        ("--ratio 2 --using heads --ckpt pruned", "unpruned"),
        ("--ratio 2 --ckpt delta", "nothing to shrink"),
        ("--ratio 2 --text short.txt", "another to choose on"),
    ],
)
def test_a_mistake_is_named_before_any_work(run, monkeypatch, arguments, reason):
    for kind in "mqa", "delta":
        checkpoint.save(f"{kind}/last.ckpt", random_model(kind), Tokenizer.for_bytes())
    pruned = random_model("mha", groups=[[1] * 4] * 2)
    checkpoint.save("pruned/last.ckpt", pruned, Tokenizer.for_bytes())
    Path("short.txt").write_text(TEXT[:40])
    monkeypatch.delattr(search, "Reference")
    with pytest.raises(UserError, match=reason):
        run(arguments)
    assert not Path("new").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"--ratio {ratio}" for ratio in ("1", "0.25", "nan", "inf", "half")),
        "--ratio 2 --kv-heads 2",
        "--ratio 2 --method mean",
        "--ratio 2 --using zip",
        "--kv-heads 2 --using bits",
        "",
    ],
)
def test_flags_that_cannot_work_are_refused(run, arguments):
    with pytest.raises(SystemExit, match="2"):
        run(arguments)

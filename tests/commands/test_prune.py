import json

import pytest
import torch

from headlab import api, checkpoint, sample
from headlab.commands import evaluate, prune
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.heads import head_names, remove_heads
from headlab.tools.evaluation import mean_loss
from tests.helpers import random_model, run_main

TEXT = "".join(f"{n} squared is {n * n}. " for n in range(400))
HELD_OUT = "Words that the scoring never saw. " * 3


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)
    (tmp_path / "eval.txt").write_text(HELD_OUT)

    def command(model, arguments, texts="--text text.txt --eval-text eval.txt --max-tokens 256"):
        checkpoint.save("model/last.ckpt", model, Tokenizer.for_bytes())
        argv = f"--ckpt model --out pruned --rounds 2 {texts} {arguments}".split()
        printed = run_main(prune, monkeypatch, capsys, *argv)
        return json.loads(printed) if "--json" in arguments else printed

    return command


@pytest.mark.parametrize(
    ("kind", "method"), [("gqa", "importance"), ("mla", "gates --steps 8"), ("mha", "random")]
)
def test_the_figures_describe_the_saved_model(run, tmp_path, kind, method):
    model = random_model(kind)
    result = run(model, f"--json --fraction 0.25 --method {method}")
    pruned, _ = checkpoint.load("pruned")
    assert (result["heads_before"], result["heads_after"], len(head_names(pruned))) == (16, 12, 12)
    for key, measured in [("loss_before", model), ("loss_after", pruned)]:
        assert result[key] == pytest.approx(mean_loss(measured, list(HELD_OUT.encode()), 32))
    last = result["curve"][-1]
    assert [point["removed"] for point in result["curve"]] == [0, 2, 4]
    assert last["params"] == sum(parameter.numel() for parameter in pruned.parameters())
    assert last["kv_elements_per_token"] == pruned.new_cache(1, 1).nbytes // 4
    assert len({last["loss"], *last["random_losses"]}) == 6
    cut = remove_heads(model, [(head["layer"], head["head"]) for head in result["removed"]])
    same = all(map(torch.equal, cut.parameters(), pruned.parameters()))
    assert same != result["weights_trained"] == method.startswith("gates")
    assert (tmp_path / "pruned/pruning.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("idle", "expected"),
    [([0, 1, 2, 4], "No cache is saved"), ([0, 1, 2, 3], "saves 25% of the cache")],
)
def test_the_report_claims_cache_only_for_a_whole_group(run, idle, expected):
    model = random_model("gqa")
    with torch.no_grad():
        model.attentions[0].out.weight.view(32, 8, 8)[:, idle] = 0
    assert expected in run(model, "--fraction 0.25 --random-draws 0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--fraction 20", "between 0 and 1"),
        ("--fraction nan", "between 0 and 1"),
        ("--fraction 0.01", "none of them"),
        ("--steps 5", "belong to --method gates"),
        ("--method gates --lr -1", "0 or more"),
        ("--random-draws -1", "0 to 1,000"),
        ("--random-draws 1000000000", "0 to 1,000"),
        ("--out model", "already exists"),
    ],
)
def test_mistakes_are_refused_and_nothing_is_written(run, tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        run(random_model(), arguments)
    assert not (tmp_path / "pruned").exists()


def test_text_and_sound_weights_are_required(run):
    model = random_model()
    with pytest.raises(UserError, match="needs --text"):
        run(model, "", texts="--eval-text eval.txt")
    model.norm.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="NaN"):
        run(model, "")


@pytest.mark.parametrize("kind", ["gqa", "mla"])
def test_a_model_with_an_empty_layer_samples_evaluates_and_trains_on(
    run, kind, monkeypatch, capsys
):
    model = remove_heads(random_model(kind), [(0, head) for head in range(8)])
    run(model, "--fraction 0.4 --random-draws 0")

    def headlab(command, arguments):
        return json.loads(run_main(command, monkeypatch, capsys, "--json", *arguments.split()))

    (made,) = headlab(sample, "--ckpt pruned --prompt 1 --max-new-tokens 5")["samples"]
    assert len(made["token_ids"]) == 5
    overrides = "init=pruned data.path=text.txt out=tuned train.steps=20 wandb.mode=disabled"
    api.train(overrides.split())
    pruned, tuned = checkpoint.load("pruned")[0], checkpoint.load("tuned")[0]
    assert head_names(tuned) == head_names(pruned)
    loss = headlab(evaluate, "--ckpt tuned --text text.txt")["loss"]
    assert loss < mean_loss(pruned, list(TEXT.encode()), 32)

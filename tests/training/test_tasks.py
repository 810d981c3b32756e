"""The synthetic tasks, through the ordinary loop."""

import json

import pytest
import torch

from headlab import api, checkpoint
from headlab.training.batches import load_task
from tests.helpers import wandb_records
from tests.training.support import (
    assert_same_weights,
    planned,
    refusal,
    run_script,
    summary,
    train,
)

RECALL = ["data=recall", "model.context=20", "model.width=32", "heads=2", "train.steps=60"]
RECALL += ["train.batch_size=16", "wandb.mode=disabled"]


@pytest.fixture(scope="module")
def recall(tmp_path_factory):
    out = tmp_path_factory.mktemp("recall")
    train(*RECALL, f"out={out}")
    return out


def test_accuracy_and_loss_count_the_answers_alone(recall, reference):
    model, result = checkpoint.load(recall)[0], summary(recall)
    right, losses = {"4": [], "6": []}, []
    with torch.no_grad():
        for inputs, targets in load_task(planned(*RECALL)[0]).test:
            pairs = len(inputs) // 3
            logits = model(torch.tensor([inputs]))[0, -pairs:]
            answers = torch.tensor(targets[-pairs:])
            right[str(pairs)] += (logits.argmax(1) == answers).tolist()
            losses += torch.nn.functional.cross_entropy(logits, answers, reduction="none").tolist()
    shares = {pairs: sum(found) / len(found) for pairs, found in right.items()}
    assert result["accuracy"] == pytest.approx(shares, abs=0.003) and min(shares.values()) > 0
    assert result["val_loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)
    assert result["capacity"] == 0
    assert result.keys() == summary(reference).keys() | {"accuracy", "capacity"}


def test_a_task_resumes_exactly_and_only_as_itself(recall, tmp_path, capsys):
    train(*RECALL, "train.stop_after=5", "out=run")
    assert "the data has changed" in refusal(train, "resume=run", "data.key_tokens=2")
    assert "the data has changed" in refusal(train, "resume=run", "data=python")
    train("resume=run")
    assert_same_weights(tmp_path / "run", recall)
    assert summary(tmp_path / "run")["accuracy"] == summary(recall)["accuracy"]
    assert "Capacity: 0 pairs" in capsys.readouterr().out


def test_a_sweep_tests_all_seeds_and_layouts_on_the_same_examples(recall, tmp_path):
    train("-m", *RECALL, "data=recall,swaps", "attn=delta", "seed=1", "train.steps=2", "out=sweep")
    first, second = map(summary, sorted(tmp_path.glob("sweep/*seed1")))
    assert first["val_hash"] == summary(recall)["val_hash"] != second["val_hash"]
    assert list(second["accuracy"]) == ["4", "6", "8", "12", "16"]


def test_what_is_typed_overrides_the_recipe():
    (usual,), (typed,) = (
        planned("data=recall"),
        planned("model=tiny", "data=recall", "train.steps=7"),
    )
    assert (usual.model.layers, typed.model.layers, typed.train.steps) == (2, 4, 7)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("tokenizer=bytes", "a task has its own tokens"),
        ("data.hub=a/b", "data.task and data.hub exclude each other"),
        ("data.task=swaps", "data=recall or data=swaps"),
        ("data.key_tokens=0", "from 1 to 8"),
        ("data.items=4", "data.items for data=swaps"),
        ("init=other", "Leave out init="),
    ],
)
def test_refusals(setting, message):
    assert message in refusal(train, *RECALL, setting)


@pytest.mark.slow
def test_the_default_recipe_learns_recall_and_says_so(tmp_path, capsys):
    result = api.train(["data=recall", "wandb.mode=offline", "out=run"])
    assert result["accuracy"]["32"] > 0.95 and result["capacity"] == 32
    records = wandb_records(next(tmp_path.glob("run/wandb/offline-run-*")))
    rows = [record["history"]["item"] for record in records if record["type"] == "history"]
    assert rows[-1]["val/accuracy_32"] == result["accuracy"]["32"]
    capsys.readouterr()
    flags = ["--prompt", "a1b2c3d4b", "--max-new-tokens", 1, "--temperature", 0, "--json"]
    run_script("sample.py", "--ckpt", "run", *flags)
    assert json.loads(capsys.readouterr().out)["samples"][0]["text"] == "2"


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_match_one(recall, forked, tmp_path, strategy):
    train(*RECALL, "trainer.devices=2", f"trainer.strategy={strategy}", "out=run")
    one, two = summary(recall), summary(tmp_path / "run")
    assert two["val_loss"] == pytest.approx(one["val_loss"], abs=1e-3)
    assert two["accuracy"] == pytest.approx(one["accuracy"], abs=0.01)

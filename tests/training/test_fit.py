import math
import re
import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

from headlab import checkpoint
from headlab.model import GPT
from headlab.training.module import LanguageModel
from headlab.training.shape import head_config
from tests.training.support import column, planned, refusal, saved, summary, train, write_text


def test_a_run_learns_and_leaves_a_whole_folder(small, tmp_path, capsys):
    train(*small)
    (folder,) = (tmp_path / "runs").iterdir()
    assert re.fullmatch(r"\d{8}-\d{6}\.\d{3}-gqa-h8-kv2", folder.name)
    names = {"config.yaml", "metrics.csv", "summary.json", "last.ckpt", "best.ckpt"}
    assert names <= {file.name for file in folder.iterdir()}
    result, printed = summary(folder), capsys.readouterr().out
    assert result["val_loss"] < column(folder, "train/loss")[0][1] - 1
    assert (result["steps"], result["tokens"], result["kv_elements_per_token"]) == (20, 2560, 32)
    assert f"Validation loss {result['val_loss']:.4f}" in printed
    assert printed.endswith(f"sample.py --ckpt runs/{folder.name}\n")


@pytest.mark.parametrize("limit", [64, 10**6])
def test_the_final_loss_is_over_the_whole_validation_split(small, tmp_path, limit):
    text = write_text(tmp_path / "text.txt").read_bytes()
    train(
        *small,
        "data.path=text.txt",
        "train.label_smoothing=0.3",
        f"train.eval_tokens={limit}",
        "out=run",
    )
    model, tokenizer = checkpoint.load("run")
    ids = torch.tensor(tokenizer.encode(text[int(0.9 * len(text)) :].decode()))
    logits = torch.cat([model(window[None])[0] for window in ids[:-1].split(16)])
    expected, result = F.cross_entropy(logits, ids[1:]).item(), summary(tmp_path / "run")
    assert result["val_loss"] == pytest.approx(expected, abs=1e-5)
    assert result["val_bpb"] == pytest.approx(expected / math.log(2), abs=1e-5)


@pytest.mark.parametrize(
    "setting",
    ["train.micro_batch_size=4", "train.micro_batch_size=3", "train.activation_checkpointing=true"],
)
def test_saving_memory_changes_no_result(small, reference, tmp_path, setting):
    train(*small, setting, "out=run")
    for name in ("train/loss", "train/grad_norm"):
        assert dict(column(tmp_path / "run", name)) == pytest.approx(
            dict(column(reference, name)), abs=1e-3
        )


def test_the_logged_loss_is_unsmoothed_and_the_norm_unclipped(small, reference, tmp_path):
    train(*small, "train.label_smoothing=0.5", "out=smooth")
    train(*small, "train.clip=1e-12", "out=clipped")
    assert column(tmp_path / "smooth", "train/loss")[0] == column(reference, "train/loss")[0]
    assert (
        column(tmp_path / "smooth", "train/grad_norm")[0] != column(reference, "train/grad_norm")[0]
    )
    assert (
        column(tmp_path / "clipped", "train/grad_norm")[0]
        == column(reference, "train/grad_norm")[0]
    )
    assert summary(tmp_path / "clipped")["val_loss"] > summary(reference)["val_loss"] + 0.5


def test_intervals_count_optimizer_steps(small, tmp_path):
    (tmp_path / "short.txt").write_text("abcdefghij" * 43)  # three batches
    schedule = "train.micro_batch_size=2", "train.eval_every=5", "train.steps=12"
    train(*small, "data.path=short.txt", *schedule, "out=run")
    assert [step for step, _ in column(tmp_path / "run", "val/loss")] == [5, 10, 12]
    assert saved(tmp_path / "run")["training"]["progress"]["step"] == 12


def test_validation_is_free_of_dropout(small, tmp_path):
    train(*small, "model.dropout=0.5", "train.lr=0", "train.eval_every=10", "out=run")
    (_, first), (_, second) = column(tmp_path / "run", "val/loss")
    assert first == second


def at_third_step(monkeypatch, change):
    original = LanguageModel.on_train_batch_start

    def hook(self, *args):
        if self.global_step == 2:
            change(self)
        return original(self, *args)

    monkeypatch.setattr(LanguageModel, "on_train_batch_start", hook)


def test_a_nan_names_its_step_and_the_last_good_checkpoint_stands(small, tmp_path, monkeypatch):
    at_third_step(monkeypatch, lambda module: module.model.norm.weight.data.fill_(math.nan))
    assert "nan at step 3" in refusal(train, *small, "train.save_every=1", "out=run")
    contents = saved(tmp_path / "run")
    assert contents["training"]["progress"]["step"] == 2
    assert all(weight.isfinite().all() for weight in contents["weights"].values())
    assert summary(tmp_path / "run")["status"] == "failed"


def test_running_out_of_memory_names_the_setting(small, monkeypatch):
    def exhaust(module):
        raise torch.OutOfMemoryError("CUDA out of memory")

    at_third_step(monkeypatch, exhaust)
    assert "train.micro_batch_size=4" in refusal(train, *small)


def test_a_step_reads_from_its_device_once(small, monkeypatch):
    reads = []

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function in (
                torch.ops.aten._local_scalar_dense.default,
                torch.ops.aten.nonzero.default,
            ):
                reads.append(function)
            return function(*args, **(kwargs or {}))

    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append("tolist") or tolist(x))
    counts = []
    for steps in (2, 7):
        with Reads():
            train("-m", *small, "train.micro_batch_size=2", f"train.steps={steps}")
        counts.append(len(reads))
        reads.clear()
    assert counts[1] - counts[0] == 5


@pytest.mark.parametrize(
    "settings",
    ["attn=mla", "model.block=gpt2 model.tie_embeddings=true", "experiment=vaswani", "heads=1"],
)
def test_other_recipes_learn(small, tmp_path, settings):
    train(*small, *settings.split(), "out=run")
    assert (
        summary(tmp_path / "run")["val_loss"] < column(tmp_path / "run", "train/loss")[0][1] - 0.5
    )


def test_bf16_stays_near_fp32(small, reference, tmp_path):
    train(*small, "trainer.precision=bf16", "out=run")
    gap = summary(tmp_path / "run")["val_loss"] - summary(reference)["val_loss"]
    assert 0 < abs(gap) < 0.05


def test_init_takes_weights_shape_and_a_gentler_recipe(small, reference, tmp_path):
    train(small[-1], f"init={reference}", "train.steps=3", "wandb.mode=disabled", "out=run")
    assert column(tmp_path / "run", "train/loss")[0][1] < summary(reference)["val_loss"] + 0.3
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (config["optimizer"]["kind"], config["model"]["width"]) == ("adamw", 32)
    assert summary(tmp_path / "run")["data_hash"] == summary(reference)["data_hash"]
    assert "heads=8, not 4" in refusal(train, f"init={reference}", "heads=4")
    assert "keeps its tokenizer" in refusal(train, f"init={reference}", "tokenizer=bpe")


def test_a_pruned_model_trains_on(small, reference, tmp_path):
    model, tokenizer = checkpoint.load(reference)
    config = type(model.config)(**vars(model.config) | {"groups": ((), (3, 1))})
    checkpoint.save("pruned/last.ckpt", GPT(config), tokenizer)
    train(*small, "init=pruned", "optimizer=muon", "train.lr=0.02", "out=run")
    assert summary(tmp_path / "run")["val_loss"] < 4.5
    assert summary(tmp_path / "run")["head_config"].startswith("gqa-h8-kv2-pruned12-")
    assert checkpoint.load("run")[0].config.groups == ((), (3, 1))
    (settings,) = planned("init=pruned")
    other = replace(config, groups=((2,), (2,)))
    assert head_config(settings, other) != head_config(settings, config)


@pytest.mark.slow
def test_a_compiled_run_matches_and_loads_eagerly(small, reference, tmp_path):
    train(*small, "compile=true", "out=run")
    assert summary(tmp_path / "run")["val_loss"] == pytest.approx(
        summary(reference)["val_loss"], abs=1e-3
    )
    assert checkpoint.load("run")[0].state_dict().keys() == saved(reference)["weights"].keys()


def test_a_failed_run_of_a_sweep_frees_its_model(small, monkeypatch):
    models, earlier_alive = [], []

    def exhaust(module):
        earlier_alive.extend(model() is not None for model in models)
        models.append(weakref.ref(module.model))
        raise torch.OutOfMemoryError("CUDA out of memory")

    at_third_step(monkeypatch, exhaust)
    assert "2 of 2 runs" in refusal(train, "-m", *small, "seed=0,1")
    assert earlier_alive == [False]


@pytest.mark.parametrize(
    ("kind", "loss", "squares"),
    [
        ("mha", 0.70200, 677.519),
        ("gqa", 0.71319, 662.497),
        ("mqa", 0.70721, 675.499),
        ("mla", 0.72330, 729.795),
    ],
)
def test_the_four_kinds_train_as_they_were_released(small, tmp_path, kind, loss, squares):
    """Recorded at deef4d0. The tolerance is for another CPU's rounding."""
    train(*small, f"attn={kind}", "out=run")
    assert summary(tmp_path / "run")["val_loss"] == pytest.approx(loss, abs=2e-4)
    weights = saved(tmp_path / "run")["weights"].values()
    assert sum(w.double().square().sum().item() for w in weights) == pytest.approx(
        squares, rel=1e-4
    )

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
from headlab.data import Corpus
from headlab.model import GPT, GroupedAttention
from headlab.training.module import LanguageModel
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
    train(*small, "data.path=short.txt", "data.allow_overlap=true", *schedule, "out=run")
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
    assert "muon, adamw" in refusal(train, f"init={reference}", "optimizer.kind=x", "train.steps=1")
    assert "keeps its tokenizer" in refusal(train, f"init={reference}", "tokenizer=bpe")


def test_a_pruned_model_trains_on(small, reference, tmp_path):
    model, tokenizer = checkpoint.load(reference)
    config = type(model.config)(**vars(model.config) | {"groups": ((), (3, 1))})
    checkpoint.save("pruned/last.ckpt", GPT(config), tokenizer)
    train(*small, "init=pruned", "optimizer=muon", "train.lr=0.02", "out=run")
    assert summary(tmp_path / "run")["val_loss"] < 4.5
    assert summary(tmp_path / "run")["head_config"].startswith("gqa-h8-kv2-pruned12-")
    assert checkpoint.load("run")[0].config.groups == ((), (3, 1))
    assert replace(config, groups=((2,), (2,))).name != summary(tmp_path / "run")["head_config"]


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


def test_the_summary_has_the_loss_before_training(small, reference, tmp_path):
    assert summary(reference)["initial_loss"] == pytest.approx(math.log(257), abs=0.1)
    train(*small, "train.stop_after=2", "out=run")
    train("resume=run", "train.stop_after=3")
    assert summary(tmp_path / "run")["initial_loss"] == summary(reference)["initial_loss"]


def test_init_on_a_short_text_makes_three_passes_and_loads_once(
    small, reference, tmp_path, monkeypatch, capsys
):
    loads, unpack = [], checkpoint.unpack
    monkeypatch.setattr(checkpoint, "unpack", lambda *a: loads.append(a[1].parent) or unpack(*a))
    text = write_text(tmp_path / "short.txt", words=400, seed=5)
    train(f"init={reference}", f"data.path={text}", "wandb.mode=disabled", "out=run")
    result = summary(tmp_path / "run")
    assert loads.count(reference) == 1
    assert 3 <= result["passes"] < 3.2 and result["steps"] >= 30
    assert f"from {result['initial_loss']:.4f} before training" in capsys.readouterr().out
    train(f"init={reference}", small[-1], "wandb.mode=disabled", "train.steps=1", "out=same")
    before = summary(tmp_path / "same")["initial_loss"]
    assert before == pytest.approx(summary(reference)["val_loss"], abs=1e-6)
    (long,) = planned(f"init={reference}", f"data.path={write_text(text, words=20_000)}")
    assert (long.train.steps, long.train.batch_size) == (600, 16)


def test_only_the_targets_that_count_make_the_loss(small, tmp_path, monkeypatch):
    batches, train_batch = [], Corpus.train_batch

    def masked(*arguments):
        inputs, targets = train_batch(*arguments)
        targets[:5, :13] = -1  # unevenly, over the micro-batches
        batches.append((torch.tensor(inputs), torch.tensor(targets)))
        return inputs, targets

    monkeypatch.setattr(Corpus, "train_batch", masked)
    train(*small, "train.steps=1", "train.lr=0", "train.micro_batch_size=4", "out=run")
    (inputs, targets), model = batches[0], checkpoint.load("run")[0]
    loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), ignore_index=-1)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert column(tmp_path / "run", "train/loss") == [(1, pytest.approx(loss.item()))]
    assert column(tmp_path / "run", "train/grad_norm") == [(1, pytest.approx(norm.item(), 1e-4))]


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_a_model_that_sees_the_future_is_refused_before_it_trains(
    small, tmp_path, monkeypatch, flags
):
    mix = GroupedAttention.mix
    monkeypatch.setattr(GroupedAttention, "mix", lambda self, x, *a: mix(self, x.flip(1), *a))
    assert "sees the future" in refusal(train, *flags, *small, "out=run")
    assert not list(tmp_path.iterdir())


def test_unused_weights_are_named_and_not_matched(small, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HEADLAB_CC", "none")  # the patch below would switch the kernels off too
    words = *small, "train.steps=1", "match=params"
    train(*words, "out=plain")
    build = GroupedAttention.__init__

    def with_spare(self, config, layer):
        build(self, config, layer)
        if config.kv_heads == 2:
            self.spare = torch.nn.Linear(32, 32)

    monkeypatch.setattr(GroupedAttention, "__init__", with_spare)
    train(*words, "out=spare")
    assert "blocks.1.attn.spare.weight" in capsys.readouterr().out
    plain, spare = (summary(tmp_path / name) for name in ("plain", "spare"))
    assert (spare["params"], spare["val_loss"]) == (plain["params"], plain["val_loss"])


def test_an_overflow_of_fp16_in_validation_is_named(small, monkeypatch):
    def overflow(module):
        module.job = replace(
            module.job, hardware=replace(module.job.hardware, precision="16-mixed")
        )
        module.model.norm.weight.data.fill_(math.inf)

    monkeypatch.setattr(LanguageModel, "on_validation_epoch_start", overflow)
    message = refusal(train, *small, "train.steps=1")
    assert "validation loss" in message and "overflows fp16" in message and "bf16" in message


def test_only_a_line_feed_starts_a_line_of_the_closing_sample(small, monkeypatch, capsys):
    monkeypatch.setattr("headlab.training.record.short_sample", lambda job: "a\rb\x1dc\n\nd")
    train(*small, "train.steps=1")
    assert "\n  | a\\rb\\x1dc\n  | \n  | d\n\nNext: " in capsys.readouterr().out

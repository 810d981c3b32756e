"""The layouts, and kinds that live only in tests/kinds.py, go through training."""

import json

import pytest
import yaml

from tests.helpers import OWN_KINDS, ROOT, python
from tests.training.support import (
    assert_same_course,
    assert_same_weights,
    planned_jobs,
    refusal,
    summary,
    train,
)

PLUGINS = {"HEADLAB_PLUGINS": f"{ROOT}/tests/kinds.py,{ROOT}/examples/custom_attention.py"}


LAYOUTS = ["gqa-window5-full_every2", "mha-window3-share2-qk_norm-gate", "delta+mla"]
LAYOUTS += ["delta-negative+gqa-conv4-sink-nope", "mla-window5-share2-qk_norm-gate-conv2-sink"]


@pytest.mark.parametrize("layout", [*OWN_KINDS, *LAYOUTS])
def test_a_layout_learns_and_resumes_bit_for_bit(small, tmp_path, layout):
    train(*small, f"layout={layout}", "out=whole")
    train(*small, f"layout={layout}", "out=broken", "train.stop_after=7")
    train("resume=broken")
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")
    assert summary(tmp_path / "whole")["val_loss"] < 4.7


def test_options_reach_the_name_the_folder_and_init(small, tmp_path):
    train(*small, "attn=alternate", "attn.window=3", "train.stop_after=2", "out=run")
    assert "attn.window=3, not 4" in refusal(train, "resume=run", "attn.window=4")
    train(small[-1], "init=run", "train.steps=1", "wandb.mode=disabled", "out=next")
    for folder in (tmp_path / "run", tmp_path / "next"):
        assert summary(folder)["head_config"] == "alternate-h8-kv2-window3"
        assert summary(folder)["kv_cache_bytes"] == 2 * 16 * (3 + 16)
        assert yaml.safe_load((folder / "config.yaml").read_text())["attn"]["window"] == 3


@pytest.mark.parametrize(
    ("overrides", "cure"),
    [
        ("attn=alternate attn.widow=3", "no setting attn.widow. It takes"),
        ("attn=alternate attn.window=wide", "window must be a whole number, not 'wide'"),
        ("attn=example attn.window=0", "1 or more"),
        ("attn=gqa attn.decay=0.5", "no setting attn.decay"),
        ("attn=mla attn.negative=true", "negative"),
        ("attn.full_every=2", "needs a window"),
        ("attn=delta attn.full_every=9", "would leave out its last"),
        ("attn=mine", "HEADLAB_PLUGINS"),
        ("layout=mine-h4", "HEADLAB_PLUGINS"),
        ("layout=gqa-kv2-wide", "unknown part, 'wide'"),
        ("layout=gqa-kv2 kv_heads=4", "kv_heads=2, not 4"),
        ("layout=gqa-h8-kv2-pruned12-0a1b2c3d", "init="),
    ],
)
def test_mistakes_in_options_are_named(overrides, cure):
    assert cure in refusal(train, "train.steps=1", *overrides.split())


@pytest.mark.parametrize(
    "overrides",
    [
        "attn=mha heads=7 head_dim=16",
        "attn=mla attn.latent_dim=24",
        "attn=recurrent attn.decay=1e-05",
        "attn=mqa attn.window=64 attn.full_every=2 attn.gate=true",
        "attn=delta attn.full_every=4 attn.qk_norm=true attn.key_dim=8",
        "attn=alternate attn.window=9 kv_heads=4",
        "layout=3xdelta+mla",
    ],
)
def test_a_name_can_be_typed_back(overrides):
    (job,) = planned_jobs(*overrides.split(), "out=run")
    (again,) = planned_jobs(f"layout={job.config.name}", "out=run")
    assert (again.settings, again.config) == (job.settings, job.config)


def test_layouts_replace_a_studys_shapes_and_keep_its_seeds():
    jobs = planned_jobs("study=heads", "layout=gqa-kv4,mla,recurrent")
    names = ["gqa-h8-kv4", "mla-h8", "recurrent-h8-kv2"]
    assert [(job.settings.seed, job.config.name) for job in jobs] == [
        (seed, name) for seed in range(8) for name in names
    ]


@pytest.mark.slow
def test_a_sweep_of_own_kinds_is_compared_and_sampled(small, tmp_path):
    train("-m", *small, "layout=mha,recurrent,alternate-window4", "train.steps=3", "out=sweep")
    compare = "-m", "headlab", "compare", "sweep", "--json"
    groups = json.loads(python(*compare, cwd=tmp_path, env=PLUGINS).stdout)["groups"]
    assert {group["name"]: group["kv_cache_bytes"] / 16 for group in groups} == {
        "mha": 256,
        "alternate-kv2-window4": 2 * 16 * (4 + 16) / 16,
        "recurrent-kv2": 2 * 2 * 8 * 4 * 4 / 16,
    }
    assert all(group["decode_tokens_per_second"] and group["recall"] for group in groups)
    sample = ROOT / "sample.py", "--ckpt", "sweep/recurrent-h8-kv2-seed0", "--json", "--ignore-eot"
    prompts = "--prompt", "the", "--prompt", "a cat sat on the mat and", "--max-new-tokens", 40
    rows = json.loads(python(*sample, *prompts, cwd=tmp_path, env=PLUGINS).stdout)["samples"]
    assert [len(row["token_ids"]) for row in rows] == [40, 40]


@pytest.mark.slow
def test_two_ranks_train_every_layout_as_one_does(small, forked, tmp_path):
    sweep = "-m", *small, f"layout=recurrent,{','.join(LAYOUTS)}", "match=params", "train.steps=4"
    train(*sweep, "out=one")
    one = {run.name: summary(run)["val_loss"] for run in tmp_path.glob("one/*-seed0")}
    for strategy in "ddp", "fsdp":
        ranks = "trainer.devices=2", f"trainer.strategy={strategy}"
        train(*sweep, *ranks, "train.activation_checkpointing=true", f"out={strategy}")
        two = {run.name: summary(run)["val_loss"] for run in tmp_path.glob(f"{strategy}/*-seed0")}
        assert len(one) == 6 and two == pytest.approx(one, abs=2e-3)
        for name in one:
            assert_same_course(tmp_path / strategy / name, tmp_path / "one" / name)


def test_patterns_can_be_swept_and_repeated(small, tmp_path):
    command = "-m", *small, "model.layers=4", "layout=3xdelta+mla,mqa+mla", "train.steps=2", "out=s"
    train(*command, "train.stop_after=1")
    assert "layout=3xdelta-h8+mla" in refusal(train, "resume=s/3xdelta-h8+mla-seed0", "layout=mla")
    train(*command)
    results = [summary(run) for run in sorted(tmp_path.glob("s/*seed0"))]
    assert [(r["attn"], r["status"]) for r in results] == [
        ("delta+mla", "finished"),
        ("mqa+mla", "finished"),
    ]

import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, strategies as st
from omegaconf import OmegaConf

from headlab.launch.overrides import quote
from headlab.model import cache_elements_per_token, count_parameters
from headlab.training.hardware import find_cluster
from tests.helpers import ROOT
from tests.training.support import (
    assert_same_weights,
    planned,
    planned_jobs,
    refusal,
    summary,
    train,
    write_text,
)

CHOICES = sorted(f"{file.parent.name}={file.stem}" for file in ROOT.glob("conf/*/*.yaml"))


@pytest.mark.parametrize("choice", CHOICES)
def test_every_choice_composes(choice):
    assert all(count_parameters(job.model_config(1024)) > 0 for job in planned(choice, "seed=0"))


def test_the_gpt2_preset_has_gpt2s_size():
    (job,) = planned("model=gpt2", "attn=mha", "heads=12", "tokenizer=gpt2")
    assert count_parameters(job.model_config(50257)) == 124_439_808


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ("", "gqa-h8-kv2"),
        ("attn=mqa heads=1", "mha-h1-kv1"),
        ("attn=gqa kv_heads=1", "mqa-h8-kv1"),
        ("attn=mha heads=7 head_dim=16", "mha-h7-kv7-d16"),
        ("attn=mla", "mla-h8"),
        ("attn=mla attn.latent_dim=24", "mla-h8-c24-r8"),
    ],
)
def test_head_configurations_are_named(overrides, name):
    assert [job.config.name for job in planned_jobs(*overrides.split())] == [name]


def test_the_kv_study_has_equal_parameters_and_mla_has_gqas_cache():
    jobs = planned("study=kv", "seed=4", "model=small")
    configs = {job.attn["kind"]: job.model_config(1024) for job in jobs}
    assert [(job.seed, job.model.width) for job in jobs] == [(4, 512)] * 4
    assert cache_elements_per_token(configs["mla"]) == cache_elements_per_token(configs["gqa"])
    counts = [count_parameters(config) for config in configs.values()]
    assert max(counts) < 1.005 * min(counts)


@pytest.mark.parametrize(
    ("overrides", "cure"),
    [
        ("heads=7", "[1, 2, 4, 8, 16, 32, 64]"),
        ("kv_heads=3", "[1, 2, 4, 8]"),
        ("attn=mqa kv_heads=2", "attn=gqa"),
        ("attn=mla kv_heads=2", "Leave kv_heads out"),
        ("attn.latent_dim=8", "an option of mla"),
        ("head=4", "Did you mean heads"),
        ("lr=0.1", "train.lr"),
        ("+train.stpes=3", "train.steps"),
        ("wandb.project=a/b", "none of"),
        ("match=params model.mlp_width=64", "match=none"),
        ("optimizer=adamw optimizer.momentum=0.5", "optimizer=muon"),
        ("heads=abc", "abc"),
        ("heads=0", "1 or more"),
        ("model.width=1000000", "at most 131,072"),
        ("model.width=65536", "would take"),
        ("model.layers=100000", "at most 4,096"),
        ("heads=1000000007 head_dim=2", "at most 4,096"),
        ("train.lr=1e39", "at most 1e+30"),
        ("seed=9223372036854775808", "at most 9,223,372,036,854,775,807"),
        ("-m seed=range(10000000000)", "1,000 runs"),
        ("train.micro_batch_size=many", "auto or a count"),
        ("optimizer.lr=0.1", "Did you mean train.lr?"),
        ("model.heads=4", "Did you mean heads?"),
        ("ckpt_path=a", "Did you mean resume?"),
        ("train.lr=nan", "0 or more"),
        ("attn=gqq", "mha, mla, mqa"),
        ("attn=null", "mha, mla, mqa"),
        ("model=124", "gpt2, micro, small, tiny"),
        ("attn=mha,gqa", "add -m"),
        ("data.path=nowhere.txt", "nowhere.txt"),
        ("data.path=~nowhere/a.txt", "~nowhere/a.txt cannot be read"),
        ("-m data.path=~nowhere/a.txt", "~nowhere/a.txt cannot be read"),
        ("init=~nowhere/a.ckpt", "does not exist"),
        ("-cd ~nowhere", "is not a folder"),
        ("init=nowhere.ckpt", "does not exist"),
        ("resume=nowhere", "no run"),
        ("trainer.num_nodes=2", "torchrun"),
        ("trainer.devices=3 train.batch_size=2", "train.batch_size=3"),
        ("trainer.accelerator=cpu trainer.precision=16", "bf16-mixed"),
        ("-m heads=8,7", "heads=7"),
        ("-m heads=8,4 data.path=nowhere.txt", "nowhere.txt"),
        pytest.param(
            "trainer.accelerator=cuda",
            "Use trainer.accelerator=",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU"),
        ),
    ],
)
def test_impossible_settings_are_refused_and_leave_nothing(overrides, cure):
    assert cure in refusal(train, "train.steps=1", *overrides.split())
    assert not list(Path().iterdir())


def test_a_run_is_never_overwritten(small, reference):
    before = {file: file.read_bytes() for file in reference.iterdir() if file.is_file()}
    assert "already holds a run" in refusal(train, *small, f"out={reference}")
    assert "already holds a run" in refusal(train, "-m", *small, "seed=0,1", f"out={reference}")
    assert {file: file.read_bytes() for file in reference.iterdir() if file.is_file()} == before


def test_a_single_run_is_kept_out_of_a_sweeps_folder(small):
    command = *small, "train.steps=1", "out=sweep"
    train("-m", *command)
    assert "holds a sweep. Add -m" in refusal(train, *command)
    train("-m", *command)


@given(st.text("ab\\${}'\" ,=#é(", min_size=1))
def test_quoted_text_comes_through_hydra_unchanged(text):
    (override,) = OverridesParser.create().parse_overrides([f"out={quote(text)}"])
    assert OmegaConf.create({"out": override.value()}).out == text


@pytest.mark.parametrize("name", ["café (1)", "2024_01", "a,b [c] & #d=e", "it's ${x}"])
def test_paths_work_as_typed(small, tmp_path, monkeypatch, capsys, name):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    text = write_text(tmp_path / "home" / f"{name}.txt")
    common = [*small, f"data.path=~/{name}.txt", "train.steps=2"]
    train(*common, f"out={name}", "train.stop_after=1")
    train(*shlex.split(capsys.readouterr().out.splitlines()[-1])[2:])  # the printed resume command
    assert summary(tmp_path / name)["steps"] == 2
    assert yaml.safe_load((tmp_path / name / "config.yaml").read_bytes())["data"]["path"] == str(
        text
    )
    shutil.move(name, f"{name}0")
    train("-m", *common, f"init={name}0", "seed=3", f"out={name}")
    assert summary(tmp_path / name / "gqa-h8-kv2-seed3")["status"] == "finished"


def test_a_slurm_batch_script_is_one_process_and_srun_needs_tasks_per_node(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert find_cluster() is None
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert "--ntasks-per-node" in refusal(train)


def test_cfg_lists_a_sweeps_runs_and_shows_one_runs_settings(capsys):
    train("-m", "attn=mha,mqa", "heads=4", "--cfg", "job")
    assert capsys.readouterr().out == "attn=mha heads=4\nattn=mqa heads=4\n"
    train("heads=4", "out=a (1)", "--cfg", "job")
    assert yaml.safe_load(capsys.readouterr().out)["out"] == "a (1)"
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "text",
    [
        "attn: mqa\ntrain: {steps: 2, lr: 1e-3}\nout: my run\n",
        "defaults: [config, _self_, {override attn: mqa}]\ntrain: {lr: 1e-3}\nout: my run\n",
    ],
)
def test_a_config_file_of_your_own(small, tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    train("-cd", ".", "-cn", "mine", *small, "train.steps=2")
    assert summary(tmp_path / "my run")["attn"] == "mqa"
    assert yaml.safe_load((tmp_path / "my run/config.yaml").read_text())["train"]["lr"] == 1e-3
    assert planned("-cd", ".", "-cn", "mine", "resume=my run")[0].model.width == 32
    (tmp_path / "bare.yaml").write_text("defaults: [_self_]\nheads: 4\n")
    assert "Begin its defaults list" in refusal(train, "-cd", ".", "-cn", "bare")


def test_null_chooses_no_study_and_no_experiment(small, reference):
    assert planned("study=null", "experiment=null", "out=a") == planned("out=a")
    jobs = planned("-m", "experiment=null,vaswani")
    assert [job.train.schedule for job in jobs] == ["linear", "inverse_sqrt"]
    train("-cd", reference, "-cn", "config", "out=again")  # a run's own file has study: null
    assert_same_weights(Path("again"), reference)


def test_hydras_run_dir_is_followed(small, tmp_path):
    train(*small, "train.steps=1", "hydra.run.dir=there")
    assert summary(tmp_path / "there")["status"] == "finished"
    assert "Keep out=" in refusal(train, *small, "hydra.run.dir=a", "out=b")


def test_a_link_loop_is_named(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    assert "loop cannot be read (Too many levels" in refusal(train, "data.path=loop")


def test_a_sweep_agents_arguments_are_taken():
    words = "--attn=mqa", "--train.lr=None", "--compile=False", "--optimizer.betas=[0.8, 0.9]"
    (job,) = planned(*words, "--model={'layers': 3, 'block': 'gpt2'}", "--wandb.name=None")
    assert (job.attn["kind"], job.train.lr, job.optimizer.betas) == ("mqa", 0.01, [0.8, 0.9])
    assert (job.model.layers, job.model.block, job.wandb.name) == (3, "gpt2", None)


@pytest.mark.parametrize("start", ["", "defaults: [config, _self_]\n"])
def test_a_config_file_is_read_as_omegaconf_reads_it(tmp_path, start):
    text = "seed: 3\nwandb:\n  name: žluť-${seed}\n  tags: [año, 'a, b']\n"
    (tmp_path / "mine.yml").write_text(start + text, "utf-16")
    for name in "mine", "mine.yml":
        (job,) = planned("-cd", ".", "-cn", name, "seed=5")
        assert (job.wandb.name, job.wandb.tags) == ("žluť-5", ["año", "a, b"])
    (tmp_path / "twice.yaml").write_text(f"{start}model: {{layers: 1}}\nmodel: {{width: 8}}\n")
    assert "duplicate key model" in refusal(train, "-cd", ".", "-cn", "twice")


def test_two_spellings_of_a_layout_are_one_run():
    (job,) = planned_jobs("-m", "attn=gqa,mqa", "kv_heads=1")
    assert (job.settings.attn["kind"], job.folder.path.name) == ("mqa", "mqa-h8-kv1-seed0")


def test_an_escape_in_a_path_never_reaches_the_terminal(small, capsys):
    train(*small, "train.steps=1", "out=a\x1b[2Jb")
    printed = capsys.readouterr().out + refusal(train, *small, "out=a\x1b[2Jb")
    assert "Next:" in printed and "\x1b" not in printed


def test_a_slurm_job_is_requeued_until_it_finishes(small, monkeypatch):
    executors = []

    def executor(**options):
        executors.append(options)
        raise OSError("no cluster")

    monkeypatch.setattr("submitit.AutoExecutor", executor)
    for typed in [], ["hydra.launcher.max_num_timeout=0"]:
        assert "no cluster" in refusal(train, "-m", *small, "hydra/launcher=submitit_slurm", *typed)
    assert [options["slurm_max_num_timeout"] for options in executors] == [1000, 0]

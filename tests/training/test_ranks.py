"""Several processes on the CPU, over gloo on the loopback address."""

import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from headlab import checkpoint
from tests.helpers import ROOT, wandb_records
from tests.training.support import (
    assert_same_course,
    assert_same_weights,
    background,
    column,
    free_port,
    run_script,
    saved,
    summary,
    train,
    wait_for,
)

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def small(small):
    """Ranks wait for each other many times in a step, so they take few, and all are compared."""
    return [*small, "train.steps=5"]


@pytest.fixture(scope="module")
def reference(small, tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    train(*small, f"out={out}")
    return out


def assert_matches(folder, reference):
    assert_same_course(folder, reference)
    for name in ("train/loss", "train/grad_norm"):
        assert column(folder, name)[0] == pytest.approx(column(reference, name)[0], abs=1e-5)
    weights = checkpoint.load(folder)[0].state_dict()
    torch.testing.assert_close(weights, saved(reference)["weights"], atol=5e-3, rtol=0)


def only_run(parent):
    (folder,) = (parent / "runs").iterdir()
    assert len(list(folder.glob("wandb/offline-run-*"))) == 1
    assert summary(folder)["device"].startswith("2 x")
    return folder


def test_two_ranks_run_the_users_train_py_and_match_one(small, reference, tmp_path):
    script = (ROOT / "train.py").read_text()
    edit = "    open(f'rank{trainer.global_rank}', 'w').write(str('transformers' in sys.modules))\n"
    script = script.replace("    return record.summary", f"    import sys\n{edit}")
    (tmp_path / "edited.py").write_text(script)
    run_script(str(tmp_path / "edited.py"), *small, "trainer.devices=2", "wandb.mode=offline")
    assert_matches(only_run(tmp_path), reference)
    # The ranks are fresh processes, so they also show what a run imports.
    assert [(tmp_path / f"rank{rank}").read_text() for rank in range(2)] == ["False"] * 2


@slow
def test_two_sharded_ranks_match_one(small, forked, reference, tmp_path):
    train(*small, "trainer.devices=2", "trainer.strategy=fsdp", "wandb.mode=offline")
    assert_matches(only_run(tmp_path), reference)


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_sweep_on_two_ranks_matches_one(small, forked, tmp_path, strategy):
    sweep = [
        "-m",
        *small,
        "optimizer=adamw",
        "attn=mqa,mla",
        "train.batch_size=7",
        "model.tie_embeddings=true",
    ]
    train(*sweep, "out=one")
    train(
        *sweep,
        "trainer.devices=2",
        f"trainer.strategy={strategy}",
        "train.micro_batch_size=2",
        "out=two",
    )
    for name in ("mqa-h8-kv1-seed0", "mla-h8-seed0"):
        assert_matches(tmp_path / "two" / name, tmp_path / "one" / name)


@slow
def test_a_run_goes_on_with_other_devices(small, forked, reference, tmp_path):
    train(*small, "train.stop_after=2", "out=run")
    train("resume=run", "trainer.devices=2", "trainer.strategy=fsdp", "train.stop_after=3")
    train("resume=run", "trainer.strategy=ddp", "train.stop_after=4")
    train("resume=run", "trainer.devices=1")
    assert_matches(tmp_path / "run", reference)


@slow
def test_two_ranks_resume_bit_for_bit(small, forked, tmp_path):
    settings = [*small, "trainer.devices=2", "model.dropout=0.2", "train.micro_batch_size=2"]
    train(*settings, "out=whole")
    train(*settings, "out=broken", "train.stop_after=3")
    train("resume=broken")
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")


def torchrun_node(node, port):
    flags = "--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"
    return ["-m", "torch.distributed.run", *flags], {}


def slurm_task(task, port):
    env = {
        "NTASKS": 2,
        "NNODES": 2,
        "NTASKS_PER_NODE": 1,
        "PROCID": task,
        "NODEID": task,
        "LOCALID": 0,
    }
    env = {f"SLURM_{name}": str(value) for name, value in env.items()}
    return [], env | {"SLURM_STEP_ID": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


@slow
@pytest.mark.parametrize("launcher", [torchrun_node, slurm_task])
def test_two_nodes_match_one_process(small, reference, tmp_path, launcher):
    port, nodes = free_port(), []
    with ExitStack() as stack:
        for prefix, env in (launcher(node, port) for node in range(2)):
            command = *prefix, ROOT / "train.py", *small, "wandb.mode=offline"
            nodes.append(stack.enter_context(background(*command, cwd=tmp_path, env=env)))
            time.sleep(1.5)  # so that their clocks would name different folders
        for node in nodes:
            output = node.communicate(timeout=200)[0]
            assert node.returncode == 0, output
    assert_matches(only_run(tmp_path), reference)


@slow
@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the ranks through /proc")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_second_rank_ends_the_job(small, tmp_path, number):
    settings = [*small, "trainer.devices=2", "train.steps=100000", "train.save_every=100000"]
    with background(
        ROOT / "train.py", *settings, "train.eval_every=2", "out=run", cwd=tmp_path
    ) as job:
        wait_for(tmp_path / "run/best.ckpt", job)
        ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        ranks = [pid for pid in ranks if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]
        os.kill(int(ranks[1]), number)
        output = job.communicate(timeout=60)[0]
    assert job.returncode != 0
    assert not any(Path(f"/proc/{rank}").exists() for rank in ranks)
    if number == signal.SIGTERM:
        assert "resume=run" in output
        assert (
            saved(tmp_path / "run")["training"]["progress"]["step"]
            == summary(tmp_path / "run")["steps"]
        )
    else:
        assert "rank 1 of run was killed by SIGKILL" in output


@slow
def test_a_sweep_runs_through_submitit(small, reference, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "")
    train("-m", *small, "attn=gqa,mqa", "hydra/launcher=submitit_local", "out=sweep")
    assert_same_weights(tmp_path / "sweep/gqa-h8-kv2-seed0", reference)
    assert summary(tmp_path / "sweep/mqa-h8-kv1-seed0")["status"] == "finished"


@slow
def test_a_quantised_latent_trains_on_two_ranks_as_on_one(small, forked, reference, tmp_path):
    text = next(word for word in small if word.startswith("data.path="))
    flags = "--ratio", 4, "--text", text.partition("=")[2], "--max-tokens", 256, "--out", "small"
    run_script("headlab/__main__.py", "convert", "--ckpt", reference, *flags)
    settings = "init=small", text, "train.steps=3", "train.batch_size=4", "wandb.mode=disabled"
    train(*settings, "out=one")
    train(*settings, "out=two", "trainer.devices=2")
    assert saved(tmp_path / "two")["config"]["cache_bits"]
    one, two = (summary(tmp_path / name)["val_loss"] for name in ("one", "two"))
    assert two == pytest.approx(one, abs=0.01)


@slow
def test_a_study_ends_with_its_comparison_in_one_group(small, tmp_path, capsys):
    train("study=kv", *small, "seed=0,1", "train.steps=2", "wandb.mode=offline", "out=s")
    runs = list(tmp_path.glob("s/*/wandb/offline-run-*"))
    groups = {
        r["run"]["run_group"] for run in runs for r in wandb_records(run) if r["type"] == "run"
    }
    assert (len(runs), groups) == (8 + 1, {"s"})
    assert "baseline" in capsys.readouterr().out
    assert list(tmp_path.glob("s/report/*.html"))


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_compiled_ranks_match_one_eager(small, forked, reference, tmp_path, strategy):
    settings = "trainer.devices=2", f"trainer.strategy={strategy}", "wandb.mode=offline"
    train(*small, *settings, "compile=true")
    assert_matches(only_run(tmp_path), reference)


@slow
def test_fsdp_gathers_in_bf16_and_keeps_fp32_weights(small, forked, reference, tmp_path):
    probe = """
import torch
from headlab.model import GroupedAttention
def mix(self, x, span, state, mix=GroupedAttention.mix):
    if self.training and torch.distributed.is_initialized():
        assert self.qkv.weight.dtype == torch.bfloat16
        assert span.rotation[0].dtype == torch.float32
        open("probed", "w").close()
    return mix(self, x, span, state)
if __name__ != "__main__":
    GroupedAttention.mix = mix
"""
    (tmp_path / "probe.py").write_text(probe + (ROOT / "train.py").read_text())
    sharded = "trainer.devices=2", "trainer.strategy=fsdp", "trainer.precision=bf16"
    run_script(str(tmp_path / "probe.py"), *small, *sharded, "out=run")
    assert (tmp_path / "probed").exists()
    result = summary(tmp_path / "run")
    assert result["val_loss"] == pytest.approx(summary(reference)["val_loss"], abs=0.05)
    assert {w.dtype for w in saved(tmp_path / "run")["weights"].values()} == {torch.float32}

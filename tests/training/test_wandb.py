import json

import pytest

from tests.helpers import ROOT, python, wandb_records
from tests.training.support import assert_same_weights, column, free_port, summary, train


def read_back(folder):
    """(the run's record, its history rows, its exit code)"""
    (run_dir,) = folder.glob("wandb/offline-run-*")
    records = wandb_records(run_dir)
    run, end = (next(r[kind] for r in records if r["type"] == kind) for kind in ("run", "exit"))
    rows = [r["history"]["item"] for r in records if r["type"] == "history"]
    return run, [row for row in rows if "train/loss" in row], end.get("exit_code", 0)


def test_a_sweep_leaves_one_run_for_each_head_configuration(small, tmp_path):
    settings = [*small, "wandb.mode=auto", "attn=mha,gqa,mqa", "heads=8"]
    result = python(ROOT / "train.py", "-m", *settings, cwd=tmp_path)
    (sweep,) = (tmp_path / "runs").iterdir()
    ids = set()
    for name, kv_heads in [("mha-h8-kv8", 8), ("gqa-h8-kv2", 2), ("mqa-h8-kv1", 1)]:
        folder = sweep / f"{name}-seed0"
        run, rows, code = read_back(folder)
        config = run["config"]["update"]
        assert (run["run_group"], run["job_type"], code) == (sweep.name, name, 0)
        assert run["display_name"].startswith(name)
        assert (config["head_config"], config["attn"], config["kv_heads"]) == (
            name,
            name[:3],
            kv_heads,
        )
        for metric in (
            "tokens",
            "train/loss",
            "val/loss",
            "val/bpb",
            "train/lr",
            "train/grad_norm",
        ):
            assert (
                [(r["step"], r[metric]) for r in rows if metric in r]
                == column(folder, metric)
                != []
            )
        assert rows[-1]["val/loss"] == summary(folder)["val_loss"]
        ids.add(run["run_id"])
    assert len(ids) == 3
    assert result.stdout.count("wandb sync") == 1


def test_a_failed_job_keeps_its_own_run_and_fails_the_sweep(small, tmp_path):
    settings = [*small, "wandb.mode=offline", "train.lr=0.01,1e30,0.02", "out=sweep"]
    result = python(ROOT / "train.py", "-m", *settings, cwd=tmp_path, ok=False)
    runs = [read_back(folder) for folder in (tmp_path / "sweep").glob("gqa-*")]
    codes = {run["config"]["update"]["train"]["lr"]: code for run, _, code in runs}
    assert codes == {0.01: 0, 1e30: 1, 0.02: 0}
    assert "1 of 3 runs did not finish" in result.stderr


@pytest.mark.parametrize("key", ["", pytest.param("k" * 40, marks=pytest.mark.slow)])
def test_without_a_login_or_a_server_a_run_is_offline(small, tmp_path, key):
    env = {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"}
    env |= {"HOME": str(tmp_path), "NETRC": str(tmp_path / "none"), "WANDB_API_KEY": key}
    result = python(
        ROOT / "train.py", *small, "wandb.mode=auto", "out=run", cwd=tmp_path, env=env, timeout=120
    )
    assert "W&B is offline" in result.stdout
    assert ("could not start online" in result.stderr) == bool(key)
    assert len(read_back(tmp_path / "run")[1]) == 20


def test_a_resumed_run_has_samples_costs_and_one_identity(small, reference, tmp_path):
    named = "wandb.mode=offline", "wandb.name=mine, first", "wandb.tags=a,b c"
    train(*small, *named, "train.eval_every=8", "train.stop_after=10", "out=run")
    train("resume=run")
    assert_same_weights(tmp_path / "run", reference)
    parts = sorted(tmp_path.glob("run/wandb/offline-run-*"))
    records = [record for part in parts for record in wandb_records(part)]
    first, second = (record["run"] for record in records if record["type"] == "run")
    assert (first["display_name"], first["tags"]) == ("mine, first", ["a", "b c"])
    assert first["config"]["update"]["data"]["name"] == small[-1].partition("=")[2]
    assert first["run_id"] == second["run_id"] and second["resume"]
    rows = [record["history"]["item"] for record in records if record["type"] == "history"]
    assert [row["step"] for row in rows if "samples" in str(row)] == [8, 10, 16, 20]
    tables = [json.loads(file.read_text()) for file in parts[1].rglob("samples*.table.json")]
    table = max(tables, key=lambda found: len(found["data"]))
    assert table["columns"] == ["step", "prompt", "text"]
    assert [row[0] for row in table["data"] if row[2]] == [16, 16, 20, 20]
    logged = str([record for record in records if record["type"] == "summary"])
    for key in ("kv_cache_bytes", "flops_per_token"):
        assert f"'{key}': {summary(tmp_path / 'run')[key]}" in logged

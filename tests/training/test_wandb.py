"""With the real SDK: offline, or against a server on loopback."""

import json
import os
import shlex
import signal
import sys
import threading
from pathlib import Path

import pytest
import wandb
from lightning.pytorch.callbacks import LambdaCallback

from headlab import api
from headlab.training import tracking
from tests.helpers import ROOT, python, wandb_records
from tests.training.support import assert_same_weights, column, free_port, refusal, summary, train
from tests.training.wandb_server import Server


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Whoever asks for it is logged in to it."""
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        wandb.teardown()  # it reads the environment once
        monkeypatch.delenv("WANDB_SERVICE", raising=False)
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        yield server
        wandb.teardown()
        server.shutdown()


def read_back(folder):
    """(the run's record, its history rows, its exit code)"""
    (run_dir,) = folder.glob("wandb/offline-run-*")
    records = wandb_records(run_dir)
    run, end = (next(r[kind] for r in records if r["type"] == kind) for kind in ("run", "exit"))
    rows = [r["history"]["item"] for r in records if r["type"] == "history"]
    return run, [row for row in rows if "train/loss" in row], end.get("exit_code", 0)


def assert_uploaded(server, folder):
    result = summary(folder)
    assert result["status"] == "finished"
    assert server.losses(result["wandb_id"]) == column(folder, "train/loss") != []
    return server.runs[result["wandb_id"]]


def uploaded_config(run):
    return {key: item["value"] for key, item in json.loads(run["config"]).items()}


def test_a_sweep_leaves_one_run_for_each_head_configuration(small, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "left-over")
    train("-m", *small, "wandb.mode=auto", "attn=mha,gqa,mqa", "heads=8")
    (sweep,) = (tmp_path / "runs").iterdir()
    ids = set()
    for name, kv_heads in [("mha-h8-kv8", 8), ("gqa-h8-kv2", 2), ("mqa-h8-kv1", 1)]:
        folder = sweep / f"{name}-seed0"
        run, rows, code = read_back(folder)
        config = run["config"]["update"]
        assert (run["run_group"], run["job_type"], code) == (sweep.name, name, 0)
        assert run["display_name"].startswith(name)
        assert [config[key] for key in ("head_config", "attn", "kv_heads")] == [
            name,
            name[:3],
            kv_heads,
        ]
        for metric in "tokens", "train/loss", "val/loss", "val/bpb", "train/lr", "train/grad_norm":
            logged = [(row["step"], row[metric]) for row in rows if metric in row]
            assert logged == column(folder, metric) != []
        assert rows[-1]["val/loss"] == summary(folder)["val_loss"]
        ids.add(run["run_id"])
    assert len(ids) == 3
    assert "".join(capsys.readouterr()).count("wandb sync") == 1


def test_one_command_uploads_a_sweep_and_the_further_runs_below_it(small, tmp_path, capsys):
    (tmp_path / "sweep/longer/run/wandb/offline-run-1").mkdir(parents=True)
    train("-m", *small, "wandb.mode=offline", "train.steps=1", "out=sweep")
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "wandb sync" in line]
    assert "sync sweep/*/wandb/offline-run-* sweep/*/*/wandb/offline-run-*  View: " in line


def test_a_failed_job_keeps_its_own_run_and_fails_the_sweep(small, tmp_path):
    settings = [*small, "wandb.mode=offline", "train.lr=0.01,1e30,0.02", "out=sweep"]
    assert "1 of 3 runs did not finish" in refusal(train, "-m", *settings)
    runs = [read_back(folder) for folder in (tmp_path / "sweep").glob("gqa-*")]
    codes = {run["config"]["update"]["train"]["lr"]: code for run, _, code in runs}
    assert codes == {0.01: 0, 1e30: 1, 0.02: 0}


@pytest.mark.parametrize("key", ["", "k" * 40], ids=["no login", "no server"])
def test_without_a_login_or_a_server_a_run_is_offline(
    small, server, tmp_path, monkeypatch, capsys, key
):
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setitem(tracking.ONLINE, "init_timeout", 1)
    train(*small, "wandb.mode=auto", "out=run")
    out, err = capsys.readouterr()
    assert "W&B is offline" in out
    assert ("could not start online" in err) == bool(key)
    assert len(read_back(tmp_path / "run")[1]) == 20


@pytest.mark.parametrize(
    ("mode", "operation", "status"),
    [("auto", "RunResumeStatus", 401), ("online", "UpsertBucket", 403)],
)
def test_a_wrong_key_or_a_refused_project_is_shown_and_the_run_is_kept(
    small, server, tmp_path, capsys, mode, operation, status
):
    server.refusals[operation] = status
    train(*small, f"wandb.mode={mode}", "out=run")
    out, err = capsys.readouterr()
    assert f"{operation} is refused" in err and "wandb sync" in out
    run, rows, code = read_back(tmp_path / "run")
    assert (run["run_id"], len(rows), code) == (summary(tmp_path / "run")["wandb_id"], 20, 0)


@pytest.mark.parametrize(("status", "shown"), [(403, "Fatal error"), (503, "Timed out")])
def test_a_failed_upload_is_shown_and_the_printed_command_mends_it(
    small, server, tmp_path, monkeypatch, capsys, status, shown
):
    monkeypatch.setitem(tracking.ONLINE, "finish_timeout", 1 if status == 503 else 60)
    server.refusals["file_stream"] = status
    train(*small, "wandb.mode=auto", "out=my run")
    err = capsys.readouterr().err
    assert shown in err and not server.history
    server.refusals.clear()
    command = next(line for line in err.splitlines() if "--include-online" in line)
    python("-m", *shlex.split(command.partition(": ")[2]), cwd=tmp_path)
    assert_uploaded(server, tmp_path / "my run")


@pytest.mark.parametrize(("key", "cause"), [("", "wandb login"), ("short", "API key")])
def test_online_without_a_usable_login_is_refused_with_the_cause(
    small, server, tmp_path, monkeypatch, key, cause
):
    monkeypatch.setenv("WANDB_API_KEY", key)
    assert cause in refusal(train, *small, "wandb.mode=online", "out=run")
    assert not (tmp_path / "run").exists()


def test_online_overrides_the_environment(small, server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    tracking.require_login()
    assert "WANDB_SERVICE" not in os.environ  # a cluster's job could not reach that socket
    train(*small, "wandb.mode=online", "out=run")
    assert_uploaded(server, tmp_path / "run")


@pytest.mark.slow
def test_a_clusters_job_logs_online(small, server, tmp_path):
    settings = [*small, "wandb.mode=online", "attn=mqa", "out=sweep"]
    python(ROOT / "train.py", "-m", *settings, "hydra/launcher=submitit_local", cwd=tmp_path)
    (folder,) = (tmp_path / "sweep").glob("mqa-*")
    assert_uploaded(server, folder)


def test_the_callers_run_is_left_open_and_unchanged(small, server, tmp_path):
    with wandb.init(dir=tmp_path, settings={"console": "off"}, config={"mine": 1}) as mine:
        api.train([*small, "wandb.mode=online", "out=run"])
        assert wandb.run is mine and dict(mine.config) == {"mine": 1}
        mine.log({"afterwards": 1})
    assert [row["afterwards"] for row in server.history[mine.id]] == [1]
    assert_uploaded(server, tmp_path / "run")


@pytest.mark.parametrize("begun", [False, True], ids=["a command", "a function"])
def test_a_run_takes_the_id_that_an_agent_gives(
    small, server, tmp_path, monkeypatch, capsys, begun
):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    monkeypatch.setenv("WANDB_RUN_ID", "chosen")
    mine = wandb.init(dir=tmp_path, settings={"console": "off"}) if begun else None
    api.train([*small, "wandb.mode=auto", "attn=mqa", "out=run"])
    assert wandb.run is mine and "Ignoring" not in capsys.readouterr().err
    wandb.finish()
    run = assert_uploaded(server, tmp_path / "run")
    assert (run["name"], run["sweep"]) == ("chosen", "sweep1")
    assert uploaded_config(run)["head_config"] == summary(tmp_path / "run")["head_config"]


@pytest.mark.slow
def test_a_real_agent_trains_with_its_default_command(small, server, tmp_path):
    values = dict(word.split("=") for word in small) | {"wandb.mode": "auto", "out": "run"}
    values |= {"attn": "mqa", "train.lr": 2e-3, "train.warmup_steps": None, "compile": False}
    arguments = {key: {"value": value} for key, value in values.items()}
    job = {"type": "run", "run_id": "chosen", "program": str(ROOT / "train.py"), "args": arguments}
    waiting = [[job]]
    server.answers |= {
        "Viewer": lambda _: {"viewer": {"id": "1", "entity": "team"}},
        "SweepWithRuns": lambda _: {"project": {"sweep": {"runs": {"edges": []}}}},
        "CreateAgent": lambda _: {"createAgent": {"agent": {"id": "agent1"}}},
        "Heartbeat": lambda _: {
            "agentHeartbeat": {"commands": json.dumps(waiting.pop() if waiting else [])}
        },
    }
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    agent = "agent", "--count", 1, "team/headlab/sweep1"
    printed = python("-m", "wandb", *agent, cwd=tmp_path, env=path, timeout=120).stderr
    assert "Ignoring" not in printed and "locked" not in printed
    run = assert_uploaded(server, tmp_path / "run")
    assert (run["name"], run["sweep"]) == ("chosen", "sweep1")
    assert uploaded_config(run)["train"]["lr"] == 2e-3


def test_a_users_callback_can_call_wandb_log(small, tmp_path):
    mine = LambdaCallback(on_train_start=lambda *_: wandb.log({"train/loss": -1}))
    api.train([*small, "wandb.mode=offline", "out=run"], callbacks=[mine])
    assert read_back(tmp_path / "run")[1][0]["train/loss"] == -1 and wandb.run is None


def test_training_outlives_wandbs_process_and_the_next_run_has_another(small, tmp_path, capsys):
    def end_service(*_):
        os.kill(wandb.setup().ensure_service()._proc._process.pid, signal.SIGKILL)

    wandb.teardown()  # so that this test starts the process that it ends
    settings = [*small, "wandb.mode=offline"]
    result = api.train([*settings, "out=a"], callbacks=[LambdaCallback(on_train_start=end_service)])
    assert result["status"] == "finished" and "W&B" in capsys.readouterr().err
    assert wandb.run is None
    api.train([*settings, "out=b"])
    assert len(read_back(tmp_path / "b")[1]) == 20


def test_a_long_job_type_is_shortened(server, tmp_path):
    run = tracking.start_run("online", None, "gqa+" * 30, tmp_path)
    tracking.finish_run(run)
    assert server.runs[run.id]["jobType"] == "gqa+" * 16


def test_losses_are_logged_though_samples_fail(small, tmp_path, monkeypatch, capsys):
    def full_disk(*_, **__):
        raise OSError("no room to stage the table")

    monkeypatch.setattr(wandb.Table, "to_json", full_disk)
    train(*small, "wandb.mode=offline", "train.eval_every=8", "out=run")
    assert "no room to stage" in capsys.readouterr().err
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

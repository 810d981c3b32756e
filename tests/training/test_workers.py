"""A sweep's runs side by side."""

import json
import multiprocessing
import os
import random
import signal
import time
from dataclasses import replace

import pytest

from headlab import devices
from headlab.launch import workers
from headlab.launch.sweep import Sweep
from headlab.tools.studies import charts, throughput
from tests.helpers import ROOT
from tests.studies.folders import compared
from tests.training.support import (
    background,
    planned_jobs,
    refusal,
    run_script,
    summary,
    train,
    wait_for,
)

slow = pytest.mark.slow


def outcome(folder):
    losses = {run.name: summary(run)["val_loss"] for run in folder.glob("*-seed*")}
    return losses, [gap.verdict for gap in compared(folder).gaps.values()]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("max_seeds=3", "is for a study"),
        ("study=kv max_seeds=0", "from 1 to 1,000"),
        ("study=kv max_seeds=3,5", "one value"),
        ("-m workers=some", "auto, or a count"),
        ("-m workers=2 trainer.devices=2", "one device"),
        ("-m workers=2 hydra/launcher=submitit_local", "leave out workers"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_before_it_trains(small, tmp_path, words, cause):
    assert cause in refusal(train, *small, *words.split())
    assert not list(tmp_path.iterdir())


def test_a_study_takes_one_worker_for_each_gpu_or_core_as_far_as_memory_goes(monkeypatch):
    jobs = planned_jobs("study=kv", "seed=0")
    monkeypatch.setattr(workers, "cores", lambda: 3)
    monkeypatch.setattr(devices, "memory_bytes", lambda device: 64 * 2**30)
    assert [workers.count_workers(some, "auto", True, False) for some in (jobs[:2], jobs)] == [2, 3]
    assert workers.count_workers(jobs, "auto", False, False) == 1
    monkeypatch.setattr(devices, "memory_bytes", lambda device: 3 * 2**30)  # a container's limit
    assert workers.count_workers(jobs, "auto", True, False) == 2

    monkeypatch.setattr(devices, "cuda_cards", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    on_cards = [replace(job, hardware=replace(job.hardware, accelerator="cuda")) for job in jobs]
    assert workers.room_for(on_cards) == 3
    assert [workers.card_for(on_cards[0], worker) for worker in range(4)] == ["4", "6", "7", "4"]


def test_a_sweep_that_is_started_twice_is_refused(small, monkeypatch):
    command, run, refusals = ("-m", *small, "train.steps=1", "out=sweep"), Sweep.run, []

    def overtaken(sweep, jobs):
        refusals.append(refusal(train, *command, "seed=1"))
        return run(sweep, jobs)

    monkeypatch.setattr(Sweep, "run", overtaken)
    train(*command)
    assert "another process" in refusals[0]


def test_a_killed_worker_gives_one_line_and_the_command_to_go_on(
    small, forked, tmp_path, monkeypatch
):
    wait, cards = workers.wait, iter(["4", "6"])
    monkeypatch.setattr(workers, "card_for", lambda job, worker: next(cards))
    script = (ROOT / "train.py").read_text()
    probe = "    import os\n    open(f\"card{os.environ['CUDA_VISIBLE_DEVICES']}\", 'w').close()\n"
    (tmp_path / "probe.py").write_text(script.replace("    start = ", probe + "    start = "))

    def kill_one(pipes):
        while len(list(tmp_path.glob("sweep/*/best.ckpt"))) < 2:
            assert not wait(pipes, 0.05)
        multiprocessing.active_children()[0].kill()
        return wait(pipes)

    command = "-m", *small, "seed=0,1", "train.steps=99999", "train.eval_every=2", "workers=2"
    monkeypatch.setattr(workers, "wait", kill_one)
    message = refusal(run_script, str(tmp_path / "probe.py"), *command, "out=sweep")
    assert "was killed" in message and "\n" not in message
    assert message.endswith(f"train.py {' '.join(command)} out=sweep")
    statuses = sorted(summary(run)["status"] for run in tmp_path.glob("sweep/gqa*"))
    assert statuses == ["interrupted", "running"]  # the other worker has saved
    assert (tmp_path / "card4").exists() and (tmp_path / "card6").exists()


@slow
def test_a_study_that_is_killed_and_repeated_reaches_the_same_verdicts(
    small, forked, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(charts, "CHARTS", {})
    monkeypatch.setattr(throughput, "CONTEXTS", (16,))
    monkeypatch.setattr(throughput, "ROUNDS", 1)
    words = ROOT / "train.py", "study=kv", *small, "layout=mha,mqa,mla", "max_seeds=5", "workers=2"
    words += "train.steps=40", "train.save_every=5", "longer=2"
    train(*words[1:], "out=whole")
    rng, folder = random.Random(0), tmp_path / "cut"
    for seed, number in (0, signal.SIGKILL), (1, signal.SIGTERM), (3, signal.SIGKILL):
        with background(*words, "out=cut", cwd=tmp_path) as process:
            wait_for(folder / f"mha-h8-kv8-seed{seed}/last.ckpt", process)
            time.sleep(rng.uniform(0, 0.5))
            os.kill(process.pid, number)
            printed = process.stdout.read()  # ends when the workers have, too
        if number == signal.SIGTERM:
            assert process.returncode == 128 + number and "To resume" in printed
            begun = [path.parent for path in folder.glob("*seed1/summary.json")]
            assert begun and "running" not in {summary(run)["status"] for run in begun}
    train(*words[1:], "out=cut")
    assert outcome(folder) == outcome(tmp_path / "whole")
    capsys.readouterr()
    run_script("headlab/__main__.py", "compare", folder, "--json")
    found = json.loads(capsys.readouterr().out)
    assert all(group["train_tokens_per_second"] for group in found["groups"])
    assert summary(folder / "mla-h8-seed0")["workers"] == 2

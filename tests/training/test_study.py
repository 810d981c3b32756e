import json
import os
import random
import signal
import time
from dataclasses import replace

import pytest

from headlab import devices
from headlab.commands import compare
from headlab.launch import workers
from headlab.tools.studies.decision import decide
from tests.helpers import ROOT, python
from tests.studies.folders import compared, verdict
from tests.training.support import (
    background,
    planned,
    planned_jobs,
    refusal,
    summary,
    train,
    wait_for,
    write_text,
)

slow = pytest.mark.slow


@pytest.fixture
def unmeasured(monkeypatch):
    """The study's closing comparison, without what loads checkpoints or draws."""
    main = compare.main
    monkeypatch.setattr(compare, "main", lambda words: main([*words, "--no-measure"]))
    monkeypatch.setattr("headlab.tools.studies.charts.CHARTS", {})


def outcome(folder):
    return [(r.name, verdict(r), r.values("val_loss")) for r in compared(folder).groups]


def test_a_study_adds_seeds_for_the_open_groups_alone(small, tmp_path, capsys, unmeasured):
    # An option that changes nothing is equivalent at once, and a margin of 0 leaves MQA open.
    words = "layout=mha,mha-window99,mqa", "max_seeds=4", "margin=1e-5", "train.steps=3", "out=s"
    train("study=kv", *small, *words)
    found = outcome(tmp_path / "s")
    assert [(verdict, len(losses)) for _, verdict, losses in found] == [
        ("baseline", 4),
        ("equivalent", 3),
        ("inconclusive", 4),
    ]
    printed = capsys.readouterr().out
    assert "9 to 12 runs" in printed and "2 runs for 2 groups" in printed and " left" in printed
    assert "max_seeds=" in printed and not compared(tmp_path / "s").warnings
    train("study=kv", *small, *words)
    assert "parameters on" not in capsys.readouterr().out and outcome(tmp_path / "s") == found


def test_a_list_of_seeds_is_one_look(small, tmp_path, unmeasured):
    train("study=kv", *small, "layout=mha,mqa", "seed=5,7", "train.steps=1", "out=s")
    result = compared(tmp_path / "s")
    assert list(result.groups[1].gap.pairs) == [5, 7] and result.groups[1].gap.alpha == 0.05


def test_a_study_resumes_on_the_model_that_it_began_with(small, unmeasured):
    words = "study=kv", *small, "layout=mha", "train.steps=1", "seed=0"
    train(*words, "model=tiny", "out=old")
    assert [planned(*words, f"out={out}")[0].model.name for out in ("old", "new")] == [
        "tiny",
        "micro",
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("max_seeds=3", "is for a study"),
        ("study=kv max_seeds=0", "from 1 to 1,000"),
        ("study=kv max_seeds=3,5", "one value"),
        ("study=kv margin=-1", "0 or more"),
        ("study=kv seed=0 workers=some", "auto, or a count"),
        ("study=kv seed=0 workers=2 trainer.devices=2", "one device"),
        ("study=kv target.layers=2", "target.width"),
        ("study=ladder seed=0 train.steps=9999", "more text"),
    ],
)
def test_a_study_that_cannot_work_is_refused_before_it_trains(small, tmp_path, words, cause):
    assert cause in refusal(train, *small, *words.split())
    assert not list(tmp_path.rglob("config.yaml"))


def test_a_ladders_tokens_follow_its_parameters():
    from headlab.model import count_parameters
    from headlab.training.shape import model_config

    jobs = planned("study=ladder", "seed=0", "attn=mla")
    sizes = [count_parameters(model_config(job, job.tokenizer.vocab_size)) for job in jobs]
    ratios = [job.train.steps / size for job, size in zip(jobs, sizes, strict=True)]
    assert max(ratios) / min(ratios) < 1.02 and len({job.train.steps for job in jobs}) == 4


def test_the_gpu_ladder_has_text_enough():
    jobs = planned("study=ladder_gpu", "seed=0", "layout=mha")
    tokens = max(job.train.steps * job.train.batch_size * job.model.context for job in jobs)
    assert 0.5 < tokens / jobs[0].data.max_tokens < 1


def test_a_study_takes_one_worker_for_each_gpu_or_core(monkeypatch):
    jobs = planned_jobs("study=kv", "seed=0")
    monkeypatch.setattr(workers, "cores", lambda: 3)
    assert [workers.with_workers(jobs, None, ready)[0].workers for ready in (2, 12)] == [2, 3]
    monkeypatch.setattr(devices, "cuda_cards", lambda: 3)
    on_cards = [replace(job, hardware=replace(job.hardware, accelerator="cuda")) for job in jobs]
    assert workers.room_for(on_cards) == 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    with workers.crew_for(replace(on_cards[0], workers=3)) as crew:
        assert crew.cards == ("4", "6", "7")


def test_overfitting_and_a_lengthened_run_are_flagged(small, tmp_path):
    text = write_text(tmp_path / "short.txt", words=60)
    words = *small, f"data.path={text}", "train.eval_every=10", "train.steps=100", "train.lr=0.05"
    train("-m", *words, "model.width=16,64", "out=over")
    result = compared(tmp_path / "over")
    assert "overfits" in result.warnings[0] and "overfit" in decide(result).text
    assert decide(result).choice is None

    train(*small, "attn=mha", "train.steps=12", "out=mixed/a")
    train("resume=mixed/a", "train.steps=15")
    train(*small, "attn=mqa", "train.steps=15", "train.stop_after=7", "out=mixed/b")
    train("resume=mixed/b")
    (warning,) = (line for line in compared(tmp_path / "mixed").warnings if "resumed" in line)
    assert warning.startswith("mha ")


@slow
def test_workers_hold_a_gpu_each(tmp_path):
    program = f"""
import os, time
from pathlib import Path
from joblib import Parallel, delayed
from headlab.launch.workers import Crew, join
def card(crew):
    join(crew)
    time.sleep(1)
    return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]
crew, seen = Crew(2, 1, ("4", "6"), os.getpid(), Path({str(tmp_path)!r})), set()
while len(seen) < 2:
    seen |= set(Parallel(2)(delayed(card)(crew) for _ in range(4)))
print(sorted(name for _, name in seen))
"""
    assert python("-c", program).stdout.strip() == "['4', '6']"


@slow
def test_a_study_that_is_killed_and_repeated_reaches_the_same_verdicts(small, tmp_path):
    words = ROOT / "train.py", "study=kv", *small, "layout=mha,mqa,mla", "max_seeds=5", "workers=2"
    words += "train.steps=40", "train.save_every=5"
    python(*words, "out=whole", cwd=tmp_path)
    rng, folder = random.Random(0), tmp_path / "cut"
    for seed, number in (0, signal.SIGKILL), (1, signal.SIGTERM), (3, signal.SIGKILL):
        with background(*words, "out=cut", cwd=tmp_path) as process:
            wait_for(folder / f"mha-h8-kv8-seed{seed}/last.ckpt", process)
            time.sleep(rng.uniform(0, 0.5))
            os.kill(process.pid, number)
            printed = process.stdout.read()  # ends when the workers have, too
        if number == signal.SIGTERM:
            assert process.returncode == 128 + number and "To resume" in printed
            assert "running" not in {summary(run)["status"] for run in folder.glob("*seed1")}
    python(*words, "out=cut", cwd=tmp_path)
    assert outcome(folder) == outcome(tmp_path / "whole")
    found = json.loads(python("-m", "headlab", "compare", folder, "--json").stdout)
    assert all(group["train_tokens_per_second"] for group in found["groups"])
    assert summary(folder / "mla-h8-seed0")["workers"] == 2

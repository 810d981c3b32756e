import errno
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from benchmarks.kill import process_tree
from headlab import checkpoint
from headlab.errors import UserError
from headlab.run_folder import RunFolder
from headlab.training import resume
from headlab.training.module import LanguageModel
from tests.helpers import ROOT
from tests.training.support import (
    assert_same_weights,
    background,
    column,
    planned_jobs,
    refusal,
    saved,
    summary,
    train,
    wait_for,
    write_text,
)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_resumed_run_ends_bit_for_bit_like_an_unbroken_one(small, tmp_path, optimizer):
    settings = [*small, "model.dropout=0.2", "train.micro_batch_size=4", f"optimizer={optimizer}"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(*settings, "out=whole")
    train(*settings, "out=broken", "train.stop_after=7")
    paused = summary(broken)
    with (broken / "metrics.csv").open("a") as file:  # as if killed after more steps
        file.write("8,1024,1.0,,,,,,,,\n9,11")
    train("resume=broken")
    assert_same_weights(whole, broken)
    assert column(broken, "train/loss") == column(whole, "train/loss")
    assert (paused["status"], summary(broken)["status"]) == ("paused", "finished")
    for key in ("val_loss", "best_val_loss", "tokens"):
        assert summary(broken)[key] == summary(whole)[key]
    assert summary(broken)["wandb_id"] == paused["wandb_id"] != summary(whole)["wandb_id"]


def test_a_run_with_no_checkpoint_yet_starts_over_and_a_finished_one_stays(reference, tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(reference / "config.yaml", "run")
    for _ in range(2):
        train("resume=run")
        assert_same_weights(tmp_path / "run", reference)
        assert summary(tmp_path / "run")["val_loss"] == summary(reference)["val_loss"]


def test_a_run_can_be_made_longer(reference, tmp_path):
    shutil.copytree(reference, "run")
    train("resume=run", "train.steps=25")
    assert [step for step, _ in column(tmp_path / "run", "train/loss")] == list(range(1, 26))


def test_changes_are_refused_by_name_and_moved_data_is_not(small, tmp_path):
    write_text(tmp_path / "text.txt")
    train(*small, "data.path=text.txt", "train.stop_after=3", "out=run")
    assert "heads=8, not 4" in refusal(train, "resume=run", "heads=4")
    assert "attn.kind=gqa, not mha" in refusal(train, "resume=run", "attn=mha")
    assert "model.width=32, not 128" in refusal(train, "resume=run", "model=tiny")
    assert "tokenizer.kind=bytes, not bpe" in refusal(train, "resume=run", "tokenizer=bpe")
    shutil.copy("text.txt", "moved.txt")
    write_text(tmp_path / "text.txt", seed=1)
    assert "the data has changed" in refusal(train, "resume=run")
    train("resume=run", "data.path=moved.txt", "heads=8")
    assert summary(tmp_path / "run")["status"] == "finished"


def test_a_full_disk_is_an_error_and_the_last_checkpoint_stands(small, tmp_path, monkeypatch):
    train(*small, "train.stop_after=3", "out=run")

    def save_half(contents, file):
        file.write(b"PK\x03\x04")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(torch, "save", save_half)
    assert "No space left" in refusal(train, "resume=run")
    assert saved(tmp_path / "run")["training"]["progress"]["step"] == 3
    assert checkpoint.load("run/best.ckpt")[0].config.width == 32


def test_an_out_that_cannot_be_written_is_an_error(small, tmp_path):
    (tmp_path / "file").touch()
    assert "file/run" in refusal(train, *small, "out=file/run")


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_signal_saves_and_says_how_to_go_on(small, tmp_path, number):
    settings = [*small, "train.steps=100000", "train.save_every=100000", "train.eval_every=2"]
    with background(ROOT / "train.py", *settings, "out=run", cwd=tmp_path) as process:
        wait_for(tmp_path / "run/best.ckpt", process)
        assert "another process" in refusal(train, "resume=run")
        process.send_signal(number)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 128 + number
    assert output.endswith("train.py resume=run\n")
    step = saved(tmp_path / "run")["training"]["progress"]["step"]
    assert (
        step == summary(tmp_path / "run")["steps"] == column(tmp_path / "run", "train/loss")[-1][0]
    )


def test_a_repeated_sweep_skips_finished_runs_and_resumes_the_rest(small, reference, tmp_path):
    train("-m", *small, "attn=mqa", "out=sweep")
    train("-m", *small, "attn=gqa", "train.stop_after=5", "out=sweep")
    done, paused = tmp_path / "sweep/mqa-h8-kv1-seed0", tmp_path / "sweep/gqa-h8-kv2-seed0"
    stamp, first_rows = (
        (done / "summary.json").stat().st_mtime_ns,
        (paused / "metrics.csv").read_text(),
    )
    train("-m", *small, "attn=mqa,gqa", "out=sweep")
    assert (done / "summary.json").stat().st_mtime_ns == stamp
    assert (paused / "metrics.csv").read_text().startswith(first_rows)
    assert_same_weights(paused, reference)
    assert "train.steps=20, not 30" in refusal(train, "-m", *small, "train.steps=30", "out=sweep")


def test_a_released_run_folder_goes_on(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format1", "run")
    train("resume=run", "data.path=run/text.txt")
    assert [step for step, _ in column(tmp_path / "run", "train/loss")] == [1, 10, 20, 30, 40]
    assert summary(tmp_path / "run")["val_loss"] == pytest.approx(0.49019, abs=2e-4)  # recorded


def test_metrics_saved_again_by_a_spreadsheet_are_kept_or_refused(reference, tmp_path):
    file = shutil.copytree(reference, tmp_path / "run") / "metrics.csv"
    original = file.read_text()
    file.write_text(original.replace(",", ";"))
    assert "metrics.csv" in refusal(train, "resume=run")
    file.write_text(original.rstrip(), "utf-8-sig", newline="\r\n")
    train("resume=run")
    assert file.read_text() == original


def test_a_run_whose_last_checkpoint_was_removed_is_not_trained_over(reference, tmp_path):
    shutil.copytree(reference, "run", ignore=shutil.ignore_patterns("last.ckpt"))
    assert "is gone" in refusal(train, "resume=run")
    assert summary(tmp_path / "run") == summary(reference)


def interrupt(monkeypatch, step, *arguments, number=signal.SIGTERM):
    def hook(module, *args):
        if module.global_step + 1 == step:
            signal.raise_signal(number)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + number)):
        patch.setattr(LanguageModel, "on_train_batch_start", hook)
        train(*arguments)


def test_a_signal_in_the_last_step_finishes_the_run_and_ends_the_sweep(
    small, tmp_path, monkeypatch
):
    interrupt(monkeypatch, 20, "-m", *small, "seed=0,1", "out=sweep")
    (run,) = tmp_path.glob("sweep/gqa*")
    assert summary(run)["status"] == "finished"


def test_a_run_cannot_be_called_finished_without_its_validation(small, monkeypatch):
    interrupt(monkeypatch, 3, *small, "out=run")
    assert "already at step 3" in refusal(train, "resume=run", "train.steps=3")


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the processes in /proc")
@pytest.mark.parametrize(
    ("number", "devices"),
    [(signal.SIGTERM, 1), pytest.param(signal.SIGUSR2, 2, marks=pytest.mark.slow)],
)
def test_a_signal_to_every_process_saves_though_wandb_dies(
    small, tmp_path, monkeypatch, number, devices
):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # so that it starts W&B's process itself
    settings = [*small, "train.steps=100000", "train.save_every=100000", "train.eval_every=2"]
    settings += ["wandb.mode=offline", f"trainer.devices={devices}", "out=run"]
    with background(ROOT / "train.py", *settings, cwd=tmp_path) as process:
        wait_for(tmp_path / "run/best.ckpt", process)
        tree = process_tree(process.pid)
        assert len(tree) > devices
        for pid in reversed(tree):
            os.kill(pid, number)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 128 + number, output
    assert "train.py resume=run\n" in output and "Traceback" not in output
    result = summary(tmp_path / "run")
    assert result["status"] == "interrupted"
    assert saved(tmp_path / "run")["training"]["progress"]["step"] == result["steps"]


@pytest.mark.slow
def test_a_reader_that_leaves_costs_nothing(small, reference, tmp_path):
    with background(ROOT / "train.py", *small, "out=run", cwd=tmp_path) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(120) == 0
    assert_same_weights(tmp_path / "run", reference)


def test_a_kill_between_saving_and_logging_loses_no_row(small, reference, tmp_path, monkeypatch):
    append = RunFolder.append_metrics

    def fail_at_five(folder, row):
        if row["step"] == 5:
            raise OSError("no room")
        append(folder, row)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "append_metrics", fail_at_five)
        assert "no room" in refusal(train, *small, "train.save_every=5", "out=run")
    assert saved(tmp_path / "run")["training"]["progress"]["step"] == 5
    train("resume=run")
    assert column(tmp_path / "run", "train/loss") == column(reference, "train/loss")


def test_a_requeued_job_resumes_with_its_own_command(small, reference, tmp_path, monkeypatch):
    command = *small, "out=run", "on_existing=resume"
    interrupt(monkeypatch, 3, *command)
    for _ in range(2):
        train(*command)
        assert_same_weights(tmp_path / "run", reference)
    assert "heads=8, not 4" in refusal(train, *command, "heads=4")
    assert "train.steps=20, not 600" in refusal(train, *small[:4], small[-1], *command[-2:])
    assert "needs out=" in refusal(train, *small, "on_existing=resume")


def test_a_requeued_job_that_began_with_init_resumes_too(small, reference, tmp_path, monkeypatch):
    command = small[-1], f"init={reference}", "train.steps=4", "out=run", "on_existing=resume"
    interrupt(monkeypatch, 2, *command, "wandb.mode=disabled")
    train(*command)
    assert summary(tmp_path / "run")["status"] == "finished"


def test_no_other_process_can_save_while_a_run_starts(small, tmp_path, monkeypatch):
    train(*small, "train.stop_after=2", "out=run")
    read, refusals = checkpoint.unpack, []

    def overtaken(*arguments):
        refusals.append(refusal(train, "resume=run"))
        return read(*arguments)

    monkeypatch.setattr(checkpoint, "unpack", overtaken)
    train("resume=run", "train.stop_after=3")
    assert "another process" in refusals[0] and summary(tmp_path / "run")["steps"] == 3


def test_submitits_handler_runs_once_the_run_is_saved(small, tmp_path, monkeypatch):
    steps = []

    def requeue(*_):
        steps.append(saved(tmp_path / "run")["training"]["progress"]["step"])

    before = signal.signal(signal.SIGUSR2, requeue)
    try:
        interrupt(monkeypatch, 3, *small, "out=run", number=signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert steps == [3]


def test_a_sweep_is_not_repeated_on_changed_text(small, tmp_path):
    command = "-m", *small, "data.path=text.txt", "train.steps=2", "out=sweep"
    write_text(tmp_path / "text.txt")
    train(*command)
    write_text(tmp_path / "text.txt", seed=1)
    assert "the data has changed" in refusal(train, *command, "seed=1,0")
    assert len(list(tmp_path.glob("sweep/gqa*"))) == 1


def test_the_built_in_corpus_of_another_python_names_the_cause(monkeypatch):
    monkeypatch.setattr(
        resume, "load_task", lambda *_: SimpleNamespace(summary={"data_hash": "new"})
    )
    with pytest.raises(UserError, match="use the Python that began it"):
        resume.same_corpus(planned_jobs()[0], None, "old")


@pytest.mark.parametrize("share", [0.1, 0.6, 0.97])
def test_a_cut_off_config_is_refused(reference, tmp_path, share):
    file = shutil.copytree(reference, tmp_path / "run") / "config.yaml"
    os.truncate(file, int(share * file.stat().st_size))
    assert "config.yaml is" in refusal(train, "resume=run", "train.steps=30")


def test_a_summary_of_null_is_named(reference, tmp_path):
    (shutil.copytree(reference, tmp_path / "run") / "summary.json").write_text("null")
    assert "summary.json is damaged" in refusal(train, "resume=run")


@pytest.mark.parametrize("again", [("resume=out/gqa-h8-kv2-seed0",), ("-m", "tokenizer=char")])
def test_a_new_character_in_the_text_is_named_as_a_change(small, tmp_path, again):
    words = *small, "data.path=text.txt", "tokenizer=char", "train.steps=2", "out=out"
    text = write_text(tmp_path / "text.txt")
    train("-m", *words, "train.stop_after=1")
    text.write_text(text.read_text() + "Z")
    command = [*again, *words] if "-m" in again else again
    assert refusal(train, *command).startswith("error: the data has changed")


def test_an_earlier_releases_sweep_goes_on_in_its_own_folders(small, tmp_path):
    """It had other names for some layouts, other defaults, and fewer keys."""
    command = "study=kv", *small, "layout=gqa-kv1", "train.steps=2", "out=s"
    train(*command, "seed=0", "model=tiny", "train.stop_after=1")
    old = (tmp_path / "s/mqa-h8-kv1-seed0").rename("s/gqa-h8-kv1-seed0").absolute()
    config = yaml.safe_load((old / "config.yaml").read_text())
    config["attn"]["kind"] = "gqa"
    del config["layout"], config["on_existing"], config["wandb"]["tags"]
    del config["data"]["find_splits"], config["data"]["allow_overlap"], config["data"]["revision"]
    (old / "config.yaml").write_text(yaml.safe_dump(config))
    for _ in range(2):  # resuming writes config.yaml anew
        first, second = planned_jobs(*command, "seed=0,1")
        assert (first.folder.path, second.folder.path.name) == (old, "mqa-h8-kv1-seed1")
        for job in first, second:
            assert (job.settings.model.name, job.settings.data.find_splits) == ("tiny", False)
        train(f"resume={old}", "attn=gqa", "kv_heads=1")
    assert summary(old)["status"] == "finished"


def test_a_paused_sweep_that_cannot_go_on_fails(small, tmp_path, capsys):
    train("-m", *small, "train.stop_after=1", "out=sweep")
    (tmp_path / "sweep/gqa-h8-kv2-seed0/metrics.csv").write_text("a;b\n1;2\n")
    assert "1 of 1 runs did not finish" in refusal(train, "-m", *small, "out=sweep")
    assert "metrics.csv" in capsys.readouterr().err

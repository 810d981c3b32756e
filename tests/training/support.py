import csv
import json
import os
import random
import runpy
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from headlab.launch.command import hydra_session
from headlab.launch.grid import plan_sweep
from headlab.launch.plan import is_sweep, plan_run, shared_config
from tests.helpers import ROOT

SMALL = [
    *("model.layers=2", "model.width=32", "model.context=16", "tokenizer=bytes"),
    *("train.steps=20", "train.batch_size=8", "train.log_every=1", "wandb.mode=disabled"),
]


def write_text(path, words=3000, seed=0):
    choices = random.Random(seed).choices(["the", "cat", "sat", "on", "a", "mat", "\n"], k=words)
    path.write_text(" ".join(choices))
    return path


def run_script(name, *arguments):
    """In this process, which saves the seconds that importing Lightning takes."""
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]), mock.patch.dict(os.environ):
        try:
            runpy.run_path(str(ROOT / name), run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise


def refusal(action, *arguments):
    with pytest.raises(SystemExit) as caught:
        action(*arguments)
    assert str(caught.value.code).startswith("error: ")
    return caught.value.code


def train(*arguments):
    run_script("train.py", *arguments)


def plan_jobs(*overrides):
    """The jobs of a command, and the config that they share."""
    with hydra_session(list(map(str, overrides))) as command:
        config = shared_config(command)
        sweeping = is_sweep(command, config)
        return plan_sweep(command, config) if sweeping else [plan_run(command, config)], config


def planned_jobs(*overrides):
    return plan_jobs(*overrides)[0]


def planned(*overrides):
    return [job.settings for job in planned_jobs(*overrides)]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def column(folder, name):
    with (folder / "metrics.csv").open() as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]


def saved(folder):
    return torch.load(folder / "last.ckpt", weights_only=True)


def assert_same_weights(a, b):
    torch.testing.assert_close(saved(a)["weights"], saved(b)["weights"], atol=0, rtol=0)


def assert_same_course(folder, reference):
    """Each step's loss and gradient, and the validation loss, but for rounding."""
    for name, tolerance in ("train/loss", 1e-4), ("train/grad_norm", 1e-3):
        actual, expected = dict(column(folder, name)), dict(column(reference, name))
        assert expected and actual == pytest.approx(expected, abs=tolerance), (folder.name, name)
    assert summary(folder)["val_loss"] == pytest.approx(summary(reference)["val_loss"], abs=1e-4)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def background(*arguments, cwd=ROOT, env=None):
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


def wait_for(path, process):
    deadline = time.monotonic() + 200
    while not path.exists():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)

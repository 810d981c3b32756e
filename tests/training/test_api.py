import json
import logging
import signal
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.experimental.callback import Callback as HydraCallback
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

from headlab import api
from headlab.launch.run import run_here
from headlab.model.fast.kernels import STAND_INS
from headlab.training.hardware import Hardware
from tests.helpers import needs_gcc
from tests.native.test_training import spy
from tests.training.support import (
    assert_same_weights,
    column,
    planned_jobs,
    run_script,
    summary,
    train,
)


@needs_gcc
def test_a_run_on_the_cpu_takes_the_kernels_in_c_and_puts_pytorch_back(small):
    with spy() as run:
        api.train([*small, "train.steps=1", "out=run"])
    backward = {call[0] for (call, _, grads, _), _ in run.call_args_list if grads}
    assert backward == {"attention", "rms_norm", "rotate", "swiglu"} and not STAND_INS


class Watcher(Callback):
    def __init__(self):
        self.seen = []

    def on_validation_end(self, trainer, module):
        self.seen.append((trainer.global_step, trainer.callback_metrics["val/loss"].item()))


def test_callbacks_and_loggers_see_the_run_and_change_nothing(small, reference):
    watcher, logger = Watcher(), CSVLogger("logs")
    settings = [*small, "train.eval_every=8", "out=run"]
    callbacks = [watcher, LearningRateMonitor(), ModelCheckpoint("theirs", monitor="val/loss")]
    result = api.train(settings, callbacks=callbacks, loggers=[logger])
    assert result == summary(Path("run")) | {"out": str(Path("run").absolute())}
    assert dict(watcher.seen) == pytest.approx(dict(column(Path("run"), "val/loss")))
    assert column(Path(logger.log_dir), "train/loss") == column(reference, "train/loss")
    assert list(Path("theirs").glob("*.ckpt"))
    assert_same_weights(Path("run"), reference)


def test_a_run_that_a_callback_stops_is_saved_and_resumes_at_its_step(small, reference):
    stopper, watcher = EarlyStopping("val/loss", min_delta=9, patience=1), Watcher()
    result = api.train([*small, "train.eval_every=3", "out=run"], callbacks=[stopper])
    assert (result["status"], result["steps"]) == ("paused", 6)
    api.train(["resume=run", "train.eval_every=7"], callbacks=[watcher])
    assert [step for step, _ in watcher.seen] == [7, 14, 20]
    assert_same_weights(Path("run"), reference)


def test_it_works_inside_another_hydra_program(small, tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert api.train([*small, "train.steps=1"])["status"] == "finished"
        assert compose("theirs").answer == 42


@pytest.mark.parametrize(
    ("overrides", "cure"),
    [(["heads=7"], "head_dim"), (["study=kv"], "one run"), (["trainer.devices=2"], "torchrun")],
)
def test_mistakes_raise(overrides, cure):
    with pytest.raises(ValueError, match=cure):
        api.train(overrides)


def test_generate_gives_sample_pys_text(reference, capsys):
    run_script("sample.py", "--ckpt", reference, "--prompt", "the ", "--seed", 3, "--json")
    (expected,) = json.loads(capsys.readouterr().out)["samples"]
    model, tokenizer = api.load(reference)
    assert api.generate(model, tokenizer, "the ", seed=3) == expected["text"] != ""
    stopped = api.generate(model, tokenizer, "the ", seed=3, stop="t")
    assert stopped == expected["text"].partition("t")[0]


def test_lightning_still_has_the_method_that_is_overridden():
    assert callable(_TrainingEpochLoop._broadcast_sigterm_tensor)


class Marker(HydraCallback):
    def on_job_start(self, config, **_):
        Path(f"seed{config.seed}").touch()


def test_hydras_callbacks_are_called(small):
    target = f"{__name__}.Marker"
    train(
        "-m",
        *small,
        "train.steps=1",
        "out=sweep",
        f"+hydra.callbacks.mine._target_={target}",
        "seed=0,1",
    )
    assert Path("seed0").exists() and Path("seed1").exists()
    assert summary(Path("sweep/gqa-h8-kv2-seed0"))["status"] == "finished"
    train(*small, "train.steps=1", "seed=2", f"+hydra.callbacks.mine._target_={target}")
    assert Path("seed2").exists()


def test_the_callers_process_is_left_as_it_was(small):
    def state():
        level = logging.getLogger("lightning.pytorch").level
        handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        return torch.get_rng_state().tolist(), list(warnings.filters), level, handlers

    before = state()
    with torch.no_grad():
        api.train([*small, "train.steps=2", "model.dropout=0.1"])
        assert not torch.is_grad_enabled()
    assert state() == before
    on_cuda = replace(planned_jobs(*small)[0], hardware=Hardware("cuda"))
    assert run_here(lambda job: torch.get_float32_matmul_precision(), on_cuda) == "high"
    assert torch.get_float32_matmul_precision() == "highest"

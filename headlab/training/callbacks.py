"""What happens between steps: stop when asked, measure the speed, save."""

import signal
import sys
import threading
import time
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from headlab import checkpoint
from headlab.errors import UserError
from headlab.model import forward_flops

from .module import LanguageModel
from .signals import exit_by, stop_signals
from .tracking import WandbRun

WARM_UP_STEPS = 2  # of each process: compilation, kernel choice and first allocations


class StepCallback(Callback):
    """Lightning has hooks for micro-batches. This adds one for a whole step."""

    def on_step_end(self, trainer: Trainer, module: LanguageModel) -> None:
        """After an optimizer step, and after its validation if it has one."""

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if module.metrics and not trainer.limit_val_batches:
            self.on_step_end(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            self.on_step_end(trainer, module)


class StopOnSignal(StepCallback):
    """Ends the run after the step under way. Lightning's own handlers would save nothing."""

    number = 0
    received_at = 0.0

    def on_train_start(self, *_: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():  # Lightning puts the old handlers back
                signal.signal(number, self.receive)

    def receive(self, number: int, frame: object) -> None:
        # A second Ctrl-C does not wait. One that follows at once is the first, passed on.
        if number == self.number == signal.SIGINT and time.monotonic() > self.received_at + 0.5:
            sys.exit(128 + number)
        self.number, self.received_at = self.number or number, time.monotonic()

    def on_step_end(self, trainer: Trainer, module: LanguageModel) -> None:
        agreed = self.number
        if trainer.world_size > 1:  # all ranks must stop at one step, whichever got the signal
            numbers = torch.tensor(agreed, device=module.device)
            torch.distributed.all_reduce(numbers, torch.distributed.ReduceOp.MAX)
            agreed = int(numbers)
        if agreed:
            self.number, trainer.should_stop = agreed, True

    def exit_if_signalled(self) -> None:
        if self.number:
            exit_by(self.number)


class Throughput(Callback):
    """Times the steps alone, so the rates leave out validation, samples and saving."""

    began = 0.0

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        context = module.settings.model.context
        self.flops_per_token = 3 * forward_flops(module.model.config, context) / context
        self.warm_at = trainer.global_step + WARM_UP_STEPS
        self.unlogged: list[float] = []  # each step's seconds, since the last row of metrics
        if module.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def on_train_batch_start(self, *_: Any) -> None:
        self.began = self.began or time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if not module.metrics:  # more micro-batches follow
            return
        seconds, self.began = time.perf_counter() - self.began, 0.0
        module.progress.seconds += seconds
        if trainer.global_step <= self.warm_at:
            module.warm_up = [module.warm_up[0] + 1, module.warm_up[1] + seconds]
        else:
            self.unlogged.append(seconds)
        if module.is_logged and self.unlogged:
            rate = len(self.unlogged) * module.job.tokens_per_step / sum(self.unlogged)
            self.unlogged.clear()
            flops = rate * self.flops_per_token
            module.publish({"train/tokens_per_second": rate, "train/tflops": flops / 1e12})
        if module.is_logged and module.device.type == "cuda":
            from .gpus import card_metrics

            module.publish(card_metrics(module.metrics, trainer.world_size, trainer.precision))


class Checkpoints(StepCallback):
    """Writes best.ckpt and last.ckpt.

    Lightning's ModelCheckpoint is not atomic across file systems and skips the last step, and
    its files would tie a model to Lightning, and under FSDP to a number of devices.
    """

    def __init__(self, wandb: WandbRun) -> None:
        self.wandb, self.unsaved = wandb, False

    def on_step_end(self, trainer: Trainer, module: LanguageModel) -> None:
        progress, self.unsaved = module.progress, True
        best = progress.best_loss
        if "val/loss" in module.metrics and (best is None or module.sampled_loss < best):
            progress.best_loss = module.sampled_loss
            save(module, "best.ckpt")
        is_due = progress.step % module.settings.train.save_every == 0
        if is_due or progress.step == module.job.last_step or trainer.should_stop:
            self.save_last(module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self.unsaved:  # a later callback has stopped the run
            self.save_last(module)

    def save_last(self, module: LanguageModel) -> None:
        training = {
            "optimizer": module.gathered(module.optimizer.named_state()),
            "scaler": module.scaler.state_dict() if module.scaler else None,
            "progress": asdict(module.progress),
            "warm_up": module.warm_up,
            "metrics": module.metrics if module.is_logged else None,
            "settings": asdict(module.settings),
            "data_hash": module.task.summary["data_hash"],
            "wandb_id": self.wandb.run_id,
        }
        save(module, "last.ckpt", training=training)
        self.unsaved = False


def save(module: LanguageModel, name: str, **extras: Any) -> None:
    """The first rank writes. Its failure is raised on all, so that none is left waiting."""
    model, failure = module.model, None
    weights = module.gathered(model.state_dict())
    if module.trainer.is_global_zero:
        try:
            for key, _ in model.named_parameters():
                module.require_finite(weights[key].sum().item(), "a weight", module.global_step)
            path = module.job.folder.path / name
            checkpoint.write(path, model.config, weights, module.task.tokenizer, **extras)
        except (OSError, UserError) as error:
            failure = str(error)
    if failure := module.trainer.strategy.broadcast(failure):
        raise UserError(failure)

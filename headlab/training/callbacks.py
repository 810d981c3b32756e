"""What happens between steps: stop when asked, measure the speed, save."""

import secrets
import signal
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from headlab import checkpoint
from headlab.data import Corpus
from headlab.devices import peak_flops
from headlab.errors import UserError
from headlab.launch.ranks import stop_signals
from headlab.model import forward_flops

from .job import Job
from .module import LanguageModel

WARM_UP_STEPS = 2  # of each process: compilation, kernel choice and first allocations


class StepCallback(Callback):
    """Lightning has hooks for micro-batches. This adds one for a whole step."""

    def on_step_end(self, trainer: Trainer, module: LanguageModel) -> None:
        """After an optimizer step, and after its validation if it has one."""

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if module.metrics and not trainer.limit_val_batches:
            self.on_step_end(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self.on_step_end(trainer, module)


class StopOnSignal(StepCallback):
    """Ends the run after the step under way. Lightning's own handlers would save nothing."""

    def __init__(self) -> None:
        self.received, self.received_at = 0, 0.0  # by this rank
        self.agreed = 0  # by all ranks

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():  # Lightning puts the old handlers back
                signal.signal(number, self.receive)

    def receive(self, number: int, frame: object) -> None:
        # A second Ctrl-C does not wait. One that follows at once is the first, passed on.
        if number == self.received == signal.SIGINT and time.monotonic() > self.received_at + 0.5:
            raise KeyboardInterrupt
        self.received, self.received_at = number, time.monotonic()

    def on_step_end(self, trainer: Trainer, module: LanguageModel) -> None:
        self.agreed = self.received
        if trainer.world_size > 1:
            number = torch.tensor(self.agreed, device=module.device)
            torch.distributed.all_reduce(number, torch.distributed.ReduceOp.MAX)
            self.agreed = int(number)
        trainer.should_stop |= bool(self.agreed)


class Throughput(Callback):
    """Times the steps. The rates leave out warm-up, validation, samples and saving."""

    def __init__(self, saved: dict[str, Any]) -> None:
        progress = saved.get("progress", {})
        self.steps, self.seconds = progress.get("step", 0), progress.get("seconds", 0.0)
        self.warm_up = saved.get("warm_up", [0, 0.0])  # its share of those steps and seconds
        self.first_step, self.logged = self.steps, (self.steps, self.seconds)
        self.clock: float | None = None

    @property
    def steps_per_second(self) -> float | None:
        steps, seconds = self.steps - self.warm_up[0], self.seconds - self.warm_up[1]
        steps, seconds = (steps, seconds) if steps else (self.steps, self.seconds)
        return steps / seconds if seconds else None

    def pause(self) -> None:
        """Until the next batch."""
        self.clock = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        context, self.peak = module.settings.model.context, None
        self.flops_per_token = 3 * forward_flops(module.model.config, context) / context
        if module.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            if trainer.precision != "32-true":
                self.peak = peak_flops(torch.cuda.get_device_name())

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.pause()

    def on_train_batch_start(self, *_: Any) -> None:
        self.clock = self.clock or time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if not (module.metrics and self.clock):
            return
        began, self.clock = self.clock, time.perf_counter()
        self.steps, self.seconds = trainer.global_step, self.seconds + self.clock - began
        if self.steps <= self.first_step + WARM_UP_STEPS:
            self.warm_up = [self.warm_up[0] + 1, self.warm_up[1] + self.clock - began]
            self.logged = self.steps, self.seconds
        elif is_logged(trainer):
            steps, seconds = self.steps - self.logged[0], self.seconds - self.logged[1]
            self.logged, rate = (self.steps, self.seconds), steps * module.tokens_per_step / seconds
            flops = rate * self.flops_per_token
            module.publish({"train/tokens_per_second": rate, "train/tflops": flops / 1e12})
            if self.peak:
                module.publish({"train/mfu": flops / (self.peak * trainer.world_size)})
        if module.device.type == "cuda" and is_logged(trainer):
            module.publish({"gpu/peak_memory_gib": torch.cuda.max_memory_allocated() / 2**30})
            with suppress(Exception):  # NVIDIA's library may be missing, and has errors of its own
                module.publish({"gpu/utilisation": torch.cuda.utilization() / 100})


def is_logged(trainer: Any) -> bool:
    """Whether the step that has just ended gets a row of metrics."""
    step = trainer.global_step
    return step == 1 or step % trainer.log_every_n_steps == 0 or bool(trainer.limit_val_batches)


class Checkpoints(StepCallback):
    """Writes best.ckpt and last.ckpt. Lightning's own saves are not atomic, and skip the end."""

    def __init__(
        self, job: Job, corpus: Corpus, throughput: Throughput, saved: dict[str, Any]
    ) -> None:
        self.job, self.corpus, self.throughput = job, corpus, throughput
        self.best_loss: float | None = saved.get("progress", {}).get("best_loss")
        self.saved_step = throughput.steps
        earlier = saved.get("wandb_id") or job.folder.read_summary().get("wandb_id")
        self.wandb_id: str = earlier or secrets.token_hex(6)

    def on_step_end(self, trainer: Trainer, module: LanguageModel) -> None:
        step, loss = trainer.global_step, module.sampled_loss
        if "val/loss" in module.metrics and (self.best_loss is None or loss < self.best_loss):
            self.best_loss = loss
            self.save(module, "best.ckpt", None)
        is_due = step % self.job.settings.train.save_every == 0
        if is_due or step == self.job.last_step or trainer.should_stop:
            self.save(module, "last.ckpt", self.training_state(module))

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.global_step > self.saved_step:  # another callback stopped the run
            self.save(module, "last.ckpt", self.training_state(module))

    def training_state(self, module: LanguageModel) -> dict[str, Any]:
        self.saved_step = module.global_step
        progress = {"step": module.global_step, "seconds": self.throughput.seconds}
        return {
            "optimizer": module.gathered(module.optimizer.named_state()),
            "scaler": module.scaler.state_dict() if module.scaler else None,
            "progress": progress | module.result | {"best_loss": self.best_loss},
            "warm_up": self.throughput.warm_up,
            "metrics": module.metrics if is_logged(module.trainer) else None,
            "settings": asdict(self.job.settings),
            "data_hash": self.corpus.data_hash,
            "wandb_id": self.wandb_id,
        }

    def save(self, module: LanguageModel, name: str, training: dict[str, Any] | None) -> None:
        """The first rank writes. Its failure is raised on all, so that none is left waiting."""
        self.throughput.pause()
        model, failure = module.model, None
        weights = module.gathered(model.state_dict())
        if module.trainer.is_global_zero:
            try:
                for key, _ in model.named_parameters():
                    module.require_finite(weights[key].sum().item(), "a weight", module.global_step)
                contents = checkpoint.pack(model.config, weights, self.corpus.tokenizer)
                contents |= {"training": training} if training else {}
                checkpoint.write(self.job.folder.path / name, contents)
            except (OSError, UserError) as error:
                failure = str(error)
        if failure := module.trainer.strategy.broadcast(failure):
            raise UserError(failure)

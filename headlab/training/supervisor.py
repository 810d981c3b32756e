"""What happens between steps: check, validate, log, save, and stop when asked."""

import math
import signal
import time
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from headlab import checkpoint
from headlab.data import Corpus
from headlab.errors import UserError

from .module import LanguageModel
from .optimizer import learning_rate
from .record import Progress, Record

MOST_OVERFLOWS = 30  # each halves the loss scale, so after these the scale is not the cause


class Supervisor(Callback):
    """Runs on every rank. Only the first has a `record`, and only it writes."""

    def __init__(
        self, module: LanguageModel, corpus: Corpus, progress: Progress, record: Record | None
    ) -> None:
        self.module, self.corpus, self.progress, self.record = module, corpus, progress, record
        self.train = module.settings.train
        self.last_step = min(self.train.steps, self.train.stop_after or self.train.steps)
        self.overflows = 0  # steps in a row
        self.received = 0  # a signal sent to this rank
        self.stopped_by = 0  # a signal that all ranks know of

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # In place of Lightning's handlers, which save nothing. It restores the old ones afterwards.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.receive)
        if pl_module.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self.clock = time.perf_counter()

    def receive(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        if number == signal.SIGINT:  # a second Ctrl-C does not wait
            signal.signal(number, signal.default_int_handler)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        module, progress, step = self.module, self.progress, self.module.steps_done
        if step == progress.step:
            return  # still accumulating
        loss, grad_norm, received = module.finish_step(self.received)
        # With fp16 an overflow in the gradient is routine: the scaler skips that step.
        self.overflows = 0 if math.isfinite(grad_norm) else self.overflows + 1
        routine = module.scaler and self.overflows < MOST_OVERFLOWS
        self.require_finite(loss if routine else loss + grad_norm, "the loss or its gradient")
        began, self.clock = self.clock, time.perf_counter()
        progress.step, progress.seconds = step, progress.seconds + self.clock - began

        last, progress.val_is_final = step == self.last_step, False
        self.stopped_by = received
        row = {"train/loss": loss, "train/grad_norm": grad_norm}
        row["train/lr"] = learning_rate(self.train, step)
        if last or step % self.train.eval_every == 0:
            row |= self.validate(last)
            self.clock = time.perf_counter()
        if self.record:
            self.record.step(
                row, "val/loss" in row or step == 1 or step % self.train.log_every == 0
            )
        if last or received or step % self.train.save_every == 0:
            self.save("last.ckpt", module.training_state())
            self.clock = time.perf_counter()
        trainer.should_stop = bool(received)

    def require_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            raise UserError(
                f"{what} became {value} at step {self.module.steps_done}. Checkpoints from before "
                f"that are untouched. Try a train.lr below {self.train.lr}, or a longer warm-up"
            )

    def validate(self, last: bool) -> dict[str, float]:
        tokens, progress = self.corpus.val, self.progress
        loss = self.module.validation_loss(tokens, self.train.eval_tokens)
        self.require_finite(loss, "the validation loss")
        if progress.best_loss is None or loss < progress.best_loss:
            progress.best_loss = loss
            self.save("best.ckpt", None)
        if last and len(tokens) - 1 > self.train.eval_tokens:
            loss = self.module.validation_loss(tokens, len(tokens))
        progress.val_loss, progress.val_is_final = loss, last
        progress.val_bpb = loss / math.log(2) * len(tokens) / self.corpus.val_bytes
        return {"val/loss": loss, "val/bpb": progress.val_bpb}

    def save(self, name: str, training: dict[str, Any] | None) -> None:
        """The first rank writes. Its failure is raised on all, so that none is left waiting."""
        model, failure = self.module.model, None
        weights = self.module.gathered(model.state_dict())
        if self.record:
            try:
                for tensor in weights.values():
                    self.require_finite(tensor.sum().item(), "a weight")
                contents = checkpoint.pack(model.config, weights, self.corpus.tokenizer)
                if training:
                    contents["training"] = training | self.record.state()
                checkpoint.write(self.record.folder.path / name, contents)
            except (OSError, UserError) as error:
                failure = str(error)
        if failure := self.module.trainer.strategy.broadcast(failure):
            raise UserError(failure)

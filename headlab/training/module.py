"""The Lightning module. For each step, Lightning calls these in order:

training_step              the loss of a micro-batch, whose gradient it then adds up
on_before_optimizer_step   sets the learning rate and clips the gradient
optimizer_step             updates the weights (optimizer.py), and notes the step's metrics
validation_step            every train.eval_every steps, for each validation batch
"""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from headlab.data import Task
from headlab.errors import UserError
from headlab.model import GPT

from .job import Job
from .optimizer import MuonAdamW, full_tensor, shard_like
from .schedule import learning_rate

MOST_OVERFLOWS = 30  # each halves fp16's loss scale, so after these the scale is not the cause


@dataclass
class Progress:
    """How far the run has come. last.ckpt keeps it."""

    step: int = 0
    seconds: float = 0.0  # spent in training steps
    initial_loss: float | None = None
    val_loss: float | None = None
    val_bpb: float | None = None
    val_is_final: bool = False  # those two are of this very step, over the whole split
    best_loss: float | None = None  # best.ckpt's
    scores: dict[str, Any] = field(default_factory=dict)  # a synthetic task's, for the summary


class LanguageModel(LightningModule):
    def __init__(self, job: Job, model: GPT, task: Task, saved: dict[str, Any]) -> None:
        """`saved` is the `training` part of the checkpoint to resume from, or empty."""
        super().__init__()
        self.job, self.settings, self.task, self.saved = job, job.settings, task, saved
        self.model = model.train()
        self.run_model: Callable[..., Tensor] = model.__call__
        self.progress = Progress(**saved.get("progress", {}))
        self.warm_up = saved.get("warm_up", [0, 0.0])  # steps and seconds that speeds leave out
        self.losses: list[Tensor] = []  # of this step's micro-batches, left on the device
        self.metrics: dict[str, float] = {}  # of the step that has just ended; empty during one
        self.overflows = 0  # steps in a row

    def configure_model(self) -> None:
        # All of this works in place, so the weights keep their names.
        model, mesh = self.model, self.device_mesh
        if self.settings.train.activation_checkpointing:
            for block in model.blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if mesh:
            from .distributed import shard

            shard(model, mesh["data_parallel"], self.job.hardware.precision)
        if self.settings.compile:  # one graph with the loss; FSDP cuts it where it gathers a block
            torch.compiler.reset()  # earlier runs of a sweep would use up the limit on recompiling
            # A task's many row lengths may pass that limit, which one graph makes an error.
            one_graph = model.capturable and not (mesh or self.settings.data.task)
            self.run_model = torch.compile(self.run_model, fullgraph=one_graph, dynamic=False)

    def configure_optimizers(self) -> MuonAdamW:
        self.optimizer = MuonAdamW(self.model, self.settings.optimizer, self.trainer.world_size)
        self.optimizer.set_lr(learning_rate(self.settings.train, self.global_step + 1))
        if self.saved:
            state = self.saved.pop("optimizer")
            for name, tensor in self.optimizer.named_state().items():
                tensor.copy_(shard_like(tensor, state[name]))
            if self.scaler and self.saved["scaler"]:
                self.scaler.load_state_dict(self.saved["scaler"])
        return self.optimizer

    def training_step(self, batch: tuple[Tensor, Tensor, int], index: int) -> Tensor:
        inputs, targets, counted = batch  # (B, T), (B, T), and the step's targets that count
        self.metrics = {}
        self.trainer.limit_val_batches = 0  # switches validation off, until `optimizer_step`
        if self.model.config.dropout or not self.model.capturable:
            # Seeded by its place in the run, so there is no random state to save.
            place = self.settings.seed, self.global_step, self.global_rank, len(self.losses)
            torch.manual_seed(zlib.crc32(repr(place).encode()))
        smoothing = self.settings.train.label_smoothing
        sums = self.run_model(inputs, targets=targets, label_smoothing=smoothing)
        smoothed, plain = (sums / counted).unbind()
        self.losses.append(plain.detach())
        # Lightning averages over micro-batches and ranks, and this is already a share of the mean.
        return smoothed * (self.trainer.accumulate_grad_batches * self.trainer.world_size)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.lr = learning_rate(self.settings.train, self.global_step + 1)
        self.optimizer.set_lr(self.lr)
        limit = self.settings.train.clip or math.inf
        norm = torch.nn.utils.clip_grad_norm_(self.optimizer.named.values(), limit)
        self.grad_norm = full_tensor(norm)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        # MuonAdamW.step, which first runs the last micro-batch's training_step and backward pass
        super().optimizer_step(*args, **kwargs)
        step = self.global_step + 1
        shares = [torch.stack(self.losses).sum(), self.grad_norm / self.trainer.world_size]
        loss, grad_norm = self.sum_over_ranks(torch.stack(shares))  # the one wait for the device
        self.losses.clear()
        # With fp16 an overflow in the gradient is routine: the scaler skips that step.
        self.overflows = 0 if math.isfinite(grad_norm) else self.overflows + 1
        routine = self.scaler and self.overflows < MOST_OVERFLOWS
        self.require_finite(loss if routine else loss + grad_norm, "the loss or its gradient", step)

        self.progress.step, self.progress.val_is_final = step, False
        if step == 1 and not self.settings.init:  # init= has validated before it
            self.progress.initial_loss = loss
        self.publish({"step": step, "tokens": step * self.job.tokens_per_step, "train/loss": loss})
        self.publish({"train/lr": self.lr, "train/grad_norm": grad_norm})
        # Lightning's own interval counts micro-batches, and would leave out the last step.
        if step % self.settings.train.eval_every == 0 or step == self.job.last_step:
            self.trainer.limit_val_batches = 1.0

    def on_validation_start(self) -> None:
        self.val_sums = torch.zeros(2, 2, dtype=torch.float64)  # each part's nats and targets

    def validation_step(self, batch: tuple[Tensor, Tensor, int], index: int) -> None:
        inputs, targets, part = batch
        nats = self.model(inputs, targets=targets)[1]
        self.val_sums[part] += torch.stack([nats, (targets >= 0).sum()]).cpu()

    def on_validation_epoch_end(self) -> None:
        if self.settings.data.task:
            from .accuracy import score

            score(self)
        if self.device_mesh:
            self.model.reshard()  # type: ignore[operator]  # the root would stay gathered
        nats, counted, all_nats, all_counted = self.sum_over_ranks(self.val_sums.flatten())
        self.sampled_loss = nats / counted  # picks best.ckpt, since every validation has it
        loss = all_nats / all_counted if all_counted else self.sampled_loss
        self.require_finite(loss, "the validation loss", self.global_step)
        bpb = loss / math.log(2) * self.task.tokens_per_byte
        self.publish({"val/loss": loss, "val/bpb": bpb})
        if self.trainer.sanity_checking:
            self.progress.initial_loss = loss
        else:
            self.progress.val_loss, self.progress.val_bpb = loss, bpb
            self.progress.val_is_final = self.global_step == self.job.last_step

    def teardown(self, stage: str) -> None:
        if self.trainer.world_size > 1:  # a launcher ends all ranks as soon as one exits non-zero
            self.trainer.strategy.barrier()
            torch.distributed.destroy_process_group()

    @property
    def is_logged(self) -> bool:
        """Whether the step that has just ended gets a row of metrics."""
        step = self.progress.step
        is_due = step == 1 or step % self.settings.train.log_every == 0
        return is_due or bool(self.trainer.limit_val_batches)

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def publish(self, metrics: Mapping[str, float]) -> None:
        """As `log_dict`, which would round them to fp32 and copy each to the device."""
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self.metrics |= finite
        self.trainer.callback_metrics.update({k: torch.tensor(v) for k, v in finite.items()})

    def sum_over_ranks(self, tensor: Tensor) -> list[float]:
        if self.trainer.world_size > 1:  # Lightning's `reduce` would add a barrier
            torch.distributed.all_reduce(tensor := tensor.to(self.device))
        return tensor.tolist()

    def gathered(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Full copies on the first rank's CPU, made one at a time. Every rank must call it."""
        full = ((name, full_tensor(tensor.detach())) for name, tensor in tensors.items())
        return {name: tensor.cpu() for name, tensor in full if self.trainer.is_global_zero}

    def require_finite(self, value: float, what: str, step: int) -> None:
        if math.isfinite(value):
            return
        cure = f"Try a train.lr below {self.settings.train.lr}, or a longer warm-up"
        if self.job.hardware.precision == "16-mixed":
            cure = (
                "The model overflows fp16, whose largest number is 65,504: use "
                "trainer.precision=bf16-mixed or 32-true. If that fails too, lower train.lr"
            )
        raise UserError(
            f"{what} became {value} at step {step}. Checkpoints from before that are untouched. "
            f"{cure}"
        )

"""The Lightning module: one training step, validation, and the state that a resumed run needs."""

import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.checkpoint import checkpoint

from headlab.evaluation import Tokens, summed_loss
from headlab.model import GPT

from .job import Job
from .optimizer import MuonAdamW, learning_rate
from .shards import shard_like, whole


class LanguageModel(LightningModule):
    def __init__(self, job: Job, model: GPT, first_step: int, saved: dict[str, Any]) -> None:
        """`saved` is what `training_state` gave at `first_step`, or empty."""
        super().__init__()
        self.settings, self.hardware = job.settings, job.hardware
        self.model, self.first_step, self.saved = model.train(), first_step, saved
        self.tokens_per_step = self.settings.train.batch_size * self.settings.model.context
        self.losses: list[Tensor] = []  # of this step's micro-batches, left on the device
        self.grad_norm = torch.zeros(())

    @property
    def steps_done(self) -> int:
        return self.first_step + self.global_step

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def configure_model(self) -> None:
        # All three work in place, so the weights keep their names.
        mesh = self.device_mesh["data_parallel"] if self.device_mesh else None
        for block in self.model.blocks:
            if self.settings.train.activation_checkpointing:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
            if self.settings.compile:
                block.forward = torch.compile(block.forward)
            if mesh:
                fully_shard(block, mesh=mesh)
        if mesh:
            fully_shard(self.model, mesh=mesh)

    def configure_optimizers(self) -> MuonAdamW:
        self.optimizer = MuonAdamW(self.model, self.settings.optimizer)
        if self.saved:
            state = self.saved.pop("optimizer")
            for name, tensor in self.optimizer.named_state().items():
                tensor.copy_(shard_like(tensor, state[name]))
            if self.scaler and self.saved["scaler"]:
                self.scaler.load_state_dict(self.saved["scaler"])
        return self.optimizer

    def training_step(self, batch: Tensor, index: int) -> Tensor:
        if self.model.config.dropout:  # seeded by its place in the run, so there is no RNG to save
            place = self.settings.seed, self.steps_done, self.global_rank, len(self.losses)
            torch.manual_seed(zlib.crc32(repr(place).encode()))
        smoothing = self.settings.train.label_smoothing
        sums: Tensor = self.model(batch[:, :-1], targets=batch[:, 1:], label_smoothing=smoothing)
        objective, loss = (sums / self.tokens_per_step).unbind()
        self.losses.append(loss.detach())
        # Lightning averages over micro-batches and ranks, and this is already a share of the mean.
        return objective * (self.hardware.accumulation * self.hardware.ranks)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(self.settings.train, self.steps_done + 1)
        limit = self.settings.train.clip or float("inf")
        params = self.optimizer.named.values()
        self.grad_norm = whole(torch.nn.utils.clip_grad_norm_(params, limit))

    def finish_step(self, signal: int) -> tuple[float, float, int]:
        """The step's loss, its gradient norm, and a signal that any rank received.

        This is the one place where a step waits for its device.
        """
        loss = torch.stack(self.losses).sum()
        self.losses.clear()
        flags = [torch.full_like(loss, number) for number in (signal, bool(signal))]
        shares = torch.stack([loss, self.grad_norm / self.hardware.ranks, *flags])
        total, grad_norm, signals, senders = self.sum_over_ranks(shares).tolist()
        return total, grad_norm, round(signals / max(senders, 1))

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.hardware.ranks > 1:  # Lightning's `reduce` would add a barrier
            torch.distributed.all_reduce(tensor)
        return tensor

    def validation_loss(self, tokens: Tokens, limit: int) -> float:
        """Nats a token, over all of `tokens` or over evenly spread windows of about `limit`."""
        context, ranks, end = self.settings.model.context, self.hardware.ranks, len(tokens) - 1
        starts = list(range(0, end, context * -(-end // limit)))
        predicted = sum(min(context, end - start) for start in starts)
        # FSDP needs as many calls on each rank, so the last ones get a window with no targets.
        mine = (starts + [len(tokens)] * (-len(starts) % ranks))[self.global_rank :: ranks]
        rows = self.settings.train.batch_size // (ranks * self.hardware.accumulation)
        self.model.eval()
        with self.trainer.precision_plugin.forward_context():
            total = summed_loss(self.model, tokens, context, mine, rows)
        self.model.train()
        if isinstance(self.model, FSDPModule):
            self.model.reshard()  # the root stays gathered until a backward pass
        return self.sum_over_ranks((total / predicted).float().to(self.device)).item()

    def gathered(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole copies on the first rank's CPU, made one at a time. Every rank must call it."""
        wholes = ((name, whole(tensor.detach())) for name, tensor in tensors.items())
        return {name: tensor.cpu() for name, tensor in wholes if self.trainer.is_global_zero}

    def training_state(self) -> dict[str, Any]:
        return {
            "optimizer": self.gathered(self.optimizer.named_state()),
            "scaler": self.scaler.state_dict() if self.scaler else None,
        }

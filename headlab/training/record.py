"""What a run tells its user: the progress bar, metrics.csv, summary.json and W&B."""

import math
import secrets
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch
from tqdm import tqdm

from headlab import tracking
from headlab.data import Corpus
from headlab.model import ModelConfig, cache_elements_per_token, count_parameters, forward_flops

from .job import Job
from .shape import head_config


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0  # in training steps: validation and saving are left out
    val_loss: float | None = None
    val_bpb: float | None = None
    val_is_final: bool = False  # taken at this step, over the whole split
    best_loss: float | None = None


class Record:
    def __init__(
        self,
        job: Job,
        corpus: Corpus,
        config: ModelConfig,
        progress: Progress,
        wandb_id: str | None = None,
    ) -> None:
        self.job, self.folder, self.progress = job, job.folder, progress
        settings, hardware, context = job.settings, job.hardware, job.settings.model.context
        self.tokens_per_step = settings.train.batch_size * context
        self.logged = progress.step, progress.seconds
        self.on_cuda = hardware.accelerator == "cuda"
        device = torch.cuda.get_device_name() if self.on_cuda else hardware.accelerator
        earlier = self.folder.read_summary()
        # The settings of a pruned model give its heads as they were before.
        pruned = sum(config.heads - sum(sizes) for sizes in config.groups or ())
        self.facts: dict[str, Any] = {
            "head_config": head_config(settings) + f"-pruned{pruned}" * bool(pruned),
            "attn": settings.attn.kind,
            **{key: getattr(settings, key) for key in ("heads", "kv_heads", "head_dim", "seed")},
            "params": count_parameters(config),
            "kv_elements_per_token": cache_elements_per_token(config),
            "flops_per_token": forward_flops(config, context) // context,
            "tokenizer": corpus.tokenizer.kind,
            "data_hash": corpus.data_hash,
            "val_hash": corpus.val_hash,
            "documents": corpus.documents,
            "bytes": corpus.bytes,
            "train_tokens": len(corpus.train),
            "val_tokens": len(corpus.val),
            "passes": settings.train.steps * self.tokens_per_step / len(corpus.train),
            "device": f"{hardware.ranks} x {device}, {hardware.precision}",
            "wandb_id": wandb_id or earlier.get("wandb_id") or secrets.token_hex(6),
            "command": earlier.get("command", job.command),
        }

    def start(self) -> None:
        settings, facts = self.job.settings, self.facts
        self.folder.write_settings(settings)
        self.folder.rewind_metrics(self.progress.step)
        self.folder.write_summary(self.summary("running"))
        print(
            f"{facts['head_config']}, seed {settings.seed}: {facts['params']:,} parameters "
            f"on {facts['device']}\n"
            f"Data: {facts['documents']:,} document(s), {facts['bytes']:,} bytes, "
            f"{facts['train_tokens']:,} training and {facts['val_tokens']:,} validation tokens\n"
            f"Plan: {settings.train.steps:,} steps of {self.tokens_per_step:,} tokens, "
            f"{facts['passes']:.2f} passes"
            + (f", going on after step {self.progress.step:,}" if self.progress.step else ""),
            flush=True,
        )
        # `attn` is a plain name here, so that W&B can group and filter by it.
        config = asdict(settings) | {
            "attn": settings.attn.kind,
            "head_config": facts["head_config"],
        }
        config |= {"latent_dim": settings.attn.latent_dim, "rope_dim": settings.attn.rope_dim}
        config |= {key: facts[key] for key in ("params", "kv_elements_per_token", "data_hash")}
        self.run = tracking.start_run(
            **asdict(settings.wandb),
            name=self.folder.path.name if self.job.sweep else facts["head_config"],
            job_type=facts["head_config"],
            folder=self.folder.path,
            config=config,
            run_id=facts["wandb_id"],
        )
        self.run.define_metric("*", step_metric="step")
        self.bar = tqdm(
            total=settings.train.steps,
            initial=self.progress.step,
            bar_format="{percentage:3.0f}%|{bar}| {n}/{total}{postfix}, {remaining} left",
            disable=None,  # when the output is no terminal
            leave=False,
        )

    def step(self, row: dict[str, float], log: bool) -> None:
        step, seconds = self.progress.step, self.progress.seconds
        rate = (step - self.logged[0]) * self.tokens_per_step / (seconds - self.logged[1])
        status = f"loss {row['train/loss']:.3f}, {rate:,.0f} tokens/s"
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update()
        if not log:
            return
        self.logged = step, seconds
        row = row | {"step": step, "tokens": step * self.tokens_per_step}
        row["train/tokens_per_second"] = rate
        row["train/tflops"] = 3 * self.facts["flops_per_token"] * rate / 1e12
        if self.on_cuda:
            row["gpu/peak_memory_gib"] = torch.cuda.max_memory_allocated() / 2**30
            with suppress(Exception):  # NVIDIA's library may be missing, and has errors of its own
                row["gpu/utilisation"] = torch.cuda.utilization() / 100
        row = {name: value for name, value in row.items() if math.isfinite(value)}
        self.folder.append_metrics(row)
        self.run.log(row)
        if "val/loss" in row:
            left = (self.job.settings.train.steps - step) * seconds / step
            self.bar.write(
                f"step {step:,}: validation {row['val/loss']:.4f}, {status}, "
                f"{tqdm.format_interval(left)} left"
            )
            sys.stdout.flush()

    def state(self) -> dict[str, Any]:
        """What last.ckpt needs besides the optimizer."""
        return {
            "progress": asdict(self.progress),
            "settings": asdict(self.job.settings),
            **{key: self.facts[key] for key in ("data_hash", "wandb_id")},
        }

    def summary(self, status: str, error: str | None = None) -> dict[str, Any]:
        progress = self.progress
        tokens = progress.step * self.tokens_per_step
        return self.facts | {
            "status": status,
            "error": error,
            "steps": progress.step,
            "tokens": tokens,
            "val_loss": progress.val_loss,
            "val_bpb": progress.val_bpb,
            "best_val_loss": progress.best_loss,
            "train_seconds": progress.seconds,
            "tokens_per_second": tokens / progress.seconds if progress.seconds else None,
        }

    def finish(self, status: str, error: str | None = None) -> None:
        self.bar.close()
        summary = self.summary(status, error)
        try:
            self.folder.write_summary(summary)
        finally:  # an unfinished W&B run would swallow the next job of a sweep
            self.run.summary.update({k: summary[k] for k in ("status", "val_loss", "val_bpb")})
            self.run.finish(exit_code=int(status in ("failed", "interrupted")))

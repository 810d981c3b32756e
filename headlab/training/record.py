"""A run's start and end, as its folder, W&B and the terminal get them."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from headlab import checkpoint, devices
from headlab.model import (
    Generation,
    ModelError,
    Sampling,
    cache_bytes,
    cache_bytes_per_token,
    cache_elements_per_token,
    count_parameters,
    forward_flops,
)
from headlab.wording import command_line, offline_hint, short_path, show, size

from .callbacks import StopOnSignal
from .job import Job
from .module import LanguageModel
from .tracking import WandbRun, wandb_config


class RunRecord(Callback):
    """Keeps summary.json. Every rank has the summary, and the first writes and prints."""

    def __init__(
        self, module: LanguageModel, unused: dict[str, int], wandb: WandbRun, stop: StopOnSignal
    ) -> None:
        self.module, self.job, self.wandb, self.stop = module, module.job, wandb, stop
        self.summary = facts(module, unused)
        self.is_writing = False

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        if not trainer.is_global_zero:
            return
        folder, settings = self.job.folder, asdict(self.job.settings)
        show(opening(self.job, self.summary, module.progress.step))
        folder.write_settings(settings)
        self.is_writing = True
        self.update("running")
        config = wandb_config(settings, self.summary)
        self.wandb.start(folder.path.name if self.job.sweep else config["head_config"], config)
        for logger in trainer.loggers:
            logger.log_hyperparams(config)

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        finished = module.progress.step == module.settings.train.steps
        self.update("finished" if finished else "interrupted" if self.stop.number else "paused")
        if self.is_writing:
            self.is_writing = False
            self.wandb.finish(self.summary)
            show(closing(self.job, module.task, self.summary))

    def on_exception(self, trainer: Trainer, module: Any, error: BaseException) -> None:
        status = "failed" if isinstance(error, Exception) else "interrupted"
        if self.is_writing:
            with suppress(OSError):  # it must not hide the first error
                self.update(status, str(error) if status == "failed" else None)
            self.wandb.finish(self.summary)

    def update(self, status: str, error: str | None = None) -> None:
        progress, (slow_steps, slow_seconds) = self.module.progress, self.module.warm_up
        steps, seconds = progress.step, progress.seconds
        if steps > slow_steps:
            steps, seconds = steps - slow_steps, seconds - slow_seconds
        tokens = progress.step * self.job.tokens_per_step
        self.summary |= {
            "status": status,
            "error": error,
            "steps": progress.step,
            "tokens": tokens,
            "train_flops": 3 * tokens * self.summary["flops_per_token"],
            "initial_loss": progress.initial_loss,
            "val_loss": progress.val_loss,
            "val_bpb": progress.val_bpb,
            "best_val_loss": progress.best_loss,
            **progress.scores,
            "train_seconds": progress.seconds,
            "tokens_per_second": steps * self.job.tokens_per_step / seconds if seconds else None,
            "wandb_id": self.wandb.run_id,
        }
        if self.is_writing:
            self.job.folder.write_summary(self.summary)


def facts(module: LanguageModel, unused: dict[str, int]) -> dict[str, Any]:
    """The part of summary.json that training does not change."""
    job, task, config = module.job, module.task, module.model.config
    settings, hardware, before = job.settings, job.hardware, job.folder.read_summary()
    context = settings.model.context
    device = (
        torch.cuda.get_device_name() if hardware.accelerator == "cuda" else hardware.accelerator
    )
    return {
        "head_config": config.name,
        "attn": config.layout.kind,
        **{key: getattr(config, key) for key in ("heads", "kv_heads", "head_dim")},
        "seed": settings.seed,
        "params": count_parameters(config, sum(unused.values())),
        "unused_weights": list(unused),
        "kv_elements_per_token": cache_elements_per_token(config),
        "kv_bytes_per_token": cache_bytes_per_token(config),
        "kv_cache_bytes": cache_bytes(config, context),
        "flops_per_token": forward_flops(config, context) // context,
        "tokenizer": task.tokenizer.kind,
        **task.summary,
        "passes": settings.train.steps * job.tokens_per_step / task.summary["train_tokens"],
        "device": f"{hardware.ranks} x {device}, {hardware.precision}",
        "workers": max(job.workers, before.get("workers", 1)),
        "command": before.get("command", job.command),
        "swept": before.get("swept") if before else job.swept,
    }


def opening(job: Job, facts: dict[str, Any], step: int) -> str:
    settings, hardware, tokens = job.settings, job.hardware, job.tokens_per_step
    data = "{documents:,} document(s), {bytes:,} bytes, "
    data += "{train_tokens:,} training and {val_tokens:,} validation tokens"
    if settings.data.task:
        data = settings.data.task + ", with new examples at each step and {documents:,} to test on"
    lines = [
        "{head_config}, seed {seed}: {params:,} parameters on {device}".format(**facts),
        f"Data: {data.format(**facts)}",
        f"Plan: {settings.train.steps:,} steps of {tokens:,} tokens, {facts['passes']:.2f} passes",
    ]
    if hardware.accumulation > 1:
        lines[-1] += f", in {hardware.accumulation} micro-batches per device"
    if facts["unused_weights"]:
        names = ", ".join(facts["unused_weights"])
        lines.append(f"These weights get no gradient, so they are not counted: {names}")
    if step:
        lines.append(f"Resuming after step {step:,}")
    elif job.folder.holds_run():
        lines.append("It was stopped before its first save: starting again")
    present = devices.cuda_cards() if hardware.accelerator == "cuda" else 0
    if settings.trainer.devices == "auto" and hardware.devices < present:
        lines.append(
            f"Using {hardware.devices} of {present} GPUs for a step of {tokens:,} tokens. "
            "To use more, raise train.batch_size or set trainer.devices"
        )
    return "\n".join(lines)


def closing(job: Job, task: Any, summary: dict[str, Any]) -> str:
    folder = short_path(job.folder.path)
    if summary["status"] != "finished":
        how = "" if job.sweep else f" To resume:\n  {command_line('train', f'resume={folder}')}"
        return f"Saved at step {summary['steps']:,}.{how}"
    text = "Validation loss {val_loss:.4f} ({val_bpb:.4f} bits per byte)".format(**summary)
    if job.settings.data.task:
        from .accuracy import score_table

        text = score_table(task.rules.unit, summary)
    if job.settings.init and summary["initial_loss"] is not None:
        text += f", from {summary['initial_loss']:.4f} before training"
    text += f"\nKV cache: {size(summary['kv_cache_bytes'])} for {job.settings.model.context:,} "
    text += "tokens in its quantised format\n" if job.config.cache_bits else "tokens in 16-bit\n"
    if job.sweep:
        return text
    if not job.settings.data.task:
        text += f"\n{short_sample(job)}".replace("\n", "\n  | ") + "\n\n"
    if hint := offline_hint(job.folder.path, "wandb"):
        text += hint + "\n"
    if job.settings.data.task:
        return f"{text}Saved in {folder}"
    return f"{text}Next: {command_line('sample', '--ckpt', folder)}"


def short_sample(job: Job) -> str:
    model, tokenizer = checkpoint.load(job.folder.path)
    sampling = Sampling(temperature=0.8, top_k=40, seed=job.settings.seed)
    prompt = [tokenizer.eot_id if tokenizer.start_id is None else tokenizer.start_id]
    steps = Generation(model, [prompt], 64, sampling, vocab_size=tokenizer.vocab_size)
    try:
        return tokenizer.decode(step[0] for step in steps).strip("\n").expandtabs(4)
    except ModelError as error:  # its logits are not finite
        return f"(sampling failed: {error})"

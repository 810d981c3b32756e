"""A run's first and last words: in its folder, in W&B and on the terminal."""

import signal
import sys
import textwrap
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict
from typing import Any

import torch

from headlab import checkpoint
from headlab.errors import UserError
from headlab.launch.ranks import exit_by
from headlab.model import (
    Generation,
    Sampling,
    cache_bytes,
    cache_bytes_per_token,
    cache_elements_per_token,
    count_parameters,
    forward_flops,
)
from headlab.wording import command_line, offline_hint, short_path, size

from .callbacks import Checkpoints, StopOnSignal
from .hardware import is_first_rank
from .job import Job
from .loggers import MetricsFile
from .module import LanguageModel
from .shape import head_config
from .start import Start
from .tracking import WandbRun, wandb_config


class RunRecord:
    """Every rank has one. Only the first rank's writes and prints."""

    def __init__(
        self,
        job: Job,
        start: Start,
        module: LanguageModel,
        stop: StopOnSignal,
        checkpoints: Checkpoints,
        loggers: Sequence[Any],
    ) -> None:
        self.job, self.start, self.module = job, start, module
        self.stop, self.checkpoints, self.folder = stop, checkpoints, job.folder
        self.wandb = WandbRun(job.settings.wandb, job.folder.path, checkpoints.wandb_id)
        self.loggers = [*loggers, *([MetricsFile(job.folder), self.wandb] * is_first_rank())]
        self.summary = facts(job, module) | {"wandb_id": checkpoints.wandb_id}
        before = job.folder.read_summary()
        self.summary["command"] = before.get("command", job.command)
        self.summary["swept"] = before.get("swept") if before else job.swept
        self.summary["workers"] = max(job.workers, before.get("workers", 1))

    def __enter__(self) -> None:
        self.lock = ExitStack()
        if not is_first_rank():
            return
        with ExitStack() as held:
            held.enter_context(self.folder.lock())
            self.start.require_current()
            self.folder.write_settings(asdict(self.job.settings))
            self.folder.rewind_metrics(self.start.step, self.start.saved.get("metrics"))
            self.update("running")
            print(opening(self.job, self.start, self.summary), flush=True)
            config = wandb_config(asdict(self.job.settings), self.summary)
            name = self.folder.path.name if self.job.sweep else config["head_config"]
            self.wandb.start(name, config)
            for logger in self.loggers:
                logger.log_hyperparams(config)
            self.lock = held.pop_all()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        exhausted = is_out_of_memory(error)
        message = memory_advice(self.job) if exhausted else error and (str(error) or repr(error))
        if error:
            status = "failed" if isinstance(error, Exception) else "interrupted"
        elif self.checkpoints.saved_step == self.job.settings.train.steps:
            status = "finished"
        else:
            status = "interrupted" if self.stop.agreed else "paused"
        with self.lock:
            try:
                with (
                    suppress(OSError) if error else nullcontext()
                ):  # it must not hide the first error
                    self.update(status, message or None)
            finally:
                self.wandb.finish(self.summary)
        if exhausted:
            raise UserError(message) from error
        if isinstance(error, SystemExit):  # Lightning met a signal first, and would exit with 0
            sys.exit(128 + signal.SIGINT)

    def update(self, status: str, error: str | None = None) -> None:
        throughput, result = self.checkpoints.throughput, self.module.result
        tokens, rate = throughput.steps * self.module.tokens_per_step, throughput.steps_per_second
        self.summary |= {
            "status": status,
            "error": error,
            "steps": throughput.steps,
            "tokens": tokens,
            "train_flops": 3 * tokens * self.summary["flops_per_token"],
            "val_loss": result["val_loss"],
            "val_bpb": result["val_bpb"],
            "best_val_loss": self.checkpoints.best_loss,
            "train_seconds": throughput.seconds,
            "tokens_per_second": rate and rate * self.module.tokens_per_step,
        }
        if is_first_rank():
            self.folder.write_summary(self.summary)

    def report(self) -> None:
        """The result, a sample and what to type next. After a signal, it exits."""
        finished = self.summary["status"] == "finished"
        # A signal during the last step leaves the run finished, and still has to end a sweep.
        number = (self.stop.agreed or self.stop.received) if self.job.sweep or not finished else 0
        if is_first_rank():
            print(closing(self.job, self.summary, stopped=bool(number) or not finished), flush=True)
        if self.job.hardware.ranks > 1:  # a launcher ends all ranks as soon as one exits non-zero
            self.module.trainer.strategy.barrier()
            torch.distributed.destroy_process_group()
        if number:
            exit_by(number)


def facts(job: Job, module: LanguageModel) -> dict[str, Any]:
    """The part of summary.json that training does not change."""
    settings, hardware, corpus, config = (
        job.settings,
        job.hardware,
        module.corpus,
        module.model.config,
    )
    context, on_cuda = settings.model.context, hardware.accelerator == "cuda"
    device = torch.cuda.get_device_name() if on_cuda else hardware.accelerator
    return {
        "head_config": head_config(settings, config),
        "attn": settings.attn["kind"],
        **{key: getattr(settings, key) for key in ("heads", "kv_heads", "head_dim", "seed")},
        "params": count_parameters(config),
        "kv_elements_per_token": cache_elements_per_token(config),
        "kv_bytes_per_token": cache_bytes_per_token(config),
        "kv_cache_bytes": cache_bytes(config, context),
        "flops_per_token": forward_flops(config, context) // context,
        "tokenizer": corpus.tokenizer.kind,
        **{key: getattr(corpus, key) for key in ("data_hash", "val_hash", "documents", "bytes")},
        "train_tokens": len(corpus.train),
        "val_tokens": len(corpus.val),
        "passes": settings.train.steps * module.tokens_per_step / len(corpus.train),
        "device": f"{hardware.ranks} x {device}, {hardware.precision}",
    }


def opening(job: Job, start: Start, facts: dict[str, Any]) -> str:
    settings, hardware = job.settings, job.hardware
    tokens = settings.train.batch_size * settings.model.context
    lines = [
        f"{facts['head_config']}, seed {settings.seed}: {facts['params']:,} parameters "
        f"on {facts['device']}",
        f"Data: {facts['documents']:,} document(s), {facts['bytes']:,} bytes, "
        f"{facts['train_tokens']:,} training and {facts['val_tokens']:,} validation tokens",
        f"Plan: {settings.train.steps:,} steps of {tokens:,} tokens, {facts['passes']:.2f} passes",
    ]
    if hardware.accumulation > 1:
        lines[-1] += f", in {hardware.accumulation} micro-batches per device"
    if start.resuming:
        saved = f"Resuming after step {start.step:,}"
        lines.append(
            saved if start.step else "It was stopped before its first save: starting again"
        )
    if hardware.idle:
        present = hardware.devices + hardware.idle
        lines.append(
            f"Using {hardware.devices} of {present} GPUs: a step of {tokens:,} tokens keeps no "
            f"more busy. Raise train.batch_size, or set trainer.devices={present}"
        )
    return "\n".join(lines)


def closing(job: Job, summary: dict[str, Any], stopped: bool) -> str:
    folder = short_path(job.folder.path)
    if stopped:
        arguments = [f"resume={folder}"]
        if job.sweep:
            arguments = job.sweep_again
        return (
            f"Saved at step {summary['steps']:,}. To resume:\n  {command_line('train', *arguments)}"
        )
    quantised = summary["kv_bytes_per_token"] != 2 * summary["kv_elements_per_token"]
    lines = [
        f"Validation loss {summary['val_loss']:.4f} ({summary['val_bpb']:.4f} bits per byte)",
        f"KV cache: {size(summary['kv_cache_bytes'])} for {job.settings.model.context:,} tokens "
        + ("in its quantised format\n" if quantised else "in 16-bit\n"),
    ]
    if not job.sweep:
        lines.append(textwrap.indent(short_sample(job), "  | ", lambda line: True) + "\n")
        if any(job.folder.path.glob("wandb/offline-run-*")):
            lines.append(offline_hint(job.folder.path, "wandb"))
        lines.append(f"Next: {command_line('sample', '--ckpt', folder)}")
    return "\n".join(lines)


def short_sample(job: Job) -> str:
    model, tokenizer = checkpoint.load(job.folder.path)
    sampling = Sampling(temperature=0.8, top_k=40, seed=job.settings.seed)
    prompt = [tokenizer.eot_id if tokenizer.start_id is None else tokenizer.start_id]
    try:
        steps = Generation(model, [prompt], 64, sampling, vocab_size=tokenizer.vocab_size)
        return tokenizer.decode(step[0] for step in steps).strip("\n")
    except Exception as error:  # a new kind of attention may train before it can decode
        return f"(sampling failed: {error!r})"


def is_out_of_memory(error: BaseException | None) -> bool:
    # The allocators of the CPU and of MPS raise a plain RuntimeError.
    words = ("out of memory", "can't allocate memory")
    by_text = isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    return by_text or isinstance(error, torch.OutOfMemoryError | MemoryError)


def memory_advice(job: Job) -> str:
    rows = -(-job.settings.train.batch_size // (job.hardware.ranks * job.hardware.accumulation))
    smaller = f"train.micro_batch_size={rows // 2}, which gives the same result"
    return (
        f"out of memory with {rows} sequence(s) on a device at once. "
        f"Try {smaller if rows > 1 else 'a shorter model.context (train.micro_batch_size is 1)'}; "
        "or train.activation_checkpointing=true; or trainer.strategy=fsdp on several devices"
    )

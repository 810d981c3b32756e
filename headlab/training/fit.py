"""One run, from its settings to its last words. Every rank goes through this."""

import logging
import sys
import warnings
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import environments
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy

from headlab import checkpoint
from headlab.data import Corpus, prepare
from headlab.errors import UserError
from headlab.model import GPT

from . import closing
from .batches import Batches
from .hardware import find_cluster, is_first_rank
from .job import MAY_CHANGE, Job, refuse_changes
from .module import LanguageModel
from .record import Progress, Record
from .settings import flatten
from .shape import model_config
from .supervisor import Supervisor


def fit(job: Job) -> None:
    first, folder = is_first_rank(), job.folder
    model, corpus, saved = starting_point(job)
    progress = Progress(**saved.get("progress", {}))
    module = LanguageModel(job, model, progress.step, saved)
    record = Record(job, corpus, model.config, progress) if first else None
    supervisor = Supervisor(module, corpus, progress, record)
    if supervisor.last_step < progress.step:
        raise UserError(f"{folder.path} is at step {progress.step}: past train.steps or stop_after")
    trainer = make_trainer(job, supervisor, supervisor.last_step - progress.step)
    if record:
        record.facts["wandb_id"] = saved.get("wandb_id", record.facts["wandb_id"])
        record.start()
    try:
        if trainer.max_steps:
            trainer.fit(module, datamodule=Batches(job, corpus, progress.step))
    except BaseException as error:
        message = str(error) or type(error).__name__
        if isinstance(error, torch.OutOfMemoryError):
            message = closing.out_of_memory(job)
        if record:
            with suppress(OSError):  # a full disk must not hide the first error
                record.finish("failed" if isinstance(error, Exception) else "interrupted", message)
        if isinstance(error, torch.OutOfMemoryError):
            raise UserError(message) from error
        raise
    if record:
        done = progress.step == job.settings.train.steps
        record.finish("finished" if done else "interrupted" if supervisor.stopped_by else "paused")
        closing.report(job, record.run)
    if torch.distributed.is_initialized():
        trainer.strategy.barrier()  # a launcher ends all ranks as soon as one exits non-zero
        torch.distributed.destroy_process_group()
    if supervisor.stopped_by:
        sys.exit(128 + supervisor.stopped_by)


def starting_point(job: Job) -> tuple[GPT, Corpus, dict[str, Any]]:
    """The model, the tokens, and what a resumed run had saved."""
    settings, last = job.settings, job.folder.path / "last.ckpt"
    saved: dict[str, Any] = {}
    if (settings.resume or job.sweep) and last.exists():
        contents = checkpoint.read(last)
        model, tokenizer = checkpoint.unpack(contents, last)
        saved = contents.get("training") or {}
        if not saved:
            raise UserError(f"{last} holds weights alone. Start a new run from it with init=")
        now = flatten(asdict(settings))
        fixed = [key for key in now if not key.startswith((*MAY_CHANGE, "train.steps"))]
        refuse_changes(str(last), flatten(saved["settings"]), now, fixed, "Restore config.yaml")
        corpus = prepare(settings.data, tokenizer)
        if corpus.data_hash != saved["data_hash"]:
            raise UserError(
                f"the data has changed since {last} was saved: data_hash was {saved['data_hash']} "
                f"and is {corpus.data_hash}. Point data.path at the old text, or use init="
            )
    elif settings.init:
        model, tokenizer = checkpoint.load(settings.init)
        context = max(model.config.context, settings.model.context)
        config = replace(model.config, dropout=settings.model.dropout, context=context)
        model = GPT.from_weights(config, model.state_dict())
        corpus = prepare(settings.data, tokenizer)
    else:
        corpus = prepare(settings.data, settings.tokenizer)
        model = GPT(model_config(settings, corpus.tokenizer.vocab_size), settings.seed)
    corpus.require(settings.model.context)
    return model, corpus, saved


def make_trainer(job: Job, supervisor: Supervisor, steps: int) -> Trainer:
    hardware, cluster = job.hardware, find_cluster()
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec|but not used).*")
    if hardware.accelerator == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32

    strategy: Strategy | str = "auto"
    environment: environments.ClusterEnvironment = environments.LightningEnvironment()
    if cluster and hardware.ranks > 1:
        environment = environments.TorchElasticEnvironment()
        if cluster.launcher == "SLURM":
            environment = environments.SLURMEnvironment(auto_requeue=False)
        if job.settings.trainer.strategy == "fsdp":
            strategy = ModelParallelStrategy(hardware.ranks, tensor_parallel_size=1)
        else:
            pruned = supervisor.module.model.config.groups is not None
            strategy = DDPStrategy(gradient_as_bucket_view=True, find_unused_parameters=pruned)
    trainer = Trainer(
        accelerator=hardware.accelerator,
        devices=hardware.devices,
        num_nodes=hardware.nodes,
        strategy=strategy,
        plugins=[environment],
        precision=hardware.precision,  # type: ignore[arg-type]
        max_steps=steps,
        accumulate_grad_batches=hardware.accumulation,
        callbacks=[supervisor],
        # The supervisor does these, in optimizer steps and with atomic saves.
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    # Lightning would wait for the device on every micro-batch, to share a signal it never gets.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    return trainer


def fit_alone(job: Job) -> None:
    """`fit`, with the first rank holding the folder's lock."""
    first = is_first_rank()
    with job.folder.lock() if first else nullcontext():
        if first and not (job.settings.resume or job.sweep):
            job.folder.refuse_overwrite()
        fit(job)

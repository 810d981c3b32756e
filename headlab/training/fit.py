"""One run, from its settings to its last words. Every rank goes through this."""

import gc
import logging
import re
import signal
import sys
import warnings
from contextlib import suppress
from typing import Any

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy

from headlab.data import Corpus
from headlab.errors import UserError
from headlab.model import GPT

from . import closing
from .batches import Batches
from .hardware import find_cluster, is_first_rank
from .job import Job
from .module import LanguageModel
from .record import Progress, Record
from .supervisor import Supervisor

OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")  # CUDA and MPS; the CPU


def fit(job: Job, model: GPT, corpus: Corpus, saved: dict[str, Any]) -> None:
    first, folder = is_first_rank(), job.folder
    progress = Progress(**saved.get("progress", {}))
    module = LanguageModel(job, model, progress.step, saved)
    record = Record(job, corpus, model.config, progress, saved.get("wandb_id")) if first else None
    supervisor = Supervisor(module, corpus, progress, record)
    if supervisor.last_step < progress.step + (not progress.val_is_final):
        raise UserError(
            f"{folder.path} is already at step {progress.step}: "
            "train.steps and train.stop_after must be above that"
        )
    trainer = make_trainer(job, supervisor, supervisor.last_step - progress.step)
    if record:
        record.start()
    try:
        if trainer.max_steps:
            trainer.fit(module, datamodule=Batches(job, corpus, progress.step))
    except BaseException as error:
        exhausted = isinstance(error, RuntimeError) and OUT_OF_MEMORY.search(str(error))
        message = closing.out_of_memory(job) if exhausted else str(error) or type(error).__name__
        if record:
            with suppress(OSError):  # a full disk must not hide the first error
                record.finish("failed" if isinstance(error, Exception) else "interrupted", message)
        if exhausted:
            raise UserError(message) from error
        if isinstance(error, SystemExit):  # Lightning met a signal first, and would exit with 0
            sys.exit(128 + signal.SIGINT)
        raise
    done = progress.step == job.settings.train.steps
    # A signal during the last step leaves the run finished, and still has to end a sweep.
    stop = (supervisor.stopped_by or supervisor.received) if job.sweep or not done else 0
    if record:
        record.finish("finished" if done else "interrupted" if stop else "paused")
        closing.report(job, record.run, stopped=bool(stop) or not done)
    if torch.distributed.is_initialized():
        trainer.strategy.barrier()  # a launcher ends all ranks as soon as one exits non-zero
        torch.distributed.destroy_process_group()
    if stop:
        sys.exit(128 + stop)


def make_trainer(job: Job, supervisor: Supervisor, steps: int) -> Trainer:
    hardware, cluster = job.hardware, find_cluster()
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec|but not used).*")
    # In a sweep, earlier runs have used up the limit on recompiling, and left their memory behind.
    if job.settings.compile:
        torch.compiler.reset()
    if job.sweep:
        gc.collect()
    if hardware.accelerator == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32

    strategy: Strategy | str = "auto"
    environment: ClusterEnvironment = LightningEnvironment()
    if cluster and hardware.ranks > 1:
        environment = TorchElasticEnvironment()
        if cluster.launcher == "SLURM":
            environment = SLURMEnvironment(auto_requeue=False)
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

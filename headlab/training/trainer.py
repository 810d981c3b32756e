"""The Trainer's remaining arguments, and the two places where headlab reaches into it."""

import gc
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy

from headlab.model import GPT, keep_freed_memory

from .hardware import find_cluster
from .job import Job

NOT_OUR_CASE = "does not have many workers|LeafSpec|but not used|and overriding|Setting `Trainer"


def trainer_options(job: Job, model: GPT, callbacks: Sequence[Any]) -> dict[str, Any]:
    prepare_process(job)
    cluster, ranks = find_cluster(), job.hardware.ranks
    strategy: Strategy | str = "auto"
    environment: ClusterEnvironment = LightningEnvironment()
    if cluster and ranks > 1:
        environment = TorchElasticEnvironment()
        if cluster.launcher == "SLURM":
            environment = SLURMEnvironment(auto_requeue=False)
        if job.settings.trainer.strategy == "fsdp":
            strategy = ModelParallelStrategy(ranks, tensor_parallel_size=1)
        else:
            pruned = model.config.groups is not None
            strategy = DDPStrategy(gradient_as_bucket_view=True, find_unused_parameters=pruned)
    return {
        "strategy": strategy,
        "plugins": [environment],
        "default_root_dir": job.folder.path,
        "log_every_n_steps": job.settings.train.log_every,
        # Lightning asks after every batch, and the module says whether a validation is due.
        "val_check_interval": 1,
        "check_val_every_n_epoch": None,
        "num_sanity_val_steps": 0,
        "inference_mode": False,  # FSDP's gathered weights are trained on afterwards
        "enable_checkpointing": any(isinstance(given, Checkpoint) for given in callbacks),
        "enable_progress_bar": any(isinstance(given, ProgressBar) for given in callbacks),
        "enable_model_summary": False,
        "use_distributed_sampler": False,
    }


def prepare_process(job: Job) -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", f"(?s).*({NOT_OUR_CASE})")
    keep_freed_memory()
    # In a sweep, earlier runs have used up the limit on recompiling, and left their memory behind.
    if job.settings.compile:
        torch.compiler.reset()
    if job.sweep:
        gc.collect()
    if job.hardware.accelerator == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32


def resume_at(trainer: Trainer, step: int) -> None:
    """Set `global_step`, which Lightning otherwise takes only from a checkpoint of its own."""
    loop = trainer.fit_loop.epoch_loop
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop.on_load_checkpoint({"_batches_that_stepped": step})
    # It would also wait for the device on every micro-batch, to share a signal it never gets.
    loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

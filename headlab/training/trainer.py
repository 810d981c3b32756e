"""The Trainer's remaining arguments, and the one place where headlab reaches into it."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins import environments
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from .hardware import find_cluster
from .module import LanguageModel


def trainer_options(
    module: LanguageModel, unused: dict[str, int], callbacks: Sequence[Any]
) -> dict[str, Any]:
    job, cluster = module.job, find_cluster()
    strategy: Any = "auto"
    environment: Any = environments.LightningEnvironment()  # or it would take SLURM's at its word
    if cluster and job.hardware.ranks > 1:
        environment = environments.TorchElasticEnvironment()
        if cluster.launcher == "SLURM":
            environment = environments.SLURMEnvironment(auto_requeue=False)
        if job.settings.trainer.strategy == "fsdp":
            strategy = ModelParallelStrategy(job.hardware.ranks, tensor_parallel_size=1)
        else:
            idle = bool(unused or job.config.groups)  # pruning may leave a layer without heads
            strategy = DDPStrategy(gradient_as_bucket_view=True, find_unused_parameters=idle)
    return {
        "strategy": strategy,
        "plugins": [environment],
        "default_root_dir": job.folder.path,
        "log_every_n_steps": job.settings.train.log_every,
        # Lightning asks after every batch, and the module says whether a validation is due.
        "val_check_interval": 1,
        "check_val_every_n_epoch": None,
        # A trained model is validated before the first step too.
        "num_sanity_val_steps": -1 if job.settings.init and not module.saved else 0,
        "inference_mode": False,  # FSDP's gathered weights are trained on afterwards
        "enable_checkpointing": any(isinstance(given, Checkpoint) for given in callbacks),
        "enable_progress_bar": any(isinstance(given, ProgressBar) for given in callbacks),
        "enable_model_summary": False,
        "use_distributed_sampler": False,
    }


def resume_at(trainer: Trainer, step: int) -> None:
    """Set `global_step`, which Lightning otherwise takes only from a checkpoint of its own."""
    loop = trainer.fit_loop.epoch_loop
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop.on_load_checkpoint({"_batches_that_stepped": step})
    # It would also wait for the device on every micro-batch, to share a signal it never gets.
    loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

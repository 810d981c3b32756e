"""The Trainer's remaining arguments, and the one place where headlab reaches into it."""

from collections.abc import Sequence
from typing import Any

from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from .module import LanguageModel


def trainer_options(
    module: LanguageModel, unused: dict[str, int], callbacks: Sequence[Any]
) -> dict[str, Any]:
    job = module.job
    # Left to itself, Lightning would take a SLURM batch script for one of several ranks.
    ranks: dict[str, Any] = {"plugins": [LightningEnvironment()]}
    if job.hardware.ranks > 1:
        from .distributed import strategy_options

        ranks = strategy_options(job, unused)
    return ranks | {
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

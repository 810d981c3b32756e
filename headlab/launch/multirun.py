"""A sweep or study from start to end: plan it, check it, train it, and say what came of it."""

from contextlib import closing

from omegaconf import DictConfig, OmegaConf

from headlab import checkpoint
from headlab.errors import UserError
from headlab.model import check_model
from headlab.run_folder import RunFolder
from headlab.training.finetune import corpus_of
from headlab.training.job import Job
from headlab.training.resume import same_corpus
from headlab.wording import command_line, offline_hint, short_path, show

from .command import Command, parse_flags
from .grid import plan_sweep
from .run import Train
from .sweep import Sweep


def run_sweep(train: Train, command: Command, config: DictConfig) -> None:
    jobs = plan_sweep(command, config)
    has_target = any(value is not None for value in config.target.values())
    if is_study := bool(config.study or config.max_seeds or has_target):
        from headlab.tools.studies import study

        jobs = study.controlled(command, jobs)
    if parse_flags(command.typed).cfg:
        return show("\n".join(" ".join(job.overrides) for job in jobs))
    sweep = Sweep(train, jobs, config, is_study)
    with RunFolder(sweep.folder).lock():
        check_before_training(jobs)
        config.hydra.sweep.dir = str(sweep.folder).replace("${", "\\${")
        OmegaConf.save(config, sweep.folder / "multirun.yaml")
        try:
            with closing(sweep.pool):
                if is_study:
                    study.run_study(command, sweep)
                else:
                    run_all(sweep)
        except SystemExit as stop:
            if isinstance(stop.code, int) and stop.code > 128:  # a signal
                show(f"To resume:\n  {sweep.again}")
            raise
        finally:
            # A study's further runs lie deeper.
            if hint := offline_hint(sweep.folder, "*/wandb", "*/*/wandb"):
                show(hint)


def check_before_training(jobs: list[Job]) -> None:
    """Each model once, and each text once, so that the workers find it prepared."""
    for model in {job.config for job in jobs}:
        check_model(model)
    if not jobs[0].local:
        return
    trained = (job for job in jobs if (job.folder.path / "last.ckpt").exists())
    hashes = {(j.settings.data, j.folder.read_summary().get("data_hash")): j for j in trained}
    for (_, data_hash), job in hashes.items():  # a finished run is skipped, so it is checked here
        if data_hash:
            same_corpus(job, checkpoint.describe(job.folder.path)[1], data_hash)
    new = (job.settings for job in jobs if not job.folder.holds_run())
    for settings in {(s.data, s.tokenizer, s.init): s for s in new}.values():
        corpus_of(settings)


def run_all(sweep: Sweep) -> None:
    for job in sweep.jobs:
        if job.status == "finished":
            show(f"{short_path(job.folder.path)} is finished: skipped")
    for job in sweep.run(sweep.jobs):
        if sweep.workers > 1:
            show(f"{job.folder.path.name}: {job.status}")
    statuses = [job.status for job in sweep.jobs]
    for job, status in zip(sweep.jobs, statuses, strict=True):
        result = f"{job.folder.read_summary()['val_loss']:.4f}" if status == "finished" else status
        show(f"{result or 'not started':>12}  {job.folder.path.name}")
    if "finished" in statuses:
        show(f"Next: {command_line('compare', short_path(sweep.folder))}")
    if "paused" in statuses:
        show(f"To resume:\n  {sweep.again}")
    if sweep.failures:
        raise UserError(f"{sweep.failures} of {len(statuses)} runs did not finish; see above")

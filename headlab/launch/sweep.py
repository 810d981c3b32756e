"""A sweep's runs: one by one, side by side, or on a cluster. Then what came of them."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from headlab.errors import UserError, is_user_error
from headlab.tools.study_plan import read_plan
from headlab.training.job import Job
from headlab.wording import command_line, offline_hint, short_path

from . import study, workers
from .compose import needs_hydra, study_plan
from .ranks import python_path, run_job

Train = Callable[[Job], object]
MOST_WORKERS = 1024


def is_study(config: DictConfig) -> bool:
    return bool(config.study or config.max_seeds or study_plan(config).target)


def run_sweep(train: Train, jobs: list[Job], config: DictConfig, open_runs: study.OpenRuns) -> bool:
    """Whether all jobs succeeded."""
    plan, folder = study_plan(config), jobs[0].folder.path.parent
    first_look = sum(job.settings.seed < (plan.looks or [2**63])[0] for job in jobs)
    jobs = workers.with_workers(jobs, count_workers(config), first_look)
    if jobs[0].local and (is_study(config) or jobs[0].workers > 1):
        study.check_text(jobs)
    folder.mkdir(parents=True, exist_ok=True)
    config.hydra.sweep.dir = str(folder).replace("${", "\\${")
    OmegaConf.save(config, folder / "multirun.yaml")
    with ExitStack() as stack:
        task = partial(run, train)
        if crew := jobs[0].workers > 1 and stack.enter_context(workers.crew_for(jobs[0])):
            config.hydra.launcher, task = crew.launcher, partial(workers.work, crew, task)

        def run_all(some: list[Job]) -> bool:
            ok = run_jobs(task, some, config)
            if crew and crew.stop.exists():
                print(f"Saved. To resume:\n  {command_line('train', *jobs[0].sweep_again)}")
                crew.exit_if_stopped()
            return ok

        if not is_study(config):
            with study.Progress().shown(jobs if crew else [], []):
                return run_all(jobs)
        # Seeds that were added at planned looks stay so, whatever is typed later.
        earlier = None if plan.max_seeds else read_plan(folder)
        (replace(plan, max_seeds=earlier.max_seeds) if earlier else plan).write(folder)
        ok = study.run_study(jobs, plan, run_all, open_runs)
        if crew:  # a signal may have come during the last look
            crew.exit_if_stopped()
        return ok


def count_workers(config: DictConfig) -> int | None:
    """None: as many as suit the machine."""
    asked, plain = config.workers, "BasicLauncher" in config.hydra.launcher._target_
    if asked == "auto":
        return None if plain and is_study(config) else 1
    if not (type(asked) is int and 1 <= asked <= MOST_WORKERS):
        raise UserError(f"workers={asked} must be auto, or a count from 1 to {MOST_WORKERS:,}")
    if asked > 1 and not plain:
        raise UserError("hydra/launcher decides how many runs go at once: leave out workers")
    return asked


def run_jobs(task: Callable[[Job], bool], jobs: list[Job], config: DictConfig) -> bool:
    """Hydra runs them when it has a launcher or callbacks."""
    hydras = config.hydra
    if not needs_hydra(config):
        return all([task(job) for job in jobs])  # noqa: C419  # a failure stops no other
    from hydra._internal.callbacks import Callbacks

    os.environ.update(python_path())  # for a cluster's jobs
    hooks = Callbacks(config)
    launcher = Plugins.instance().instantiate_launcher(
        hydra_context=HydraContext(GlobalHydra.instance().config_loader(), hooks),
        task_function=partial(run_numbered, task, jobs),
        config=config,
    )
    # The launcher adds the hydra.* overrides itself.
    tasks = [[word for word in job.overrides if not is_hydras(word)] for job in jobs]
    results, size = [], hydras.sweeper.get("max_batch_size") or len(tasks)
    hooks.on_multirun_start(config=config, config_name=hydras.job.config_name)
    for first in range(0, len(tasks), size):
        results += [job.return_value for job in launcher.launch(tasks[first : first + size], first)]
    hooks.on_multirun_end(config=config, config_name=hydras.job.config_name)
    return all(results)


def is_hydras(override: str) -> bool:
    return override.lstrip("+~").startswith("hydra")


def run_numbered(task: Callable[[Job], bool], jobs: list[Job], config: DictConfig) -> bool:
    return task(jobs[HydraConfig.get().job.num])


def run(train: Train, job: Job) -> bool:
    """A failure is shown at once and the other jobs go on."""
    try:
        run_job(train, job)
    except Exception as error:
        text = f"error: {error}" if is_user_error(error) else traceback.format_exc()
        print(f"{text}\n", file=sys.stderr)
        return False
    return True


def close_sweep(jobs: list[Job], ok: bool, after_study: Callable[[list[str]], None] | None) -> None:
    summaries = [job.folder.read_summary() for job in jobs]
    first, finished = jobs[0], sum(summary.get("status") == "finished" for summary in summaries)
    assert first.sweep
    folder = short_path(first.sweep)
    if after_study and finished:
        after_study([folder, *(["--wandb"] if first.settings.wandb.mode != "disabled" else [])])
    else:
        for job, summary in zip(jobs, summaries, strict=True):
            done = summary.get("status") == "finished"
            result = f"{summary['val_loss']:.4f}" if done else summary.get("status", "not started")
            print(f"{result:>12}  {job.folder.path.name}")
    if any(first.sweep.glob("*/wandb/offline-run-*")):
        print(offline_hint(first.sweep, "*/wandb"))
    if finished and not after_study:
        print(f"Next: {command_line('compare', folder)}")
    if not ok:
        begun = sum(map(bool, summaries)) if after_study else len(jobs)
        failed = f"{begun - finished} of {begun}" if begun > finished else "some"
        raise UserError(f"{failed} runs did not finish; see above")

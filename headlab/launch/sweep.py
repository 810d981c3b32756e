"""Train a sweep's jobs: one by one, side by side, or through a launcher of Hydra's."""

import gc
import os
import runpy
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from headlab import IN_CHECKOUT, ROOT
from headlab.errors import is_user_error
from headlab.plugins import load_plugins
from headlab.training.hardware import find_hardware
from headlab.training.job import Job
from headlab.wording import command_line, note, short_path

from .overrides import by_key
from .plan import needs_hydra
from .run import Train, run_job
from .workers import Workers, count_workers

MOST_REQUEUES = 1000  # of a SLURM job at its time limit. Hydra's default is none


class Sweep:
    """What a study is given: the jobs, and a way to train any of them."""

    def __init__(self, train: Train, jobs: list[Job], config: DictConfig, is_study: bool) -> None:
        self.train, self.jobs, self.config = train, jobs, config
        self.folder = jobs[0].folder.path.parent
        self.workers = count_workers(jobs, config.workers, is_study, needs_hydra(config))
        replaced = ("out=", "hydra.sweep.dir=", "train.stop_after=")
        kept = [word for word in jobs[0].command if not word.lstrip("-").startswith(replaced)]
        self.again = command_line("train", *kept, f"out={short_path(self.folder)}")
        self.failures = 0
        self.pool = Workers(partial(attempt, train), self.again)

    def run(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """Train those that are not finished, and yield each as it ends, well or not."""
        jobs = [job for job in jobs if job.status != "finished"]
        if not jobs:
            return
        results: Iterator[tuple[Job, bool]]
        if self.workers > 1:
            results = self.pool.run([replace(job, workers=self.workers) for job in jobs])
        elif needs_hydra(self.config):
            results = zip(jobs, self.run_with_hydra(jobs), strict=True)
        else:
            results = ((job, attempt(self.train, job)) for job in jobs)
        for job, succeeded in results:
            self.failures += not succeeded
            yield job

    def run_with_hydra(self, jobs: list[Job]) -> Iterator[bool]:
        config, hydras = self.config, self.config.hydra
        typed = "hydra.launcher.max_num_timeout" in by_key(jobs[0].overrides)
        if hydras.launcher.get("max_num_timeout") == 0 and not typed:
            hydras.launcher.max_num_timeout = MOST_REQUEUES
        if IN_CHECKOUT:  # for a cluster's jobs
            paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
            os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        train = (
            self.train if jobs[0].local else partial(train_from, self.train.__code__.co_filename)
        )
        hooks = Callbacks(config)
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=HydraContext(GlobalHydra.instance().config_loader(), hooks),
            task_function=lambda _: attempt(train, jobs[HydraConfig.get().job.num]),
            config=config,
        )
        # The launcher adds the hydra.* overrides itself.
        tasks = [
            [w for w in job.overrides if not w.lstrip("+~").startswith("hydra")] for job in jobs
        ]
        size = hydras.sweeper.get("max_batch_size") or len(tasks)
        hooks.on_multirun_start(config=config, config_name=hydras.job.config_name)
        for first in range(0, len(tasks), size):
            for result in launcher.launch(tasks[first : first + size], first):
                yield result.return_value
        hooks.on_multirun_end(config=config, config_name=hydras.job.config_name)


def train_from(script: str, job: Job) -> None:
    """On a cluster's node, where train.py is not the main module."""
    runpy.run_path(script)["train"](job)


def attempt(train: Train, job: Job) -> bool:
    """A failure is shown at once, and the other jobs go on."""
    gc.collect()  # the model of the run before
    try:
        load_plugins()
        if job.workers > 1 or not job.local:  # it now sees its worker's one card, or its node's
            job = replace(job, hardware=find_hardware(job.settings, job.config))
        run_job(train, job)
    except Exception as error:
        note(f"error: {error}\n" if is_user_error(error) else traceback.format_exc())
        return False
    return True

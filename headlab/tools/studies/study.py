"""A study: measure recall, add seeds while gaps are open, then train the best two for longer."""

import json
import sys
from dataclasses import replace
from itertools import chain

from headlab.errors import UserError
from headlab.files import write_text
from headlab.launch.command import Command
from headlab.launch.sweep import Sweep
from headlab.tools.target import size_of
from headlab.training.job import Job
from headlab.wording import short_path, show

from .comparison import Comparison
from .decision import decide, named
from .jobs import controlled, longer_job, recall_jobs, require_text, scale_ladder
from .longer import SEEDS
from .plan import FILE, StudyPlan, read_plan
from .progress import Paused, Progress, steps
from .report import compare_folders
from .runs import find_runs
from .scorecard import needs_recall

__all__ = ["controlled", "run_study", "scale_ladder"]


def run_study(command: Command, sweep: Sweep) -> None:
    """A repeat makes the same analyses, and trains only what is not finished."""
    config, jobs = sweep.config, sweep.jobs
    plan = write_plan(sweep)
    longest = max(map(steps, jobs))
    asked = [job for job in jobs if config.study != "scorecard" or needs_recall(job.config.layout)]
    # Recall gets at most a few times the study's steps, so that a short trial stays short.
    recall = recall_jobs(command, asked, config.recall_seeds, max(config.longer, 4) * longest)
    show(f"Study in {short_path(sweep.folder)}: up to {len(jobs)} runs, {sweep.workers} at a time")
    progress = Progress(sweep)
    if with_longer := config.longer > 1 and not jobs[0].settings.data.task:
        progress.reserve = 2 * SEEDS * config.longer * longest
    try:
        with progress.bar:
            progress.train("Recall", recall, jobs)
            result = add_seeds(sweep, plan, progress)
            progress.reserve = 0
            if with_longer and (finalists := decide(result).finalists):
                chosen = {run.folder for g in finalists for run in [*g.runs.values()][:SEEDS]}
                again = [job for job in jobs if job.folder.path in chosen]
                progress.train("Longer", [longer_job(command, j, config.longer) for j in again], [])
    except Paused:
        return show(f"Paused. To go on:\n  {sweep.again}")
    print()
    compare_folders([sweep.folder], wandb=jobs[0].settings.wandb.mode != "disabled")
    if result.spoiled:
        raise UserError("the study lacks runs that failed; see above")


def write_plan(sweep: Sweep) -> StudyPlan:
    config, jobs = sweep.config, sweep.jobs
    given = {key: value for key, value in config.target.items() if value is not None}
    typed = {f"layout={config.baseline}", f"attn={config.baseline}"}
    baseline = next((job.config.layout.name for job in jobs if typed & {*job.overrides}), None)
    earlier = read_plan([sweep.folder])
    if config.baseline and not (baseline or earlier.baseline):
        raise UserError(f"baseline={config.baseline} must be one of the layout= list, as typed")
    plan = StudyPlan(config.max_seeds, config.margin, given or None, baseline or earlier.baseline)
    if target := plan.read_target():  # one that cannot be built is refused before any training
        for job in {job.config: job for job in jobs}.values():
            here = size_of(job.settings.flat)
            target.cache_bytes(target.stood_for(job.config.layout, here))
    if config.study == "ladder" and jobs[0].local:
        require_text(jobs)
    # Seeds that were added at planned analyses stay so, whatever is typed later.
    kept = replace(plan, max_seeds=plan.max_seeds or earlier.max_seeds)
    write_text(sweep.folder / FILE, json.dumps(vars(kept), indent=2))
    return plan


def add_seeds(sweep: Sweep, plan: StudyPlan, progress: Progress) -> Comparison:
    """Returns the last analysis. A seed= list, or a task, is analysed once and whole."""
    jobs, tried = sweep.jobs, set[object]()
    counts = [] if jobs[0].settings.data.task else plan.analyses
    for count in counts or [sys.maxsize]:
        end = sweep.config.first_seed + count
        # More than once only if the analysis reopens a group that had stopped at fewer seeds.
        while now := [job for job in jobs if job.settings.seed < end and job.folder not in tried]:
            tried.update(job.folder for job in now)
            progress.train("Training", now, [job for job in jobs if job.folder not in tried])
            result = Comparison([r for r in find_runs([sweep.folder]) if r.task or r.seed < end])
            jobs = [] if result.spoiled else open_jobs(sweep.jobs, result)
            if counts:
                still_open = named(result.open_pairs) or "nothing"
                progress.bar.write(f"Open after {count} of {plan.max_seeds} seeds: {still_open}")
    return result


def open_jobs(jobs: list[Job], result: Comparison) -> list[Job]:
    """Every seed of the groups that are open, at the learning rates that were not dropped."""
    groups = chain(*result.open_pairs)
    folders = {run.folder for group in groups for run in group.tried if run.lr in group.by_lr}
    going_on = [unseeded(job) for job in jobs if job.folder.path in folders]
    return [job for job in jobs if unseeded(job) in going_on]


def unseeded(job: Job) -> object:
    return replace(job.settings, seed=0, out=None)

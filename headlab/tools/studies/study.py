"""A study: train some seeds, analyse them, and add seeds where the gaps are still open."""

import json
import sys
import time
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from headlab.errors import UserError
from headlab.files import write_text
from headlab.launch.sweep import Sweep
from headlab.model import ModelConfig, count_parameters
from headlab.run_folder import RunFolder
from headlab.training.finetune import corpus_of
from headlab.training.job import VOCAB_SIZES, Job
from headlab.wording import short_path, show

from .comparison import Comparison
from .decision import named
from .plan import FILE, StudyPlan, read_plan
from .report import compare_folders
from .runs import find_runs


def run_study(sweep: Sweep) -> None:
    """A repeat makes the same analyses, and trains only what is not finished."""
    config, jobs = sweep.config, sweep.jobs
    target = {key: value for key, value in config.target.items() if value is not None}
    plan = StudyPlan(config.max_seeds, config.margin, target or None)
    if config.study == "ladder" and jobs[0].local:
        require_text(max(jobs, key=tokens_of))
    # Seeds that were added at planned analyses stay so, whatever is typed later.
    kept = replace(plan, max_seeds=plan.max_seeds or read_plan([sweep.folder]).max_seeds)
    write_text(sweep.folder / FILE, json.dumps(vars(kept), indent=2))
    show(f"Study in {short_path(sweep.folder)}: up to {len(jobs)} runs, {sweep.workers} at a time")

    tried: set[RunFolder] = set()
    for seeds in plan.analyses or [sys.maxsize]:  # a seed= list is analysed once, whole
        # More than once only if the analysis reopens a group that had stopped at fewer seeds.
        while now := [j for j in jobs if j.settings.seed < seeds and j.folder not in tried]:
            tried.update(job.folder for job in now)
            train(sweep, [job for job in now if job.status != "finished"])
            statuses = {job.status for job in now}
            if "paused" in statuses and config.train.stop_after:
                return show(f"Paused. To go on:\n  {sweep.again}")
            if statuses & {None, "paused"}:
                raise UserError("some runs did not start; see above")
            result = Comparison(
                [r for r in find_runs([sweep.folder]) if r.config and r.seed < seeds]
            )
            jobs = [] if result.spoiled else open_jobs(sweep.jobs, result)
            if plan.analyses:
                still_open = named(result.open_pairs) or "nothing"
                show(f"Open after {seeds} of {plan.max_seeds} seeds: {still_open}")

    print()
    compare_folders([sweep.folder], wandb=sweep.jobs[0].settings.wandb.mode != "disabled")
    if result.spoiled:
        raise UserError("the study lacks runs that failed; see above")


def train(sweep: Sweep, jobs: list[Job]) -> None:
    """With a line for each run as it ends."""
    began = time.monotonic()
    for done, job in enumerate(sweep.run(jobs), 1):
        left = (time.monotonic() - began) * (len(jobs) - done) / max(done, sweep.workers)
        result = job.status
        if result == "finished":
            result = f"{job.folder.read_summary()['val_loss']:.4f}"
        progress = f"{done} of {len(jobs)} done, {tqdm.format_interval(left)} left"
        show(f"  {result}  {job.folder.path.name:<40} {progress}")


def open_jobs(jobs: list[Job], result: Comparison) -> list[Job]:
    """Every seed of the groups that are open, at the learning rates that were not dropped."""
    groups = [group for pair in result.open_pairs for group in pair]
    folders = {run.folder for group in groups for run in group.tried if run.lr in group.by_lr}
    going_on = [unseeded(job) for job in jobs if job.folder.path in folders]
    return [job for job in jobs if unseeded(job) in going_on]


def unseeded(job: Job) -> object:
    return replace(job.settings, seed=0, out=None)


def tokens_of(job: Job) -> int:
    settings = job.settings
    return settings.train.steps * settings.train.batch_size * settings.model.context


def scale_ladder(runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """train.steps is for the smallest size. The others get tokens in proportion to their size."""

    def size(run: dict[str, Any]) -> float:
        """MHA's parameters, which all layouts of a size go by, over the tokens of a step."""
        keys = ("context", "layers", "width", "block", "tie_embeddings")
        vocab_size = VOCAB_SIZES.get(run["tokenizer.kind"]) or run["tokenizer.vocab_size"]
        config = ModelConfig(vocab_size, heads=1, **{key: run[f"model.{key}"] for key in keys})
        return count_parameters(config) / max(1, int(run["train.batch_size"]) * config.context)

    sizes = [size(run) for run in runs]
    return [
        run | {"train.steps": round(run["train.steps"] * own / min(sizes))}
        for run, own in zip(runs, sizes, strict=True)
    ]


def require_text(largest: Job) -> None:
    """A ladder that read its text twice would overfit at the top, and bend."""
    if (passes := tokens_of(largest) / len(corpus_of(largest.settings).train)) > 1:
        raise UserError(
            f"the ladder's largest model would read its text {passes:.3g} times. "
            "Give more text, or smaller sizes, or divide train.steps by that much"
        )
